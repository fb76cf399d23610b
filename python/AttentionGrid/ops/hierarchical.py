"""Hierarchical attention (H-Transformer-1D)."""

from typing import ClassVar

from torch import Tensor

from .operator import Operator
from .tensors import Items, accumulator_dtype, autocast_all, empty_output


class Hierarchical(Operator):
    name = "hierarchical_attention"
    required = ("q", "k", "v")
    optional = ("key_mask",)
    options = ("int block_size", "bool causal", "float? scale")
    results = ("out",)
    residuals = ("stats",)
    batch_ranks: ClassVar = {"q": 4, "k": 4, "v": 4, "key_mask": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, _, v, _ = tensors
        out = empty_output(q, v)
        if count == 1:
            return (out,)
        rows = (q.shape[2], 2) if options[1] else (2 * q.shape[2] + 512, 4)
        return out, q.new_empty((*q.shape[:2], *rows), dtype=accumulator_dtype(q.dtype))


_hierarchical = Hierarchical()


def hierarchical_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int = 16,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention that reads 2 * block_size tokens exactly, and block_size pooled keys per level.

    Args:
        q: [B, H, N, D]. In the causal form it may hold only the last tokens.
        k: [B, Hkv, N, D].
        v: [B, Hkv, N, Dv].
        block_size: up to twice this many tokens, the result is that of full attention.
        causal: hides later tokens, and does not pool the queries.
        key_mask: boolean [B, N], False for padding, whose rows of the result are 0.
        scale: 1 / sqrt(D) by default.
    """
    tensors = (*autocast_all(q, k, v), key_mask)
    return _hierarchical(tensors, (block_size, causal, scale))[0]
