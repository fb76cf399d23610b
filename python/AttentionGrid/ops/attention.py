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
    """Computes softmax attention of each query over the keys that it sees.

    Query i sits at position `i + Nk - Nq`, so the last query lines up with the last key, as it does
    when decoding from a cache. Its logit for key j is

        softcap * tanh(scale * q·k / softcap) + bias + relative bias - slope * |position - j|

    A key is visible when `pattern`, `causal`, `mask` and `kv_lengths` all allow it and its bias is
    not -inf. A query that sees nothing gives the output 0, the gradient 0 and the log-sum-exp -inf.

    q, k and v share one dtype: float32, bfloat16 or float16, or float64 on the CPU. They may have
    any strides, and heads of up to 1,024 channels on the CPU and 512 on CUDA. The biases, slopes
    and sinks may have any floating dtype. q, k, v, `bias`, `relative_bias` and `sinks` get
    gradients.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k: The keys, `[B, Hkv, Nk, D]`. Query head h reads the KV head `h // (H / Hkv)`.
        v: The values, `[B, Hkv, Nk, Dv]`. If no gradient is needed, k and v may be the results of
            [`quantize_kv`][AttentionGrid.quantize_kv].
        pattern: Which keys each query sees, from `AttentionGrid.patterns`.
        causal: Whether to hide the keys after each query's position.
        scale: The factor of q·k. The default is `1 / sqrt(D)`.
        mask: Booleans that broadcast to `[B, H, Nq, Nk]`, in which True is visible.
        bias: Added to the logits, broadcast to `[B, H, Nq, Nk]`. Only -inf hides a key: any finite
            value, `finfo.min` too, is an ordinary bias.
        relative_bias: A table `[H, 2R + 1]`, whose entry `R + clamp(j - position, -R, R)` is added.
        alibi_slopes: The slopes of ALiBi, `[H]` or `[B, H]`. They must not require a gradient.
        softcap: A positive bound on the scaled q·k, which applies before any bias.
        sinks: One more logit for each head, `[H]`, which counts only in the softmax's denominator.
        kv_lengths: The number of keys of each sequence, `[B]` in int32 or int64. It replaces Nk, in
            the queries' positions too.
        dropout: The probability of dropping a weight after the softmax. It acts whenever it is
            above 0, so pass 0 to evaluate.
        precision: `"highest"` keeps the accuracy of float32. `"high"` allows float32 inputs the
            error of TF32 when no gradient follows, and is faster on x86. The default follows
            `torch.set_float32_matmul_precision`.
        return_lse: Whether to also return the natural logarithm of each row's denominator.

    Returns:
        The output `[B, H, Nq, Dv]`, whose axes lie in memory in the order of those of q. With
        `return_lse`, the pair of the output and the differentiable log-sum-exp `[B, H, Nq]`, which
        is float32, or float64 for float64 inputs.

    Raises:
        ValueError: A shape, dtype, device or value is wrong.
        TypeError: An argument has the wrong type.

    Examples:
        >>> q = torch.randn(1, 4, 10, 16)
        >>> k, v = torch.randn(2, 1, 2, 10, 16)
        >>> ag.attention(q, k, v, causal=True).shape
        torch.Size([1, 4, 10, 16])
        >>> out, lse = ag.attention(q, k, v, ag.patterns.window(3), return_lse=True)
        >>> lse.shape
        torch.Size([1, 4, 10])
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
