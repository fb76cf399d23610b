"""Self-attention over all tokens, and the base of every mechanism that is only a pattern."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor, nn

from .. import patterns
from ..checks import check_switch
from ..ops.attention import attention
from ..ops.internals import is_observed
from ..ops.tensors import accumulator_dtype
from ..patterns import Pattern
from .base import HeadOptions, ProjectedAttention, ProjectionOptions
from .cache import Cache, KVCache
from .checks import check_takes_int8, refusal
from .padding import is_readable


class LogitOptions(HeadOptions, total=False):
    softcap: float | None
    sinks: bool


class SoftmaxOptions(ProjectionOptions, LogitOptions, total=False):
    """The keywords of `SelfAttention` that a mechanism passes on."""


def alibi_slopes(num_heads: int, device: torch.device | None = None) -> Tensor:
    """The slopes of Press et al.: 2^(-8/n), 2^(-16/n), ... for the largest power of two n up to
    `num_heads`, and then every other slope of 2n heads."""
    n = 1 << (num_heads.bit_length() - 1)
    rank = torch.arange(1, num_heads + 1, dtype=torch.float64, device=device)
    return torch.exp2(rank.where(rank <= n, rank - (n + 0.5)) * (-8 / n))


@functools.cache
def _kept_slopes(num_heads: int, dtype: torch.dtype) -> Tensor:
    """On the CPU, where computing them takes longer than the attention of a small call."""
    with torch.inference_mode(False):
        return alibi_slopes(num_heads, torch.device("cpu")).to(accumulator_dtype(dtype))


_kept_pattern = functools.lru_cache(256, typed=True)(lambda rule, *numbers: rule(*numbers))


def static_pattern(rule: Callable[..., Pattern], *numbers: Any) -> Pattern:
    """`rule(*numbers)`, as one object for every call and layer that has these settings."""
    if is_observed():
        return rule(*numbers)
    return _kept_pattern(rule, *[tuple(x) if isinstance(x, list) else x for x in numbers])


def both(first: Pattern | None, second: Pattern | None) -> Pattern | None:
    """Their intersection, where None hides nothing."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


