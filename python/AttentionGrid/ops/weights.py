"""The dense probabilities of an attention call, for inspection and plots."""

from typing import ClassVar

from torch import Tensor

from ..patterns import Pattern
from .attention import Attention, attend
from .operator import Operator
from .tensors import Items, accumulator_dtype


class AttentionWeights(Operator):
    """Takes the arguments of `Attention`, and ignores v and dropout."""

    name = "attention_weights"
    required = Attention.required
    optional = Attention.optional
    options = Attention.options
    residuals = ("weights",)
    batch_ranks: ClassVar = Attention.batch_ranks

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, k = tensors[:2]
        return (q.new_empty((*q.shape[:3], *k.shape[2:3]), dtype=accumulator_dtype(q.dtype)),)


_attention_weights = AttentionWeights()


def attention_weights(
    q: Tensor,
    k: Tensor,
    pattern: Pattern | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """The probabilities [B, H, Nq, Nk] that `attention` applies to v, given the same arguments.

    They are float32 (float64 for float64 inputs) and carry no gradient.
    """
    return attend(
        *(q, k, k, pattern, causal, False, scale, mask, bias, 0.0),
        *(relative_bias, alibi_slopes, softcap, sinks, kv_lengths),
        op=_attention_weights,
    )[0]
