"""The dense probabilities of an attention call."""

from typing import Unpack

from torch import Tensor

from ..patterns import Pattern
from .attention import ScoreOptions
from .operator import Operator

_weights = Operator("attention_weights", lowered=("q", "k"))


def attention_weights(
    q: Tensor,
    k: Tensor,
    pattern: Pattern | None = None,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    **scores: Unpack[ScoreOptions],
) -> Tensor:
    """The probabilities [B, H, Nq, Nk] that `attention` applies to v, given the same arguments.

    They are float32, or float64 for float64 inputs.
    """
    visibility = {"pattern": pattern, "causal": causal, "mask": mask, "kv_lengths": kv_lengths}
    return _weights(q=q, k=k, **visibility, **scores)[0]
