"""The contract of every cache, and the step that happens whole or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...checks import check_count
from ...patterns import Pattern
from ..checks import refusal


class Cache:
    """The base of every cache: where the sequences of a batch stand, and what is kept of them.

    A step happens whole or not at all. After an error or Ctrl-C inside it, the cache is as it was.

    A subclass keeps its state in attributes, which it sets in `clear`. It gets `select` and whole
    steps from two rules. Every tensor, also one in a list or dict, has the sequences on its first
    axis. And a step replaces attributes, and writes in place only where the state before it reads
    nothing.

    Args:
        parts: The caches within this one, such as those of a model's layers.
        capacity: The most tokens that it takes, padding included. By default there is no limit.

    Examples:
        >>> layer = ag.SelfAttention(16, 2, causal=True)
        >>> cache = layer.new_cache()
        >>> mask = torch.tensor([[True, True, True], [False, True, True]])
        >>> out = layer(torch.randn(2, 3, 16), mask, cache=cache)
        >>> cache.select([1, 1, 0])
        >>> cache.lengths
        tensor([2, 2, 3])
    """

    kv_dtype: torch.dtype | None = None
    """It is `torch.int8` in a cache that rounds the keys and values that it is given."""

    def __init__(self, parts: Iterable[Any] = (), capacity: int | None = None) -> None:
        self.capacity = None if capacity is None else check_count(self, "capacity", capacity)
        self.parts: tuple[Any, ...] = ()
        self.clear()
        self.parts = tuple(parts)

    def clear(self) -> None:
        """Forgets every token and frees the storage."""
        for part in self.parts:
            part.clear()
        self.next_position: Tensor | int = 0
        """The position of the next token: one integer until a piece has padding, then `[B]`."""
        self._slots = 0
        self._batch: int | None = None
        self._device: torch.device | None = None
        self._foreign_uses = 0  # Of parts that are no Cache, and so cannot be put back.
        self._is_torn = False

    def __len__(self) -> int:
        """The number of tokens that were passed, padding included."""
        return self._slots

    @property
    def lengths(self) -> Tensor:
        """How many tokens each sequence has had, `[B]`, with forgotten ones and without padding."""
        zeros = torch.zeros(self._batch or 0, dtype=torch.int64, device=self._device)
        return zeros + self.next_position

    def select(self, sequences: Tensor | Sequence[int]) -> None:
        """Keeps, reorders or repeats sequences, as beam search does.

        Args:
            sequences: The indices of the sequences to keep, in their new order, or booleans `[B]`
                that are True for those to keep.
        """
        if self._batch is None:
            return
        device = sequences.device if isinstance(sequences, Tensor) else self._device
        indices = torch.arange(self._batch, device=device)[sequences]
        if indices.ndim != 1:
            raise refusal(self, "sequences", f"{sequences}", "one axis of indices")
        with atomic(self), ordinary_tensors():
            for index in range(len(self.parts)):
                self.part(index).select(indices)
            self._keep(indices)
            self._batch = len(indices)

    def part(self, index: int) -> Any:
        """Hands out one of `parts` for a step that may change it.

        A part that is no `Cache` cannot be put back. If the step then fails, this cache refuses
        further steps until it is cleared.

        Args:
            index: Its place in `parts`.

        Returns:
            The part.
        """
        part = self.parts[index]
        if not isinstance(part, Cache):
            self._foreign_uses += 1
        return part

    def check_room(self, batch: int, count: int) -> None:
        """Checks that a piece can follow the tokens that the cache has seen.

        Args:
            batch: The number of sequences in the piece.
            count: The number of tokens in each, padding included.

        Raises:
            ValueError: If the piece exceeds the capacity or has another batch size.
        """
        name = type(self).__name__
        if self._is_torn:
            raise ValueError(
                f"{name}: a step failed after it had reached a layer whose state is no Cache, "
                "which cannot be put back; expected clear() or a new cache"
            )
        if self.capacity is not None and self._slots + count > self.capacity:
            raise ValueError(
                f"{name}: got {count} more tokens after {self._slots}; "
                f"expected at most capacity={self.capacity} in all"
            )
        if self._batch is not None and batch != self._batch:
            raise ValueError(f"{name}: got {batch} sequences; expected {self._batch}, as before")

    def advance(self, batch: int, count: int, mask: Tensor | None, device: torch.device) -> None:
        """Counts a piece, which updates `len()`, `lengths` and `next_position`.

        Args:
            batch: The number of sequences in the piece.
            count: The number of tokens in each, padding included.
            mask: Booleans `[batch, count]`, False for padding, or None.
            device: The device of the piece.
        """
        self._slots, self._batch, self._device = self._slots + count, batch, device
        self.next_position = self.next_position + (count if mask is None else mask.sum(1))

    def _keep(self, indices: Tensor) -> None:
        """`select` of the cache's own attributes."""
        vars(self).update(_selected(vars(self), indices))


class AttendingCache(Cache, ABC):
    """A cache whose storage only its own kernel reads, so that it computes the attention itself."""

    @abstractmethod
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


def atomic(cache: object) -> AbstractContextManager[None]:
    """A block around one step. Any exception in it, Ctrl-C too, leaves a `Cache` as it was."""
    return _Step(cache) if isinstance(cache, Cache) else nullcontext()


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """For storage: what `inference_mode` allocates could not be written outside it."""
    records = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(records):
        yield


class _Step:
    def __init__(self, cache: Cache) -> None:
        self.before = [(cache, cache.__dict__.copy())]
        for outer, _ in self.before:
            for part in outer.parts:
                if isinstance(part, Cache):
                    self.before.append((part, part.__dict__.copy()))

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            return
        for cache, state in self.before:
            if cache._foreign_uses != state["_foreign_uses"]:
                state |= {"_foreign_uses": cache._foreign_uses, "_is_torn": True}
            cache.__dict__ = state


def _selected(x: Any, indices: Tensor) -> Any:
    if isinstance(x, dict):
        return {name: _selected(y, indices) for name, y in x.items()}
    if isinstance(x, list):
        return [_selected(y, indices) for y in x]
    return x.index_select(0, indices.to(x.device)) if isinstance(x, Tensor) else x
