"""Landmark and hierarchical attention, which reach far keys through summaries."""

from typing import Any

from jax import Array

from .arrays import Layout, accumulator_dtype
from .operator import Operator, Shapes
from .softmax import allocate_attention


def _allocate_landmark(*tensors: Any) -> Shapes:
    return allocate_attention(*tensors)[::2]


def _allocate_hierarchical(q: Any, *others: Any, causal: bool) -> Shapes:
    out, _, stats = allocate_attention(q, *others)
    if causal or q.ndim != 4:
        return out, stats
    return out, ((*q.shape[:2], 2 * q.shape[2] + 512, 4), accumulator_dtype(q))


_QKV = ("q", "k", "v")
_landmark = Operator("landmark_attention", _allocate_landmark, _QKV, (), ("is_mem", "key_mask"))
_hierarchical = Operator(
    "hierarchical_attention",
    _allocate_hierarchical,
    _QKV,
    (),
    ("key_mask",),
    shaping_flags=("causal",),
)


def fused_landmark_attention(
    q: Array,
    k: Array,
    v: Array,
    is_mem: Array | None,
    sm_scale: float | None = None,
    block_size: int = 64,
    *,
    key_mask: Array | None = None,
    top_k: int | None = None,
    layout: Layout = "BHND",
) -> Array:
    """`AttentionGrid.fused_landmark_attention` on JAX arrays; `layout` is as for `attention`."""
    options = {"sm_scale": sm_scale, "block_size": block_size}
    options |= {"retrieves": top_k is not None, "top_k": top_k}
    return _landmark((q, k, v, is_mem, key_mask), options, layout=layout)[0]


def hierarchical_attention(
    q: Array,
    k: Array,
    v: Array,
    block_size: int = 16,
    *,
    causal: bool = False,
    key_mask: Array | None = None,
    scale: float | None = None,
    layout: Layout = "BHND",
) -> Array:
    """`AttentionGrid.hierarchical_attention` on JAX arrays; `layout` is as for `attention`."""
    options = {"block_size": block_size, "causal": causal, "scale": scale}
    return _hierarchical((q, k, v, key_mask), options, layout=layout)[0]
