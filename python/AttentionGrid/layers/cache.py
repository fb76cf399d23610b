"""The keys and values of the tokens that a layer has seen."""

import torch
from torch import Tensor

from ..checks import check_count
from .checks import check_flags
from .padding import trailing_padding

_LEAST_SLOTS = 16


class KVCache:
    """Holds keys and values for incremental decoding. Get one from a layer's `new_cache()`.

    Sequences may differ in length. They are kept aligned at their ends, so that the newest queries
    sit at the last positions of every row: padding at the end of one piece moves to the front
    before the next piece is added.

    Args:
        capacity: the most slots to hold. Appending past it raises and changes nothing. By default
            the storage doubles whenever it is full.
        window: how many earlier tokens a query can see. Older ones are forgotten, and the storage
            is reused as a ring, so any number of tokens can pass through it.
    """

    def __init__(self, capacity: int | None = None, window: int | None = None) -> None:
        self.capacity = None if capacity is None else check_count(self, "capacity", capacity)
        self.window = None if window is None else check_count(self, "window", window, least=0)
        self.clear()

    def clear(self) -> None:
        """Forgets every token and frees the storage."""
        self._storage: dict[str, Tensor] = {}  # Each [B, heads, slots, ...].
        self._begin = self._end = 0
        self._appended = 0
        self._padding: Tensor | None = None  # [B]: how many of the appended slots were padding.
        self._may_end_in_padding = False

    def __len__(self) -> int:
        """The number of slots in use, padding included."""
        return self._end - self._begin

    def __getitem__(self, name: str) -> Tensor:
        """A view of the slots in use of "k", "v" or a mark."""
        return self._storage[name][:, :, self._begin : self._end]

    @property
    def key_mask(self) -> Tensor | None:
        """[B, len(self)], True for tokens; None if no mask was ever given."""
        return self["mask"][:, 0] if "mask" in self._storage else None

    @property
    def next_position(self) -> Tensor | int:
        """The position of the next token: one number while no mask was given, else [B]."""
        return self._appended if self._padding is None else self._appended - self._padding

    @property
    def lengths(self) -> Tensor:
        """[B]: how many tokens each sequence has had, forgotten ones included and padding not."""
        k = self._storage.get("k", torch.empty(0))
        return k.new_zeros(len(k), dtype=torch.int64) + self.next_position

    def append(
        self, k: Tensor, v: Tensor, mask: Tensor | None = None, **marks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Adds n slots, and returns (k, v, key_mask) of all: views that last until the next call.

        Args:
            k: [B, Hkv, n, D].
            v: [B, Hkv, n, Dv].
            mask: boolean [B, n], False for padding.
            marks: anything else to keep for each token, each [B, heads or 1, n, ...].
        """
        pieces = {"k": k, "v": v, **marks}
        self._check(pieces, mask)
        batch, _, count, _ = k.shape
        kept = len(self) if self.window is None else min(len(self), self.window)
        if self.capacity is not None and kept + count > self.capacity:
            raise ValueError(
                f"KVCache: got {count} more slots after {kept}; "
                f"expected at most capacity={self.capacity} in all"
            )

        if self._may_end_in_padding:
            self._move_padding_to_front()
        if mask is not None or "mask" in self._storage:
            valid = k.new_ones(batch, count, dtype=torch.bool) if mask is None else mask
            pieces["mask"] = valid[:, None]
        self._begin = self._end - kept
        self._make_room(pieces, count)
        for name, piece in pieces.items():
            self._storage[name][:, :, self._end : self._end + count] = piece
        self._end += count
        self._appended += count
        self._may_end_in_padding = mask is not None
        if mask is not None:
            self._padding = (~mask).sum(1) + (0 if self._padding is None else self._padding)
        return self["k"], self["v"], self.key_mask

    def select(self, sequences: Tensor) -> None:
        """Keeps the sequences with these indices, in this order, as beam search needs."""
        self._storage = {name: x[sequences] for name, x in self._storage.items()}
        if self._padding is not None:
            self._padding = self._padding[sequences]

    def _check(self, pieces: dict[str, Tensor], mask: Tensor | None) -> None:
        k = pieces["k"]
        if k.ndim != 4:
            raise ValueError(f"KVCache: k has shape {list(k.shape)}; expected [B, Hkv, n, D]")
        check_flags(self, "mask", mask, k.shape[0], k.shape[2])
        if mask is not None and mask.device != k.device:
            raise ValueError(f"KVCache: mask is on {mask.device}; expected {k.device}")
        names = self._storage.keys() - {"mask"}
        if names and names != pieces.keys():
            raise ValueError(f"KVCache: got {sorted(pieces)}; expected {sorted(names)}, as before")
        batch, count = self._storage.get("k", k).shape[0], k.shape[2]
        for name, piece in pieces.items():
            model = self._storage.get(name, piece)
            sizes = tuple(model.shape)
            shape = (batch, *sizes[1:2], count, *sizes[3:])
            if (piece.shape, piece.dtype, piece.device) != (shape, model.dtype, model.device):
                raise ValueError(
                    f"KVCache: {name} is {piece.dtype} of shape {list(piece.shape)} on "
                    f"{piece.device}; expected {model.dtype} of shape {list(shape)} on "
                    f"{model.device}"
                )

    def _move_padding_to_front(self) -> None:
        """Rotates each sequence that ends in padding until it ends in a token."""
        valid = self["mask"][:, 0]
        gaps = trailing_padding(valid) % max(len(self), 1)
        rows = gaps.nonzero()[:, 0]
        if len(rows) == 0:
            return
        sources = (torch.arange(len(self), device=valid.device) - gaps[rows, None]) % len(self)
        for name in self._storage:
            slots = self[name].transpose(1, 2)
            slots[rows] = slots[rows[:, None], sources]

    def _make_room(self, pieces: dict[str, Tensor], count: int) -> None:
        """Leaves `count` free slots after the ones in use, which attention reads as one run."""
        kept = len(self)
        slots = self._storage["k"].shape[2] if self._storage else 0
        if not self._storage or self._end + count > slots:
            # Room for twice what is kept makes a move rare enough to cost O(1) a token.
            wanted = max(2 * kept + count, _LEAST_SLOTS)
            if self.capacity is not None and self.window is None:
                wanted = self.capacity
            if not wanted <= slots <= 2 * wanted:
                slots = wanted
            self._move_to_start(pieces, slots)
        if "mask" in pieces and "mask" not in self._storage:
            self._storage["mask"] = pieces["mask"].new_ones(len(pieces["mask"]), 1, slots)

    def _move_to_start(self, pieces: dict[str, Tensor], slots: int) -> None:
        kept, storage = len(self), {}
        for name, x in (self._storage or pieces).items():
            wraps = bool(self._storage) and x.shape[2] == slots
            storage[name] = x if wraps else x.new_empty(*x.shape[:2], slots, *x.shape[3:])
            storage[name][:, :, :kept] = x[:, :, self._begin : self._end]
        self._storage, self._begin, self._end = storage, 0, kept
