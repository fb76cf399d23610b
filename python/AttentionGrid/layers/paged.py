"""A cache in which each sequence holds only the pages that it fills."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import check_count
from ..ops.paged import paged_attention
from ..patterns import Pattern
from .checks import check_flags

PAGE_SIZE = 384
_NO_PAGE = -1


class PagedKVCache:
    """Keys and values in a pool of pages that the sequences of a batch share. It stores no padding.

    Args:
        num_pages: the size of the pool. Appending past it raises and changes nothing. By default
            the pool doubles whenever it is full.
        page_size: the tokens in a page. The default is a whole number of every kernel's key blocks.
    """

    def __init__(self, num_pages: int | None = None, page_size: int = PAGE_SIZE) -> None:
        self.num_pages = None if num_pages is None else check_count(self, "num_pages", num_pages)
        self.page_size = check_count(self, "page_size", page_size)
        self.clear()

    def clear(self) -> None:
        """Forgets every sequence and frees the pool."""
        self._pools: tuple[Tensor, ...] = ()  # Keys and values, [P, Hkv, S, D].
        # Pages are handed out on the host, so that a step reads nothing back from a device.
        self._lengths = torch.zeros(0, dtype=torch.int64)
        self._table = torch.zeros(0, 0, dtype=torch.int64)
        self._room = 0  # Every sequence can take this many tokens without a new page.

    def __len__(self) -> int:
        """The number of tokens in the longest sequence."""
        return int(self._lengths.max()) if len(self._lengths) else 0

    @property
    def lengths(self) -> Tensor:
        """[B]: how many tokens each sequence has."""
        return self._lengths.to(self._pools[0].device if self._pools else "cpu", copy=True)

    @property
    def next_position(self) -> Tensor | int:
        """The position of the next token: 0 at the start, then [B]."""
        return self.lengths if self._pools and len(self._lengths) else 0

    @property
    def pages_in_use(self) -> int:
        return len(self._table[self._table != _NO_PAGE].unique())

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        pattern: Pattern | None = None,
        **options: Any,
    ) -> Tensor:
        """Appends n tokens, and returns their attention [B, H, n, Dv] over their sequences.

        Args:
            q: [B, H, n, D].
            k: [B, Hkv, n, D].
            v: [B, Hkv, n, Dv].
            mask: boolean [B, n], False for padding, whose rows of the result mean nothing.
            pattern: and `options` are those of `paged_attention`.
        """
        batch, count = self._check(q, k, v, mask)
        if mask is None and 0 < count <= self._room:
            pools, table, lengths = self._pools, self._table, self._lengths + count
            room = self._room - count
        else:
            added = torch.full((batch,), count) if mask is None else mask.sum(1).cpu()
            pools, table, lengths = self._extended(added, k, v)
            room = int((-lengths % self.page_size).min()) if batch else 0

        if mask is not None:
            # The engine puts the last query at the last key, so the tokens move behind the padding.
            order = mask.to(torch.uint8).argsort(dim=1, stable=True)[:, None, :, None]
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
            options["new_lengths"] = mask.sum(1)
        places = (x.to(q.device, non_blocking=True) for x in (table, lengths))
        out, _ = paged_attention(
            q, pools[0], pools[1], next(places), next(places), pattern, new_k=k, new_v=v, **options
        )
        self._pools, self._table, self._lengths, self._room = pools, table, lengths, room
        return out if mask is None else out.take_along_dim(order.argsort(2), 2)

    def add(self, count: int = 1) -> None:
        """Adds empty sequences to the end of the batch."""
        self._lengths = pad(self._lengths, (0, check_count(self, "count", count)))
        self._table = torch.cat([self._table, torch.full((count, self._table.shape[1]), _NO_PAGE)])
        self._room = 0

    def select(self, sequences: Tensor) -> None:
        """Keeps the sequences with these indices, in this order, and frees the pages of the rest.

        Copies of one sequence share its full pages.
        """
        sequences = torch.as_tensor(sequences, device="cpu")
        table, lengths = self._table[sequences], self._lengths[sequences]
        rows = (lengths % self.page_size).nonzero()[:, 0]
        columns = lengths[rows] // self.page_size
        unfilled, order = table[rows, columns].sort()
        repeats = order[1:][unfilled[1:] == unfilled[:-1]]
        if len(repeats):
            wanted = torch.zeros_like(table, dtype=torch.bool)
            wanted[rows[repeats], columns[repeats]] = True
            sources = table[wanted]
            self._pools = self._assign(table, wanted, self._pools)
            for pool in self._pools:
                pool[table[wanted]] = pool[sources]
        self._table, self._lengths = table, lengths
        self._room = self._room if len(lengths) else 0

    def _check(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[int, int]:
        """B and n. `paged_attention` checks the other axes."""
        batch = self._lengths.shape[0] or len(q)
        for name, x in (("q", q), ("k", k), ("v", v)):
            if x.ndim != 4 or (x.shape[0], x.shape[2]) != (batch, q.shape[2]):
                raise ValueError(
                    f"PagedKVCache: {name} has shape {list(x.shape)}; expected "
                    f"[{batch}, heads, n, width] with the same n for q, k and v"
                )
        check_flags(self, "mask", mask, batch, q.shape[2])
        return batch, q.shape[2]

    def _extended(
        self, added: Tensor, k: Tensor, v: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """The pools, table and lengths once each sequence has pages for `added` more tokens."""
        lengths = self._lengths + added if len(self._lengths) else added
        table = self._table if len(self._lengths) else self._table.new_zeros(len(added), 0)
        pools = self._pools or tuple(self._new_pool(x, self.num_pages or 0) for x in (k, v))

        pages = (lengths + self.page_size - 1) // self.page_size
        width = int(pages.max()) if len(added) else 0
        table = pad(table, (0, width - table.shape[1]), value=_NO_PAGE)
        wanted = (torch.arange(width) < pages[:, None]) & (table < 0)
        return self._assign(table, wanted, pools), table, lengths

    def _new_pool(self, like: Tensor, pages: int) -> Tensor:
        """Heads lie outermost, so that a head's rows in neighbouring pages form one stream."""
        return like.new_empty(like.shape[1], pages, self.page_size, like.shape[3]).transpose(0, 1)

    def _assign(
        self, table: Tensor, wanted: Tensor, pools: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Puts free pages into the wanted entries of `table`, and returns pools that have them."""
        count, size = int(wanted.sum()), len(pools[0])
        if count == 0:
            return pools
        users = table[table != _NO_PAGE].bincount(minlength=size + count)
        table[wanted] = chosen = (users == 0).nonzero()[:count, 0]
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
