"""A cache in which each sequence holds only the pages that it fills."""

from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...checks import check_count
from ...ops.paged import paged_attention
from ...ops.quantize import quantize_kv
from ...patterns import Pattern
from ..checks import check_flags, wrong_shape
from .dtypes import check_kv_dtype
from .protocol import AttendingCache, Cache, atomic, ordinary_tensors

PAGE_SIZE = 384
_NO_PAGE = -1


class JoinableCache(Cache):
    """A cache whose batch sequences may join as well as leave."""

    def add(self, count: int = 1) -> None:
        """Adds empty sequences to the end of the batch.

        Args:
            count: How many to add.
        """
        count = check_count(self, "count", count)
        with atomic(self):
            for part in self.parts:
                part.add(count)
            self._add(count)

    def _add(self, count: int) -> None:
        if self._slots:
            self.next_position = pad(self.lengths, (0, count))
        self._batch = (self._batch or 0) + count


class PagedKVCache(AttendingCache, JoinableCache):
    """Keys and values in a pool of pages that the sequences of a batch share.

    It stores no padding, sequences may join and leave, and copies of a sequence share its pages.
    Pass it as `cache` to a layer whose `takes_pages` is true, with gradients switched off.

    Args:
        num_pages: The size of the pool. Appending past it raises and changes nothing. By default
            the pool doubles whenever it is full.
        page_size: The number of tokens in a page. The default is a whole number of every kernel's
            key blocks.
        kv_dtype: With `torch.int8`, the pages hold the rows of
            [`quantize_kv`][AttentionGrid.quantize_kv].

    Examples:
        >>> layer, cache = ag.SelfAttention(16, 2, causal=True), ag.PagedKVCache(page_size=4)
        >>> with torch.no_grad():
        ...     out = layer(torch.randn(2, 5, 16), cache=cache)
        >>> cache.pages_in_use
        4
    """

    def __init__(
        self,
        num_pages: int | None = None,
        page_size: int = PAGE_SIZE,
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        self.kv_dtype = check_kv_dtype(self, kv_dtype)
        self.num_pages = None if num_pages is None else check_count(self, "num_pages", num_pages)
        self.page_size = check_count(self, "page_size", page_size)
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self._pools: tuple[Tensor, ...] = ()  # Keys and values, [P, Hkv, S, D].
        # Pages are handed out on the host, so that a step reads nothing back from a device.
        self._lengths = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._table = self._lengths.new_zeros(0, 0)
        self._may_share = False  # Whether copies of a sequence may still have one last page.
        self._room = 0  # Every sequence can take this many tokens without a new page.

    def __len__(self) -> int:
        """The number of tokens in the longest sequence."""
        return int(self._lengths.max()) if len(self._lengths) else 0

    @property
    def pages_in_use(self) -> int:
        """The number of pages that hold tokens."""
        return len(self._table[self._table != _NO_PAGE].unique())

    def pages_before(self, reach: int) -> Tensor:
        """Counts the pages that a step with a bounded reach need not read.

        Args:
            reach: How many of each sequence's last tokens the step may see.

        Returns:
            The number of whole pages before those tokens, as integers `[B]` on the CPU.
        """
        return (self._lengths - reach).clamp(min=0) // self.page_size

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        pattern: Pattern | None = None,
        *,
        skipped_pages: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Appends `n` tokens to each sequence, and computes their attention over it.

        Args:
            q: The new queries, `[B, H, n, D]`.
            k: The new keys, `[B, Hkv, n, D]`.
            v: The new values, `[B, Hkv, n, Dv]`.
            mask: Booleans `[B, n]`, False for padding, whose rows of the result mean nothing.
            pattern: The keys that each query sees.
            skipped_pages: A result of `pages_before`. These pages are not read, and the positions
                of `pattern` count from the page after them.
            **options: `causal` and the score options of
                [`paged_attention`][AttentionGrid.paged_attention].

        Returns:
            The output, `[B, H, n, Dv]`.
        """
        batch, count = self._check(q, k, v, mask)
        if self.kv_dtype is not None:
            k, v = quantize_kv(k, v)
        # New tokens go to rows that no sequence reads yet, so the old table and lengths stay true.
        if mask is None and 0 < count <= self._room:
            pools, table, lengths = self._pools, self._table, self._lengths + count
            room = self._room - count
        else:
            added = numpy.full(batch, count) if mask is None else mask.sum(1).numpy(force=True)
            pools, table, lengths, room = self._extended(added, k, v)

        if mask is not None:
            # The engine puts the last query at the last key, so the tokens move behind the padding.
            order = mask.to(torch.uint8).argsort(dim=1, stable=True)[:, None, :, None]
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
            options["new_lengths"] = mask.sum(1)
        pages, keys = table, lengths
        if skipped_pages is not None and batch:
            keys = lengths - skipped_pages * self.page_size
            columns = skipped_pages[:, None] + torch.arange(-(-int(keys.max()) // self.page_size))
            pages = table.gather(1, columns.clamp(max=table.shape[1] - 1))
        if not q.is_cpu:
            pages, keys = (x.to(q.device, non_blocking=True) for x in (pages, keys))
        out, _ = paged_attention(
            q, pools[0], pools[1], pages, keys, pattern, new_k=k, new_v=v, **options
        )
        out = out if mask is None else out.take_along_dim(order.argsort(2), 2)
        with atomic(self):
            if not self._batch:
                self.next_position = 0
            self._pools, self._table, self._lengths, self._room = pools, table, lengths, room
            self._may_share = False
            self.advance(batch, count, mask, q.device)
        return out

    def _add(self, count: int) -> None:
        super()._add(count)
        self._lengths = pad(self._lengths, (0, count))
        self._table = pad(self._table, (0, 0, 0, count), value=_NO_PAGE)
        self._room = 0

    def _keep(self, indices: Tensor) -> None:
        """Copies of a sequence share its pages, and the pages of those that leave are free."""
        super()._keep(indices)
        self._room, self._may_share = 0, True

    def _check(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, int]:
        """B and n. `paged_attention` checks the other axes."""
        batch, count = self._batch or q.shape[0], q.shape[2] if q.ndim == 4 else -1
        for name, x in (("q", q), ("k", k), ("v", v)):
            if len(shape := x.shape) != 4 or shape[0] != batch or shape[2] != count:
                expected = f"[{batch}, heads, n, head_dim] with the same n for q, k and v"
                raise wrong_shape(self, name, x, expected)
        check_flags(self, "mask", mask, batch, count)
        return batch, count

    def _extended(
        self, added: numpy.ndarray, k: Tensor, v: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor, int]:
        """The pools, table, lengths and room once each sequence has pages for `added` more tokens.

        This is NumPy's work, whose calls on a few numbers take a third of the time of PyTorch's.
        """
        size, old_lengths, old_table = self.page_size, self._lengths.numpy(), self._table.numpy()
        lengths = old_lengths + added if len(old_lengths) else added
        pools = self._pools or tuple(self._new_pool(x, self.num_pages or 0) for x in (k, v))
        table = numpy.full((len(added), -(-int(lengths.max(initial=0)) // size)), _NO_PAGE)
        table[: len(old_table), : old_table.shape[1]] = old_table[:, : table.shape[1]]
        wanted = (numpy.arange(0, table.shape[1] * size, size) < lengths[:, None]) & (table < 0)
        if self._may_share:
            # Of the sequences that fill the same last page, all but the first need a copy.
            rows = (old_lengths % size).nonzero()[0]
            columns = old_lengths[rows] // size
            firsts = numpy.unique(table[rows, columns], return_index=True)[1]
            shared = numpy.delete(rows, firsts), numpy.delete(columns, firsts)
            wanted[shared], sources = True, torch.from_numpy(table[shared])
        pools = self._assign(table, wanted, pools)
        if self._may_share and len(sources):
            for pool in pools:
                pool[torch.from_numpy(table[shared])] = pool[sources]
        room = int((-lengths % size).min(initial=size)) if len(added) else 0
        return pools, torch.from_numpy(table), torch.from_numpy(lengths), room

    def _new_pool(self, like: Tensor, pages: int) -> Tensor:
        """Heads lie outermost, so that a head's rows in neighbouring pages form one stream."""
        _, heads, _, head_dim = like.shape
        with ordinary_tensors():
            return like.new_empty(heads, pages, self.page_size, head_dim).transpose(0, 1)

    def _assign(
        self, table: numpy.ndarray, wanted: numpy.ndarray, pools: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Puts free pages into the wanted entries of `table`, and returns pools that have them."""
        count, size = int(numpy.count_nonzero(wanted)), pools[0].shape[0]
        if count == 0:
            return pools
        is_free = numpy.ones(size + count + 1, dtype=bool)  # The last entry is that of _NO_PAGE.
        is_free[table] = False
        table[wanted] = chosen = is_free.nonzero()[0][:count]
        needed = int(chosen[-1]) + 1
        if needed <= size:
            return pools
        if self.num_pages is not None:
            raise ValueError(
                f"PagedKVCache: got tokens that need {needed} pages in all; "
                f"expected at most num_pages={self.num_pages}"
            )
        grown = tuple(self._new_pool(pool, max(needed, 2 * size)) for pool in pools)
        for new, old in zip(grown, pools, strict=True):
            new[:size] = old
        return grown
