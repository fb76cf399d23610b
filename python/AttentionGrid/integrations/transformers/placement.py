"""Turns a pattern over each sequence's own positions into one over the slots of a layer's call."""

from typing import Any

import torch
from torch import Tensor

from ... import patterns
from ...patterns import Pattern
from ...patterns.pattern import fold, join, rule
from .packing import first_slots
from .request import MaskRequest

# What the last axes of each of a rule's tensors count: queries, keys or both.
_AXES = {
    **dict.fromkeys(("padding", "documents", "global_tokens"), ("k",)),
    **dict.fromkeys(("buckets", "keep"), ("q", "k")),
    **dict.fromkeys(("blocks", "mask"), ("qk",)),
}
RELATIVE = frozenset({"causal", "window"})
PLACEABLE = frozenset({*RELATIVE, "prefix", "dilated", *_AXES})


class Placement:
    """Where the sequences of one step start, after their padding or at each packed document."""

    def __init__(self, request: MaskRequest, heads: int) -> None:
        self.request, self.heads = request, heads
        self.has_plain_rows = request.origins is None and request.documents is None

    def place(self, pattern: Pattern, sees_prefix: Tensor | None = None) -> Pattern:
        """`sees_prefix` [B, Nq] is False for the queries from which any prefix is hidden."""

        def placed(kind: str, numbers: tuple[int, int], tensors: tuple[Any, ...]) -> Pattern:
            tensors = tuple(x.to(self.request.device) for x in tensors)
            if kind == "prefix":
                return self.prefix(tensors[0][:, None] if tensors else numbers[0], sees_prefix)
            if kind == "dilated":
                return self._dilated(*numbers)
            return self._looked_up(kind, numbers, tensors)

        return fold(pattern, placed, join)

    def prefix(self, length: Tensor | int, flags: Tensor | None) -> Pattern:
        """The first `length` tokens, for all queries or for those that `flags` [B, Nq] marks."""
        request, nk = self.request, self.request.kv_length
        if flags is None and self.has_plain_rows and isinstance(length, int):
            return patterns.prefix(
                max(length - (0 if request.kept_sinks else request.kv_offset), 0)
            )
        starts = self.starts.clamp(min=0) if request.kept_sinks else self.starts
        if request.documents is not None:
            starts = starts[:, self.query_slots]
        ends = (starts + length).clamp(0, nk)
        if flags is None and request.documents is None:
            return patterns.prefix(ends[:, 0])
        starts = starts.clamp(0, nk)
        starts, ends = torch.broadcast_tensors(starts, ends if flags is None else ends * flags)
        return patterns.intervals(starts[:, None], ends.maximum(starts)[:, None])

    @property
    def query_slots(self) -> Tensor:
        request = self.request
        return self._count(request.q_length) + (request.q_offset - request.kv_offset)

    @property
    def starts(self) -> Tensor:
        """[B, 1], or [B, Nk] with documents: the slot of the first token, below 0 once gone."""
        request = self.request
        origins = self._count(1) if request.origins is None else request.origins
        starts = origins[:, None] - request.kv_offset
        if request.documents is None:
            return starts
        is_first = request.documents.diff(prepend=request.documents[:, :1]) != 0
        return first_slots(is_first).maximum(starts)

    @property
    def query_positions(self) -> Tensor:
        """[B, Nq], and 0 for padding before the first token."""
        starts = self.starts if self.request.documents is None else self.starts[:, self.query_slots]
        return (self.query_slots - starts).clamp(min=0)

    @property
    def key_positions(self) -> Tensor:
        """[B, Nk]. The spare slots of a static cache take the position of the last token."""
        positions = self._count(self.request.kv_length).minimum(self.query_slots[-1]) - self.starts
        return positions.clamp(min=0)

    def _count(self, length: int) -> Tensor:
        return torch.arange(length, device=self.request.device)

    def _dilated(self, size: int, rate: int) -> Pattern:
        if self.request.documents is None and not self.request.kv_offset:
            return patterns.dilated(size, rate, origins=self.request.origins)
        positions = [self.query_positions[:, None], self.key_positions[:, None]]
        offsets = self._count(self.heads)[:, None] % rate
        selected = patterns.keep(*(x % size % rate == offsets for x in positions))
        return patterns.buckets(*(x // size for x in positions)) & selected

    def _looked_up(self, kind: str, numbers: tuple[int, int], tensors: tuple[Any, ...]) -> Pattern:
        is_in_place = self.has_plain_rows and not self.request.kv_offset
        if kind in RELATIVE:
            return rule(kind, numbers=numbers)
        size = numbers[0] if kind == "blocks" else 1
        queries, keys = self.query_positions // size, self.key_positions // size
        covered = min(
            min(x.shape[-len(axes) :]) for x, axes in zip(tensors, _AXES[kind], strict=True)
        )
        if keys.max() >= covered:
            raise ValueError(
                f"attentiongrid: the pattern's {kind} covers {covered * size} tokens, "
                f"got a sequence of {int(self.key_positions.max()) + 1}"
            )
        if kind == "blocks" and is_in_place:
            count = (self.request.kv_length - 1) // size + 1
            missing = max(count - covered, 0)  # For the spare slots of a static cache.
            layout = torch.nn.functional.pad(tensors[0][..., :covered, :covered], (0, missing) * 2)
            return patterns.blocks(layout[..., :count, :count], size)
        found = [_at(x, axes, queries, keys) for x, axes in zip(tensors, _AXES[kind], strict=True)]
        return rule("mask" if kind == "blocks" else kind, *found)


def _at(x: Tensor, axes: str, queries: Tensor, keys: Tensor) -> Tensor:
    """The entries of `x` [B, ..., N] or [B, H, N, N] at these positions."""
    if axes == "qk":
        rows = torch.arange(len(x), device=x.device).view(-1, 1, 1)
        return x[rows, :, queries[:, :, None], keys[:, None]].permute(0, 3, 1, 2)
    positions = queries if axes == "q" else keys
    return x.take_along_dim(positions if x.ndim == 2 else positions[:, None], -1)