class SelfAttention(ProjectedAttention):
    """Multi-head attention in which each token attends to all tokens of its sequence.

    Time is quadratic in the length and memory is linear. A cached step reads every earlier token.
    The projections are `q_proj`, `k_proj`, `v_proj` and `out_proj`. A subclass becomes a sparse
    mechanism by overriding `pattern`.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        softcap: If given, each score `s` becomes `softcap * tanh(s / softcap)`, as in Gemma 2.
        sinks: Whether to add the parameter `sink_logits` `[H]`, as in GPT-OSS. It is one more logit
            in each row's denominator, and starts at 0.
        context_dim: The width of the tokens that keys and values come from, for a subclass that has
            a context. It is `C` by default.
        **options: `num_kv_heads`, the number of key and value heads, which divides `H` and is `H`
            by default; `head_dim`, which is `C / H` by default; and `rotary`, a
            [`Rotary`][AttentionGrid.Rotary].

    Examples:
        >>> layer = ag.SelfAttention(16, 2, causal=True, rotary=ag.Rotary())
        >>> layer(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    alibi: bool = False
    takes_pages = takes_int8 = packs_in_place = True
    _takes_patterns = True
    _dense_cache: ClassVar[type[KVCache]] = KVCache

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        softcap: float | None = None,
        sinks: bool = False,
        context_dim: int | None = None,
        **options: Unpack[ProjectionOptions],
    ) -> None:
        super().__init__(
            d_model, num_heads, causal, dropout, bias, context_dim=context_dim, **options
        )
        if not (softcap is None or (isinstance(softcap, Real) and 0 < softcap < math.inf)):
            raise refusal(self, "softcap", repr(softcap), "a positive number or None")
        self.softcap = None if softcap is None else float(softcap)
        has_sinks = check_switch(self, "sinks", sinks)
        self.sink_logits = nn.Parameter(torch.zeros(self.num_heads)) if has_sinks else None

    def pattern(self, key_mask: Tensor | None) -> Pattern | None:
        """Says which keys each query may see, before causality and padding are applied.

        Args:
            key_mask: Booleans `[B, Nk]`, False for padding, or None.

        Returns:
            A pattern, or None if every key may be seen.
        """
        return None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        own = self.pattern(key_mask)
        return self.attend_within(own if pattern is None else both(pattern, own), q, k, v, key_mask)

    def attend_within(
        self, pattern: Pattern | None, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None
    ) -> Tensor:
        """Calls [`attention`][AttentionGrid.attention] with the layer's own settings.

        These are its causality, dropout, ALiBi, `softcap` and sinks. Use it in an `attend` of your
        own whose pattern depends on the lengths or the contents.

        Args:
            pattern: The keys that each query may see, or None for all.
            q: The queries, `[B, H, Nq, D]`.
            k: The keys, `[B, Hkv, Nk, D]`.
            v: The values, `[B, Hkv, Nk, D]`.
            key_mask: Booleans `[B, Nk]`, False for padding, or None.

        Returns:
            The outputs of the heads, `[B, H, Nq, D]`.
        """
        pattern, options = self._arguments(pattern, key_mask, q)
        return attention(q, k, v, pattern, **options)

    def new_cache(
        self, capacity: int | None = None, *, kv_dtype: torch.dtype | None = None
    ) -> Cache:
        """Makes an empty cache for incremental decoding.

        Args:
            capacity: The most slots that it holds, which are then allocated at once. By default the
                storage doubles whenever it is full.
            kv_dtype: With `torch.int8`, keys and values are kept in int8, which takes little more
                than half the memory of 16 bits.

        Returns:
            A [`KVCache`][AttentionGrid.KVCache] to pass as `cache` with each piece of the
                sequences.
        """
        cache = self._dense_cache(capacity, self.reach, kv_dtype=kv_dtype)
        if kv_dtype is not None:
            check_takes_int8(self)
        return cache

    def use_alibi(self) -> None:
        self.alibi = True

    @property
    def _ignores_gaps(self) -> bool:
        return not self.alibi and self.reach is None

    def _arguments(
        self, pattern: Pattern | None, key_mask: Tensor | None, q: Tensor
    ) -> tuple[Pattern | None, dict[str, Any]]:
        """The pattern and the keywords that `attend_within` gives to `attention`."""
        if key_mask is not None:
            pattern = both(pattern, patterns.padding(key_mask))
        options: dict[str, Any] = {"causal": self.causal}
        if self.softcap is not None or self.sink_logits is not None:
            options |= {"softcap": self.softcap, "sinks": self.sink_logits}
        if self.alibi:
            # Not a buffer, which casting the model to 16 bits would round.
            heads = self.num_heads
            slopes = (
                _kept_slopes(heads, q.dtype) if is_readable(q) else alibi_slopes(heads, q.device)
            )
            options["alibi_slopes"] = slopes
        if self.training and self.dropout:
            options["dropout"] = self.dropout
        return pattern, options

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        if isinstance(cache, KVCache):
            return super()._attend_cached(q, k, v, mask, cache, **marks)
        pattern, options = self._paged_arguments(self.pattern(None), q, cache)
        return cache.attend(q, k, v, mask, pattern, **options)

    def _paged_arguments(
        self, pattern: Pattern | None, q: Tensor, cache: Cache
    ) -> tuple[Pattern | None, dict[str, Any]]:
        pattern, options = self._arguments(pattern, None, q)
        if "dropout" in options:
            raise ValueError(
                f"{type(self).__name__}: got a {type(cache).__name__} in training; "
                "expected eval() first"
            )
        return pattern, options


class MultiQueryAttention(SelfAttention):
    """Self-attention in which groups of query heads share a key and value head.

    The cache shrinks by the size of a group.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        num_kv_heads: A divisor of `H`. One is multi-query attention, and more are grouped-query
            attention.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.MultiQueryAttention(16, 4, num_kv_heads=2)
        >>> layer(torch.randn(2, 5, 16)).shape, layer.k_proj.out_features
        (torch.Size([2, 5, 16]), 8)
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        num_kv_heads: int = 1,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[LogitOptions],
    ) -> None:
        super().__init__(
            d_model, num_heads, causal, dropout, bias, num_kv_heads=num_kv_heads, **options
        )
