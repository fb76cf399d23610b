"""Softmax attention."""

from collections.abc import Sequence
from typing import ClassVar, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ..patterns import Pattern
from .checks import require_flags, require_pattern, require_tensors
from .internals import is_autocasting
from .operator import Operator
from .tensors import Items, accumulator_dtype, autocast, cast, draw_seed, empty_like, empty_output


class Attention(Operator):
    name = "attention"
    required = ("q", "k", "v")
    optional = ("bias", "relative_bias", "sinks", "mask", "kv_lengths", "alibi_slopes", "seed")
    options = (
        "SymInt[] pattern",
        "bool causal",
        "bool top_left",
        "float? scale",
        "float? softcap",
        "float dropout",
    )
    results = ("out", "lse")
    residuals = ("stats",)
    batch_ranks: ClassVar = dict.fromkeys(("q", "k", "v", "bias", "mask"), 4) | {
        "kv_lengths": 1,
        "alibi_slopes": 2,
    }

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q = tensors[0]
        out = empty_output(q, tensors[2])
        if count == 1:
            return (out,)
        *rows, _ = q.shape
        dtype = accumulator_dtype(q.dtype)
        lse = q.new_empty(size=rows, dtype=dtype)  # PyTorch parses a keyword size faster.
        return (out, lse) if count == 2 else (out, lse, q.new_empty(size=(*rows, 2), dtype=dtype))

    def allocate_gradient(self, tensors: Items, index: int) -> Tensor:
        x = tensors[index]
        if index < len(self.required):
            return empty_like(x)
        return x.new_empty(x.shape, dtype=accumulator_dtype(tensors[0].dtype))

    # A small training step is bound by Python calls, so the commonest case is spelled out:
    # contiguous q, k and v of one shape, and no log-sum-exp.

    def run_recorded(self, tensors: Items, options: Items, count: int) -> Items:
        q = tensors[0]
        shape = q.shape
        if count > 1 or len(shape) != 4 or shape != tensors[2].shape or not q.is_contiguous():
            return self.run_forward(tensors, options, self.result_count)
        batch, heads, length, _ = shape
        stats = q.new_empty(size=(batch, heads, length, 2), dtype=accumulator_dtype(q.dtype))
        results = (torch.empty_like(q), None, stats)
        self._forward(tensors, options, results)
        return results

    def run_plain_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        if len(tensors) > 3 or not all(map(Tensor.is_contiguous, tensors)):
            return self.run_backward(tensors, options, results, upstream, selected)
        gradients = tuple(map(torch.empty_like, tensors))
        self._backward(tensors, options, results, upstream, gradients)
        return gradients


_attention = Attention()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None,
    causal: bool,
    top_left: bool,
    scale: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    count: int = 1,
    op: Operator = _attention,
) -> Sequence[Tensor]:
    """At least `count` of (out, lse). `top_left` puts query i at position i."""
    if is_autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
    tensors: Items = (q, k, v)
    codes: tuple[int, ...] = ()
    drops = not (isinstance(dropout, (float, int)) and dropout == 0)
    bare = pattern is None and mask is None and kv_lengths is None and not drops
    if not (
        bare and bias is None and relative_bias is None and alibi_slopes is None and sinks is None
    ):
        require_tensors(op.name, q=q)
        real = accumulator_dtype(q.dtype)
        if getattr(bias, "dtype", None) is not q.dtype:
            bias = cast(bias, real)
        if torch.is_grad_enabled() and getattr(alibi_slopes, "requires_grad", False):
            raise ValueError(
                f"{op.name}: alibi_slopes must be constant, got a tensor that requires a gradient "
                "(detach it, or learn a relative_bias)"
            )
        tensors += (bias, cast(relative_bias, real), cast(sinks, real), mask, kv_lengths)
        tensors += (cast(alibi_slopes, real), draw_seed(q.device) if drops else None)
    if pattern is not None:
        require_pattern(op.name, pattern)
        tensors, codes = tensors + pattern.tensors, pattern.codes
    return op(tensors, (codes, causal, top_left, scale, softcap, dropout), count)


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    mask: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    kv_lengths: Tensor | None
    dropout: float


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
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of each query over the keys that it sees.

    Query i sits at position i + Nk - Nq. A query that sees nothing gives 0.

    Args:
        q: [B, H, Nq, D].
        k: [B, Hkv, Nk, D]; head h reads KV head h // (H / Hkv).
        v: [B, Hkv, Nk, Dv].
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
        return_lse: also returns the natural log of each row's denominator, [B, H, Nq].

    Returns:
        The output [B, H, Nq, Dv], in the memory order of q, or the pair (output, lse).
    """
    if return_lse is not False:
        require_flags("attention", return_lse=return_lse)
    results = attend(
        q,
        k,
        v,
        pattern,
        causal,
        False,
        scale,
        mask,
        bias,
        dropout,
        relative_bias,
        alibi_slopes,
        softcap,
        sinks,
        kv_lengths,
        2 if return_lse else 1,
    )
    return (results[0], results[1]) if return_lse else results[0]
