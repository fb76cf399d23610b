"""Attention within buckets of similar queries and keys."""

from typing import Any, Unpack

import torch
from torch import Tensor

from .. import patterns
from ..checks import check_count
from ..ops.buckets import lsh_directions, project_to_buckets
from ..patterns import Pattern
from .plain import SelfAttention, SoftmaxOptions, both


class HashAttention(SelfAttention):
    """Attention within buckets of similar queries and keys.

    A query sees the keys that [`lsh_buckets`][AttentionGrid.lsh_buckets] puts into its bucket, and
    gives 0 if there are none. The hash's random directions are drawn once, and saved as the buffer
    `directions`.

    With even buckets the cost is that of dense attention divided by `num_buckets`, which is still
    quadratic in the length. A cached step reads the bucket number of every earlier token.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        num_buckets: The number of buckets in each head.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> ag.HashAttention(16, 2, num_buckets=4)(torch.randn(2, 10, 16)).shape
        torch.Size([2, 10, 16])
    """

    directions: Tensor
    packs_in_place = takes_int8 = True
    _shown = ("num_buckets", *SelfAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        num_buckets: int = 16,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        super().__init__(d_model, num_heads, causal, dropout, bias, **options)
        self.num_buckets = check_count(self, "num_buckets", num_buckets)
        self.register_buffer("directions", lsh_directions(self.head_dim, self.num_buckets))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        k_ids: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        k_ids = self.buckets(k) if k_ids is None else k_ids
        if self.num_kv_heads not in (1, self.num_heads):
            k_ids = torch.repeat_interleave(k_ids, self.num_heads // self.num_kv_heads, dim=1)
        pattern = both(pattern, patterns.buckets(self.buckets(q), k_ids))
        return self.attend_within(pattern, q, k, v, key_mask)

    def buckets(self, x: Tensor) -> Tensor:
        """Hashes queries or keys with the layer's directions.

        Args:
            x: The queries or keys, `[B, H, N, D]`.

        Returns:
            The bucket of each row, as integers `[B, H, N]`.
        """
        ids = project_to_buckets(x.transpose(1, 2), self.directions, self.num_buckets)
        return ids.transpose(1, 2)  # The product reads the tokens in their memory order.

    @property
    def _ignores_gaps(self) -> bool:
        return not self.alibi

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        return super()._attend_cached(q, k, v, mask, cache, k_ids=self.buckets(k))
