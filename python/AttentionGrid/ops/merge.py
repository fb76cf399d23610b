"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from .checks import require_one_device, require_tensors
from .operator import Operator
from .tensors import Items, accumulator_dtype, cast, empty_like


class MergeAttention(Operator):
    """The tensors alternate between an output and its log-sum-exp."""

    name = "merge_attention"
    required = ("first_out", "first_lse")
    results = ("out", "lse")
    batch_ranks: ClassVar = {"first_out": 4, "first_lse": 3}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        return empty_like(tensors[0]), empty_like(tensors[1])

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        return list(range(len(needed)))


_merge_attention = MergeAttention()


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (output, lse) of attention over the union of disjoint sets of keys.

    Args:
        outputs: the output [B, H, N, Dv] for each set.
        lses: the log-sum-exp [B, H, N] for each set, from `attention(..., return_lse=True)`.
    """
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            "merge_attention: outputs and lses must have the same positive length, "
            f"got {len(outputs)} and {len(lses)}"
        )
    for out, lse in zip(outputs, lses, strict=True):
        require_tensors("merge_attention", outputs=out, lses=lse)
        require_one_device(
            "merge_attention", ("outputs[0]", "outputs", "lses"), (outputs[0], out, lse)
        )
    dtype = accumulator_dtype(outputs[0].dtype)
    tensors = [x for out, lse in zip(outputs, lses, strict=True) for x in (out, cast(lse, dtype))]
    out, lse = _merge_attention(tuple(tensors), (), 2)
    return out, lse
