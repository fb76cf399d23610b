"""The keys and values of the tokens that a layer has seen."""

from typing import Any

import torch
from torch import Tensor

from ...checks import check_count
from ...ops.quantize import quantize_kv
from ..checks import check_flags
from ..padding import leading_padding
from .dtypes import check_kv_dtype
from .protocol import Cache, atomic, ordinary_tensors

_LEAST_SLOTS = 16
# A piece's sizes before and after its token axis, without the batch, and its dtype and device.
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


class KVCache(Cache):
    """The keys and values of the tokens that a layer has seen, for incremental decoding.

    Get one from a layer's `new_cache()`, or fill one yourself with `append`. It is written in
    place, and is meant for inference.

    Sequences may differ in length. The new tokens always take the last slots, and each sequence's
    earlier tokens move up to them, so that no padding between two pieces counts as distance. Such a
    move copies the cache.

    Args:
        capacity: The most slots to hold. Appending past it raises and changes nothing. By default
            the storage doubles whenever it is full.
        window: How many earlier tokens a query can see. Older ones are forgotten, so any number of
            tokens can pass through a bounded storage.
        kv_dtype: With `torch.int8`, the cache keeps and returns the rows of
            [`quantize_kv`][AttentionGrid.quantize_kv], which [`attention`][AttentionGrid.attention]
            reads as they are.

    Examples:
        >>> cache, x = ag.KVCache(), torch.randn(1, 2, 5, 8)
        >>> _ = cache.append(x[:, :, :4], x[:, :, :4])
        >>> k, v, key_mask = cache.append(x[:, :, 4:], x[:, :, 4:])
        >>> len(cache), ag.attention(x[:, :, 4:], k, v, causal=True).shape
        (5, torch.Size([1, 2, 1, 8]))
    """

    _closes_gaps = True

    def __init__(
        self,
        capacity: int | None = None,
        window: int | None = None,
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((), capacity)
        self.kv_dtype = check_kv_dtype(self, kv_dtype)
        self.window = None if window is None else check_count(self, "window", window, least=0)

    def clear(self) -> None:
        super().clear()
        self._storage: dict[str, Tensor] = {}  # Each [B, heads, slots, ...].
        self._begin = self._end = self._room = 0
        self._may_end_in_padding = False
        self._forms: dict[str, _Form] = {}  # Of the pieces as they come.
        # What a step has derived from the slots for the next one. Any append or crop drops it.
        self._derived: Any = None

    def __len__(self) -> int:
        """The number of slots in use, padding included."""
        return self._end - self._begin

    def __getitem__(self, name: str) -> Tensor:
        """A view of the slots in use of "k", "v" or a mark."""
        return self._storage[name].narrow(2, self._begin, self._end - self._begin)

    @property
    def key_mask(self) -> Tensor | None:
        """Booleans `[B, len(self)]`, False for padding. It may be None if there is no padding."""
        return self["mask"][:, 0] if "mask" in self._storage else None

    def append(
        self, k: Tensor, v: Tensor, mask: Tensor | None = None, **marks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Adds `n` slots to each sequence.

        Args:
            k: The new keys, `[B, Hkv, n, D]`.
            v: The new values, `[B, Hkv, n, Dv]`.
            mask: Booleans `[B, n]`, False for padding.
            **marks: Anything else to keep for each token, each `[B, heads or 1, n, ...]`. Read it
                back as `cache[name]`.

        Returns:
            `(k, v, key_mask)` of all slots in use. They are views that last until the next call.

        Raises:
            ValueError: If the piece exceeds the capacity, or differs from the earlier ones in
                anything but its length.
        """
        with atomic(self):
            return self._append({"k": k, "v": v, **marks}, mask)

    def crop(self, count: int) -> None:
        """Takes back the last slots, as when drafted tokens are rejected.

        Args:
            count: The number of slots to take back.

        Raises:
            ValueError: If that would bring forgotten tokens back into the window.
        """
        check_count(self, "count", count, least=0)
        # With a window, the tokens that would come back into view may be forgotten.
        has_forgotten = self.window is not None and len(self) < self._slots
        most = max(len(self) - self.window, 0) if has_forgotten and self.window else len(self)
        if count > most:
            raise ValueError(f"KVCache: got {count} slots to crop; expected at most {most}")
        mask = self.key_mask
        tokens = count if mask is None else mask[:, len(self) - count :].sum(1)
        self.next_position = self.next_position - tokens
        self._end, self._slots = self._end - count, self._slots - count
        self._may_end_in_padding, self._derived = mask is not None, None

    def _append(
        self, pieces: dict[str, Tensor], mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`append`, within a caller's `atomic`."""
        batch, count = self._check(pieces, mask)
        k, kept = pieces["k"], self._end - self._begin
        if self.window is not None:
            kept = min(kept, self.window)
        if self.capacity is not None and kept + count > self.capacity:
            raise ValueError(
                f"KVCache: got {count} more slots after {kept}; "
                f"expected at most capacity={self.capacity} in all"
            )

        if self.kv_dtype is not None:
            pieces["k"], pieces["v"] = quantize_kv(k, pieces["v"])
        if mask is not None or "mask" in self._storage:
            valid = k.new_ones(batch, count, dtype=torch.bool) if mask is None else mask
            pieces["mask"] = valid[:, None]
            if self._storage and "mask" not in self._storage:
                with ordinary_tensors():
                    self._storage = self._storage | {"mask": valid.new_ones(batch, 1, self._room)}
        shifts = self._shifts(mask) if mask is not None or self._may_end_in_padding else None
        if shifts is not None:
            self._relocate(pieces, kept, self._shifted(pieces, shifts, kept))
        else:
            self._begin = self._end - kept
            if not self._storage or self._end + count > self._room:
                self._relocate(pieces, kept, {name: self[name] for name in self._storage})
            for name, piece in pieces.items():
                self._storage[name].narrow(2, self._end, count).copy_(piece)
        self._end += count
        self._may_end_in_padding, self._derived = mask is not None, None
        self.advance(batch, count, mask, k.device)
        return self["k"], self["v"], self.key_mask

    def _check(self, pieces: dict[str, Tensor], mask: Tensor | None) -> tuple[int, int]:
        """B and n."""
        k = pieces["k"]
        if k.ndim != 4:
            raise ValueError(f"KVCache: k has shape {list(k.shape)}; expected [B, Hkv, n, D]")
        batch, _, count, _ = k.shape
        if mask is not None:
            check_flags(self, "mask", mask, batch, count)
            if mask.device != k.device:
                raise ValueError(f"KVCache: mask is on {mask.device}; expected {k.device}")
        forms = self._forms or {
            name: (tuple(x.shape[1:2]), tuple(x.shape[3:]), x.dtype, x.device)
            for name, x in pieces.items()
        }
        if forms.keys() != pieces.keys():
            raise ValueError(f"KVCache: got {sorted(pieces)}; expected {sorted(forms)}, as before")
        batch = batch if self._batch is None else self._batch
        for name, piece in pieces.items():
            heads, rest, dtype, device = forms[name]
            shape = (batch, *heads, count, *rest)
            if piece.shape != shape or piece.dtype is not dtype or piece.device != device:
                raise ValueError(
                    f"KVCache: {name} is {piece.dtype} of shape {list(piece.shape)} on "
                    f"{piece.device}; expected {dtype} of shape {list(shape)} on {device}"
                )
        self._forms = forms
        return batch, count

    def _keep(self, indices: Tensor) -> None:
        """Copies the slots in use, and leaves the rest of the room untouched."""
        used, self._storage = {name: self[name] for name in self._storage}, {}
        super()._keep(indices)
        count, storage = self._end - self._begin, {}
        for name, x in used.items():
            storage[name] = x.new_empty(len(indices), x.shape[1], self._room, *x.shape[3:])
            if x.requires_grad:
                storage[name][:, :, :count] = x[indices.to(x.device)]
            else:
                torch.index_select(x, 0, indices.to(x.device), out=storage[name][:, :, :count])
        self._storage, self._begin, self._end = storage, 0, count

    def _shifts(self, mask: Tensor | None) -> Tensor | None:
        """[B]: the padding between each sequence's last token and its next; None if all are 0."""
        if not self._closes_gaps or len(self) == 0:
            return None
        shifts = leading_padding(self["mask"][:, 0].flip(1))
        moves = shifts < len(self)
        if mask is not None:
            leading = leading_padding(mask)
            continues = leading < mask.shape[1]
            shifts = shifts + leading * continues
            # A sequence that gets no token can wait, unless the window would leave it behind.
            moves = moves & continues if self.window is None else moves
        shifts = shifts * moves
        return shifts if shifts.any() else None

    def _shifted(self, pieces: dict[str, Tensor], shifts: Tensor, kept: int) -> dict[str, Tensor]:
        """The last `kept` slots and the new ones, with the earlier tokens `shifts` slots later."""
        new, length = pieces["mask"][:, 0], len(self)
        slots = torch.arange(length - kept, length + new.shape[1], device=new.device)
        rows = torch.arange(len(new), device=new.device)[:, None]
        sources = slots - shifts[:, None]
        inside, sources = (sources >= 0) & (sources < length), sources.clamp(0, length - 1)
        joined = {name: self[name].transpose(1, 2)[rows, sources] for name in pieces}
        joined["mask"] &= inside[..., None]
        for name, piece in pieces.items():
            joined[name][:, kept:][new] = piece.transpose(1, 2)[new]
        return {name: x.transpose(1, 2) for name, x in joined.items()}

    def _relocate(self, pieces: dict[str, Tensor], kept: int, start: dict[str, Tensor]) -> None:
        """Makes new storage that begins with `start`. A step that fails returns to the old."""
        # Room for twice what is kept makes a move rare enough to cost O(1) a token.
        room = max(2 * kept + pieces["k"].shape[2], _LEAST_SLOTS)
        room = self.capacity if self.capacity is not None and self.window is None else room
        with ordinary_tensors():
            storage = {n: x.new_empty(*x.shape[:2], room, *x.shape[3:]) for n, x in pieces.items()}
        for name, x in start.items():
            storage[name][:, :, : x.shape[2]] = x
        self._storage, self._begin, self._end, self._room = storage, 0, kept, room
