"""Joins attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from jax import Array

from .arrays import as_array, widen
from .operator import Operator, Shapes


def _allocate(out: Any, lse: Any, *_: Any) -> Shapes:
    return (out.shape, out.dtype), (lse.shape, lse.dtype)


@cache
def _merge(parts: int) -> Operator:
    names = ("outputs", "lses") * parts
    return Operator("merge_attention", _allocate, names, results=2, saves_results=False)


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """`AttentionGrid.merge_attention` on JAX arrays [B, H, N, Dv] and [B, H, N]: (output, lse)."""
    if len(outputs) != len(lses) or len(outputs) == 0:
        raise ValueError(
            "merge_attention: outputs and lses must have the same positive length, "
            f"got {len(outputs)} and {len(lses)}"
        )
    first = as_array("merge_attention", "outputs", outputs[0])
    tensors = [x for out, lse in zip(outputs, lses, strict=True) for x in (out, widen(lse, first))]
    out, lse = _merge(len(outputs))(tuple(tensors), {}, 2)
    return out, lse
