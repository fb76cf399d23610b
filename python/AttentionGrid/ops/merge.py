"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from torch import Tensor

from .checks import require_tensors
from .operator import Operator
from .tensors import accumulator_dtype, cast

_merge = Operator("merge_attention")


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over disjoint sets of keys into that over their union.

    It is differentiable. A part in which a query saw nothing contributes nothing to that query.

    Args:
        outputs: The output `[B, H, N, Dv]` for each set of keys.
        lses: The log-sum-exp `[B, H, N]` for each set, which [`attention`][AttentionGrid.attention]
            gives with `return_lse=True`.

    Returns:
        The output and the log-sum-exp over all the keys.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 2, 8, 16)
        >>> first = ag.attention(q, k[:, :, :5], v[:, :, :5], return_lse=True)
        >>> rest = ag.attention(q, k[:, :, 5:], v[:, :, 5:], return_lse=True)
        >>> out, lse = ag.merge_attention([first[0], rest[0]], [first[1], rest[1]])
        >>> torch.allclose(out, ag.attention(q, k, v), atol=1e-5)
        True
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
