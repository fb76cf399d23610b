"""Landmark and hierarchical attention, which reach far keys through summaries."""

from jax import Array

from .arrays import Layout
from .operator import Operator

_landmark = Operator("landmark_attention").called("fused_landmark_attention", scale="sm_scale")
_hierarchical = Operator("hierarchical_attention")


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
    options = {"scale": sm_scale, "block_size": block_size, "top_k": top_k}
    return _landmark(1, layout, q=q, k=k, v=v, is_mem=is_mem, key_mask=key_mask, **options)[0]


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
    return _hierarchical(1, layout, q=q, k=k, v=v, key_mask=key_mask, **options)[0]
