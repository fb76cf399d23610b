"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from torch import Tensor

from .checks import require_tensors
from .operator import Operator
from .tensors import accumulator_dtype, cast

_merge = Operator("merge_attention")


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
    require_tensors("merge_attention", outputs=outputs[0])
    dtype = accumulator_dtype(outputs[0].dtype)
    tensors = [x for out, lse in zip(outputs, lses, strict=True) for x in (out, cast(lse, dtype))]
    out, lse = _merge(2, outputs=tensors[0], lses=tensors[1], more=tuple(tensors[2:]))
    return out, lse
