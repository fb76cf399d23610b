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
    """Returns the probabilities that [`attention`][AttentionGrid.attention] applies to the values.

    The result takes memory for every pair of a query and a key. It gives gradients to the same
    arguments as `attention` does. Where a weight is 0 its own gradient is ignored, so a loss such
    as the entropy needs no mask.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`.
        pattern: Which keys each query sees, from `AttentionGrid.patterns`.
        causal: Whether to hide the keys after each query's position.
        mask: Booleans that broadcast to `[B, H, Nq, Nk]`, in which True is visible.
        kv_lengths: The number of keys of each sequence, `[B]`.
        **scores: `scale`, `softcap`, `bias`, `relative_bias`, `alibi_slopes` and `sinks`, as for
            [`attention`][AttentionGrid.attention].

    Returns:
        The weights `[B, H, Nq, Nk]` in float32, or in float64 for float64 inputs.

    Examples:
        >>> q = k = torch.zeros(1, 1, 2, 8)
        >>> ag.attention_weights(q, k, causal=True)[0, 0]
        tensor([[1.0000, 0.0000],
                [0.5000, 0.5000]])
    """
    visibility = {"pattern": pattern, "causal": causal, "mask": mask, "kv_lengths": kv_lengths}
    return _weights(q=q, k=k, **visibility, **scores)[0]
