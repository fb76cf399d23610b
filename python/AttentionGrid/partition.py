"""Along which axes a call can be split among devices, for either framework.

Sequences are independent in every op, and so are heads where the first input is [B, H, N, D]. The
schema says which tensors have a batch axis, and a head axis follows it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .schema import Signature

_HEADS_OF_TABLES = {"relative_bias": 0, "sinks": 0, "alibi_slopes": -1}
_TOKENS_FIRST = ("gather_tokens", "lsh_buckets")
"""Their first input is [B, N, H, D]."""


class Split(NamedTuple):
    """A way to split a call. Axis `axis` of the first input and of all results is cut."""

    axis: int
    input_axes: tuple[int | None, ...]
    """None for an input that every device needs whole."""


def split(
    op: Signature, shapes: Sequence[Sequence[int] | None], axis: int, parts: int
) -> Split | None:
    """The split of the first input's `axis` into equal parts, or None if there is none."""
    first, rank = shapes[0], op.schema.inputs[0].batch_rank
    has_heads = rank == 4 and op.name not in _TOKENS_FIRST
    if first is None or len(first) != rank or axis > has_heads or first[axis] % parts:
        return None
    axes: list[int | None] = []
    for index, shape in enumerate(shapes):
        at = None if shape is None else _axis_of(op, index, len(shape), axis)
        if shape is None or at is None or shape[at] == 1:
            axes.append(None)
        elif shape[at] % parts:
            return None
        else:
            axes.append(at)
    return Split(axis, tuple(axes))


def _axis_of(op: Signature, index: int, ndim: int, axis: int) -> int | None:
    """Where an input has the batch (0) or the heads (1). It may lack leading axes."""
    rank = ndim
    if index < len(op.schema.inputs):
        name, _, rank = op.schema.inputs[index]
        if axis == 1 and name in _HEADS_OF_TABLES and ndim:
            return _HEADS_OF_TABLES[name] % ndim
    at = axis - (rank - ndim)
    return at if rank > 2 * axis and 0 <= at < ndim else None
