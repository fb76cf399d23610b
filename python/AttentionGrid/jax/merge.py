"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

from jax import Array

from .arrays import as_array, widen
from .operator import Operator

_merge = Operator("merge_attention")


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """`AttentionGrid.merge_attention` on JAX arrays [B, H, N, Dv] and [B, H, N]: (output, lse)."""
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            "merge_attention: outputs and lses must have the same positive length, "
            f"got {len(outputs)} and {len(lses)}"
        )
    first = as_array("merge_attention", "outputs", outputs[0])
    tensors = [x for out, lse in zip(outputs, lses, strict=True) for x in (out, widen(lse, first))]
    out, lse = _merge(2, outputs=tensors[0], lses=tensors[1], more=tuple(tensors[2:]))
    return out, lse
