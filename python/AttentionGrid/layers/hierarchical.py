"""Hierarchical attention as a layer."""

from typing import Any, Unpack

from torch import Tensor
from torch.nn.functional import dropout as drop

from ..checks import check_count
from ..ops.hierarchical import hierarchical_attention
from .base import ProjectedAttention, ProjectionOptions
from .cache import PooledCache


class HierarchicalAttention(ProjectedAttention):
    """Attention that sees near tokens exactly, and far ones ever more coarsely.

    It runs [`hierarchical_attention`][AttentionGrid.hierarchical_attention], in nearly linear time.
    A cached step of one token takes O(log N) time on average. A piece of several tokens, or one
    with padding, pools the whole past again, as does the step after it.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        block_size: The number of rows in a block, at every level of pooling.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an element of the heads' outputs in training. Tokens
            share the weights of pooled keys, so the weights are not dropped.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim` and `rotary`, as in
            [`ProjectedAttention`][AttentionGrid.ProjectedAttention].

    Examples:
        >>> ag.HierarchicalAttention(16, 2, block_size=4)(torch.randn(2, 40, 16)).shape
        torch.Size([2, 40, 16])
    """

    _shown = ("block_size", *ProjectedAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        block_size: int = 16,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[ProjectionOptions],
    ) -> None:
        super().__init__(d_model, num_heads, causal, dropout, bias, **options)
        self.block_size = check_count(self, "block_size", block_size)

    def new_cache(self, capacity: int | None = None) -> PooledCache:
        return PooledCache(capacity)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        heads = hierarchical_attention(
            q, k, v, self.block_size, causal=self.causal, key_mask=key_mask
        )
        return drop(heads, self.dropout, self.training)

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        is_step = isinstance(cache, PooledCache) and mask is None and q.shape[2] == 1 and len(q) > 0
        if not is_step or type(self).attend is not HierarchicalAttention.attend:
            return super()._attend_cached(q, k, v, mask, cache, **marks)
        return drop(cache.step(q, k, v, self.block_size), self.dropout, self.training)
