"""Self-attention over all tokens, and the base of every mechanism that is only a pattern."""

import functools
from typing import Any, Unpack

import torch
from torch import Tensor

from .. import patterns
from ..ops.attention import attention
from ..ops.internals import is_observed
from ..patterns import Pattern
from .base import HeadOptions, ProjectedAttention
from .paged import PagedKVCache


def alibi_slopes(num_heads: int, device: torch.device | None = None) -> Tensor:
    """The slopes of Press et al.: 2^(-8/n), 2^(-16/n), ... for the largest power of two n up to
    `num_heads`, and then every other slope of 2n heads."""
    n = 1 << (num_heads.bit_length() - 1)
    rank = torch.arange(1, num_heads + 1, dtype=torch.float64, device=device)
    return torch.exp2(rank.where(rank <= n, rank - (n + 0.5)) * (-8 / n))


@functools.cache
def _kept_slopes(num_heads: int) -> Tensor:
    """On the CPU, where computing them takes longer than the attention of a small call."""
    with torch.inference_mode(False):
        return alibi_slopes(num_heads, torch.device("cpu"))


def both(first: Pattern | None, second: Pattern | None) -> Pattern | None:
    """Their intersection, where None hides nothing."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


class SelfAttention(ProjectedAttention):
    """Each token attends to all tokens. The arguments are those of `ProjectedAttention`.

    A subclass becomes a sparse mechanism by overriding `pattern`.
    """

    alibi: bool = False

    def pattern(self, key_mask: Tensor | None) -> Pattern | None:
        """The keys that each query may see, before causality and padding; None for all."""
        return None

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
        cache: Any = None,
    ) -> Tensor:
        """`pattern` hides further keys, such as those of other documents."""
        return self.mix(*self.project(x, mask, cache), mask, cache, **self.hiding(pattern, cache))

    def hiding(self, pattern: Pattern | None, cache: Any) -> dict[str, Any]:
        """The caller's `pattern` as a keyword, which an `attend` that would ignore it refuses."""
        if pattern is None:
            return {}
        name = type(self).__name__
        if not isinstance(pattern, Pattern):
            raise TypeError(
                f"{name}: pattern is a {type(pattern).__name__}; "
                "expected one from AttentionGrid.patterns, such as from_mask(mask)"
            )
        if cache is not None:
            raise ValueError(f"{name}: got attn_mask or pattern; expected neither with a cache")
        return {"pattern": pattern}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        return self.attend_within(both(pattern, self.pattern(key_mask)), q, k, v, key_mask)

    def attend_within(
        self, pattern: Pattern | None, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None
    ) -> Tensor:
        """`attention` under `pattern`, with the layer's causality, padding, dropout and ALiBi."""
        pattern, options = self.restrictions(pattern, key_mask, q.device)
        return attention(q, k, v, pattern, **options)

    def restrictions(
        self, pattern: Pattern | None, key_mask: Tensor | None, device: torch.device
    ) -> tuple[Pattern | None, dict[str, Any]]:
        """The pattern and the keywords that `attend_within` gives to `attention`."""
        if key_mask is not None:
            pattern = both(pattern, patterns.padding(key_mask))
        # Not a buffer, which casting the model to 16 bits would round.
        slopes = None
        if self.alibi:
            plain = device.type == "cpu" and not is_observed()
            slopes = _kept_slopes(self.num_heads) if plain else alibi_slopes(self.num_heads, device)
        options = {"causal": self.causal, "alibi_slopes": slopes, "dropout": self.active_dropout}
        return pattern, options

    @property
    def takes_pages(self) -> bool:
        """Only if the layer is no more than its pattern."""
        return type(self).attend is SelfAttention.attend

    def attend_paged(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: PagedKVCache
    ) -> Tensor:
        pattern, options = self.restrictions(self.pattern(None), None, q.device)
        if options.pop("dropout"):
            raise ValueError(
                f"{type(self).__name__}: got a PagedKVCache in training; expected eval() first"
            )
        return cache.attend(q, k, v, mask, pattern, **options)

    def use_alibi(self) -> None:
        self.alibi = True


class MultiQueryAttention(SelfAttention):
    """Groups of query heads share a key and value head, which shrinks the cache.

    Args:
        num_kv_heads: a divisor of `num_heads`; 1 is multi-query attention, more is grouped-query.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        num_kv_heads: int = 1,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[HeadOptions],
    ) -> None:
        super().__init__(
            d_model, num_heads, causal, dropout, bias, num_kv_heads=num_kv_heads, **options
        )
