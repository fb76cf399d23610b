"""The cache of hierarchical attention, which pools a run of tokens once and not at every step.

A causal query in pair number p of blocks reads its own pair exactly. For each set bit n of p it
also reads one block of means, of runs of 2^(n + 1) tokens. So when a sequence enters a new pair,
only the rows of the bits up to the lowest set one change: a step takes O(log N) time on average.
"""

import torch
from torch import Tensor

from ... import patterns
from ...ops.attention import attention
from ...ops.merge import merge_attention
from ...patterns import Pattern
from ..padding import leading_padding
from .dense import KVCache


class PooledCache(KVCache):
    """Beside all keys and values, holds the means that the newest query of each sequence reads."""

    def clear(self) -> None:
        super().clear()
        self._means: list[Tensor] = []  # Of k and v [B, Hkv, rows, D], and log(count).
        self._origins: Tensor | int = 0  # The slot of each sequence's first token.
        self._distinct_origins = {0}

    def step(self, q: Tensor, k: Tensor, v: Tensor, block_size: int) -> Tensor:
        """Appends one token to every sequence, and returns its attention [B, H, 1, D]."""
        pair_size, pooled_block_size = 2 * block_size, self._derived
        self._append({"k": k, "v": v}, None)
        if pooled_block_size != block_size:
            self._find_origins()
            self._pool(block_size, ((len(self) - 1) // pair_size).bit_length(), [])
        else:
            places = (divmod(len(self) - 1 - x, pair_size) for x in self._distinct_origins)
            if bits := max((p & -p).bit_length() * (offset == 0) for p, offset in places):
                self._pool(block_size, bits, self._means)
        self._derived = block_size

        newest = self._newest(q.device)
        k, v, own_pair = self._tail(pair_size, newest - newest % pair_size, newest + 1, newest)
        near = attention(q, k, v, own_pair, return_lse=True)
        k, v, log_counts = self._means
        far = attention(q, k, v, bias=log_counts.mT[:, :1], return_lse=True)
        return merge_attention([near[0], far[0]], [near[1], far[1]])[0]

    def _find_origins(self) -> None:
        """With a mask this waits for the device, once after each masked or longer piece."""
        if self.key_mask is not None:
            origins = leading_padding(self.key_mask)
            self._origins, self._distinct_origins = origins[:, None, None], {*origins.tolist()}

    def _newest(self, device: torch.device) -> Tensor:
        """The position [B or 1, 1, 1] of each sequence's last token, counted from its first."""
        return torch.full((1, 1, 1), len(self) - 1, device=device) - self._origins

    def _tail(
        self, slots: int, begin: Tensor, end: Tensor, newest: Tensor
    ) -> tuple[Tensor, Tensor, Pattern]:
        """The last keys and values, and the pattern of the tokens at positions [begin, end)."""
        k, v, key_mask = self["k"][:, :, -slots:], self["v"][:, :, -slots:], self.key_mask
        first = newest - (k.shape[2] - 1)
        pattern = patterns.intervals(begin - first, end - first)
        return (
            k,
            v,
            pattern if key_mask is None else pattern & patterns.padding(key_mask[:, -slots:]),
        )

    def _pool(self, block_size: int, bits: int, kept: list[Tensor]) -> None:
        """Makes the rows of the lowest `bits` bits anew, and takes the others from `kept`."""
        newest = self._newest(self["k"].device)
        rows = torch.arange(bits * block_size, device=newest.device)
        run = 2 << rows // block_size
        block = newest // (run * block_size)
        begin = ((block - 1) * block_size + rows % block_size) * run
        k, v, runs = self._tail(2 * block_size << bits, begin, begin + run * (block % 2), newest)

        # With equal scores, attention gives the mean of a run, and the logarithm of its size.
        queries, keys = (
            k.new_zeros(()).expand(*k.shape[:2], n, 1) for n in (len(rows), k.shape[2])
        )
        k, log_counts = attention(queries, keys, k, runs, return_lse=True)
        means = [k, attention(queries, keys, v, runs), log_counts[..., None]]
        if kept:
            means = [
                torch.cat([x, y[:, :, len(rows) :]], 2) for x, y in zip(means, kept, strict=True)
            ]
        self._means = means
