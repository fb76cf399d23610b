"""What a model remembers between the steps of decoding."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_count


class ModelCache:
    """The states of a model's parts, and where its sequences stand. Get one from `new_cache()`."""

    def __init__(self, parts: list[Any], capacity: int | None = None) -> None:
        self.parts = parts
        self.capacity = None if capacity is None else check_count(self, "capacity", capacity)
        self.next_position: Tensor | int = 0
        """The position of the next token: one number while no mask was given, else [B]."""
        self.is_midway = False
        """Whether some parts have taken a step that the others have not."""
        self._slots = self._batch = 0

    def __len__(self) -> int:
        """The number of tokens that were passed, padding included."""
        return self._slots

    def check_room(self, batch: int, count: int) -> None:
        """Raises unless `count` more tokens fit, before any part has changed."""
        if self.is_midway:
            raise ValueError(
                "ModelCache: a step failed after some layers had taken it; "
                "expected clear() or a new cache"
            )
        if self.capacity is not None and self._slots + count > self.capacity:
            raise ValueError(
                f"ModelCache: got {count} more tokens after {self._slots}; "
                f"expected at most capacity={self.capacity} in all"
            )
        if (self._slots or self._batch) and batch != self._batch:
            raise ValueError(
                f"ModelCache: got {batch} sequences; expected {self._batch}, as before"
            )

    def advance(self, batch: int, count: int, mask: Tensor | None) -> None:
        """Counts the tokens that every part has now seen."""
        self._slots, self._batch, self.is_midway = self._slots + count, batch, False
        self.next_position = self.next_position + (count if mask is None else mask.sum(1))

    def select(self, sequences: Tensor) -> None:
        """Keeps the sequences with these indices, in this order, as beam search needs."""
        if isinstance(sequences, Tensor) and sequences.dtype is torch.bool:
            sequences = sequences.nonzero()[:, 0]
        for part in self.parts:
            part.select(sequences)
        self._batch = len(sequences)
        if isinstance(self.next_position, Tensor):
            self.next_position = self.next_position[sequences]

    def clear(self) -> None:
        """Forgets every token."""
        for part in self.parts:
            part.clear()
        self._slots = self._batch = self.next_position = 0
        self.is_midway = False


class PagedModelCache(ModelCache):
    """A `PagedKVCache` for each layer. Sequences may join it as well as leave."""

    @property
    def lengths(self) -> Tensor:
        """[B]: how many tokens each sequence has."""
        return self.parts[0].lengths

    @property
    def pages_in_use(self) -> int:
        """In each layer's pool."""
        return self.parts[0].pages_in_use

    def add(self, count: int = 1) -> None:
        """Adds empty sequences to the end of the batch."""
        for part in self.parts:
            part.add(count)
        self._batch += count
        self.next_position = self.parts[0].next_position
