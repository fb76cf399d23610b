"""Attention on jagged nested tensors, as one row of packed sequences with no padding."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import patterns
from ..schema import Items

if TYPE_CHECKING:
    from .operator import Operator

_POSITION_FREE = ("q", "k", "v", "sinks", "seed")


def apply(op: "Operator", tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
    """For the op `attention` on q, k and v [B, H, j, D]."""
    arguments = op.named(tensors, options)
    if arguments.pop("pattern"):
        raise ValueError(f"{op.caller}: pattern must be None beside nested tensors, got one")
    for index, (x, declared) in enumerate(zip(tensors, op.schema.inputs, strict=True)):
        name = op.name_of(index)
        if x is not None and declared.name not in _POSITION_FREE:
            raise ValueError(f"{op.caller}: {name} must be None beside nested tensors, got one")
        if index < 3 and not _is_jagged_by_head(x):
            got = list(x.shape) if _is_jagged(x) else "another kind"
            raise ValueError(
                f"{op.caller}: {name} must be a jagged nested tensor [B, H, j, D], as another "
                f"argument is nested, got {got}"
            )
    q, k, v = (x.transpose(1, 2) for x in tensors[:3])
    pattern = pattern_of(op.caller, q, k, v, arguments["causal"], arguments["top_left"])
    rows = {
        name: x.values().transpose(0, 1)[None] for name, x in zip("qkv", (q, k, v), strict=True)
    }
    packed = op.bind(**arguments | rows | {"pattern": pattern, "causal": False, "top_left": False})
    results = op.apply(*packed, count)[:count]
    return [nest_like(q, x[0].transpose(0, 1)).transpose(1, 2) for x in results]


def nest_like(x: Any, rows: Tensor) -> Tensor:
    """It has the jagged size of `x`, so the two can be added."""
    return torch.nested.nested_tensor_from_jagged(rows, x.offsets(), x.lengths())


def _is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.jagged


def _is_jagged_by_head(x: Any) -> bool:
    return _is_jagged(x) and x.ndim == 4 and x.values().shape[0] == x.shape[1]


def _spans(x: Any) -> tuple[Tensor, Tensor]:
    """The first row and the length of each sequence. There may be holes between them."""
    offsets, lengths = x.offsets(), x.lengths()
    return offsets[:-1], offsets.diff() if lengths is None else lengths


def _lie_alike(k: Tensor, v: Tensor) -> bool:
    return k.shape[1] == v.shape[1] or all(map(torch.equal, _spans(k), _spans(v)))


def pattern_of(op: str, q: Any, k: Any, v: Any, causal: bool, top_left: bool) -> patterns.Pattern:
    """What the rows of `q.values()` see of `k.values()`, for tensors [B, j, ...]."""
    if not len(q) == len(k) == len(v) or not _lie_alike(k, v):
        raise ValueError(
            f"{op}: the keys must have as many sequences as the queries, and the lengths of "
            f"the values, got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    has_holes = q.lengths() is not None or k.lengths() is not None
    if not (has_holes or (causal and top_left and q.offsets() is not k.offsets())):
        return patterns.ragged(q.offsets(), k.offsets(), right=0 if causal else None)
    row = torch.arange(len(q.values()), device=q.device)
    sequence = (torch.searchsorted(_spans(q)[0].long(), row, right=True) - 1).clamp(min=0)
    q_start, q_length, k_start, seen = (x[sequence] for x in (*_spans(q), *_spans(k)))
    i = row - q_start
    if causal:
        seen = seen.minimum(i + 1 if top_left else i + 1 + seen - q_length)
    return patterns.intervals(k_start, k_start + seen.where((i >= 0) & (i < q_length), 0))
