"""Softmax attention."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from ..checks import Precision, precision_code
from ..patterns import Pattern
from .checks import require_flags
from .operator import Operator

attention_op = Operator("attention", lowered=("q", "k", "v"))
"""It also takes `top_left`, which puts query i at position i."""


class ScoreOptions(TypedDict, total=False):
    """What `attention` takes to change its logits."""

    scale: float | None
    bias: Tensor | None
    relative_bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None


class _Options(ScoreOptions, total=False):
    causal: bool
    mask: Tensor | None
    kv_lengths: Tensor | None
    dropout: float
    precision: Precision | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    dropout: float = 0.0,
    precision: Precision | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of each query over the keys that it sees.

    Query i sits at position i + Nk - Nq. A query that sees nothing gives 0.

    Args:
        q: [B, H, Nq, D].
        k: [B, Hkv, Nk, D]; head h reads KV head h // (H / Hkv).
        v: [B, Hkv, Nk, Dv]. Without a gradient, k and v may be the results of `quantize_kv`.
        pattern: which keys each query sees, from `AttentionGrid.patterns`.
        causal: hides the keys after each query's position.
        scale: multiplies q·k; 1 / sqrt(D) by default.
        mask: boolean, broadcast to [B, H, Nq, Nk]; True is visible.
        bias: added to the logits, broadcast to [B, H, Nq, Nk]; -inf hides a key.
        relative_bias: [H, 2R + 1]; adds entry R + clamp(j - position, -R, R).
        alibi_slopes: [H] or [B, H]; subtracts slope * |position - j|.
        softcap: turns a score s into softcap * tanh(s / softcap), before any bias.
        sinks: [H]; one more logit in each row's denominator.
        kv_lengths: integers [B] that replace Nk for each sequence.
        dropout: the probability of dropping a weight after the softmax.
        precision: "highest" is fp32 accuracy. "high" allows fp32 inputs the error of TF32 when no
            gradient follows, and is faster on x86. The default is the setting of
            `torch.set_float32_matmul_precision`.
        return_lse: also returns the natural log of each row's denominator, [B, H, Nq].

    Returns:
        The output [B, H, Nq, Dv], in the memory order of q, or the pair (output, lse).
    """
    if return_lse is not False:
        require_flags("attention", return_lse=return_lse)
    arguments = attention_op.bind(
        q=q,
        k=k,
        v=v,
        pattern=pattern,
        causal=causal,
        scale=scale,
        mask=mask,
        bias=bias,
        relative_bias=relative_bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        kv_lengths=kv_lengths,
        dropout=dropout,
        precision=None if precision is None else precision_code("attention", precision),
    )
    results = attention_op.call(arguments, 2 if return_lse else 1)
    return (results[0], results[1]) if return_lse else results[0]
