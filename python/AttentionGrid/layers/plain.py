"""Self-attention over all tokens, and the base of every mechanism that is only a pattern."""

from typing import Any, Unpack

import torch
from torch import Tensor

from .. import patterns
from ..ops.attention import attention
from ..patterns import Pattern
from .base import HeadOptions, ProjectedAttention
from .paged import PagedKVCache


def alibi_slopes(num_heads: int, device: torch.device | None = None) -> Tensor:
    """The slopes of Press et al.: 2^(-8/n), 2^(-16/n), ... for the largest power of two n up to
    `num_heads`, and then every other slope of 2n heads."""
    n = 1 << (num_heads.bit_length() - 1)
    rank = torch.arange(1, num_heads + 1, dtype=torch.float64, device=device)
    return torch.exp2(rank.where(rank <= n, rank - (n + 0.5)) * (-8 / n))


class SelfAttention(ProjectedAttention):
    """Each token attends to all tokens. The arguments are those of `ProjectedAttention`.

    A subclass becomes a sparse mechanism by overriding `pattern`.
    """

    alibi: bool = False

    def pattern(self, key_mask: Tensor | None) -> Pattern | None:
        """The keys that each query may see, before causality and padding; None for all."""
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        return self.attend_within(self.pattern(key_mask), q, k, v, key_mask)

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
            padding = patterns.padding(key_mask)
            pattern = padding if pattern is None else pattern & padding
        # Not a buffer, which casting the model to 16 bits would round.
        slopes = alibi_slopes(self.num_heads, device) if self.alibi else None
        options = {"causal": self.causal, "alibi_slopes": slopes, "dropout": self.active_dropout}
        return pattern, options

    def attend_paged(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: PagedKVCache
    ) -> Tensor:
        if type(self).attend is not SelfAttention.attend:  # It is more than its pattern.
            return super().attend_paged(q, k, v, mask, cache)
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
