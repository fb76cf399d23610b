"""The dense probabilities of an attention call."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from ..patterns import Pattern
from .attention import Attention, attend
from .operator import Operator
from .tensors import Items, accumulator_dtype

_V = Attention.required.index("v")


class AttentionWeights(Operator):
    """Takes the arguments of `Attention`, and ignores v and dropout."""

    name = "attention_weights"
    required = Attention.required
    optional = Attention.optional
    options = Attention.options
    results = ("weights",)
    batch_ranks: ClassVar = Attention.batch_ranks

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, k = tensors[:2]
        return (q.new_empty((*q.shape[:3], *k.shape[2:3]), dtype=accumulator_dtype(q.dtype)),)

    allocate_gradient = Attention.allocate_gradient  # type: ignore[assignment]

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        return [index for index in super().select_gradients(needed) if index != _V]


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

    They are float32, or float64 for float64 inputs.
    """
    return attend(
        *(q, k, k, pattern, causal, False, scale, mask, bias, 0.0),
        *(relative_bias, alibi_slopes, softcap, sinks, kv_lengths),
        op=_attention_weights,
    )[0]
