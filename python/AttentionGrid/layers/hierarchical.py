"""Hierarchical attention as a layer."""

from typing import Any, Unpack

from torch import Tensor
from torch.nn.functional import dropout as drop

from ..checks import check_count
from ..ops.hierarchical import hierarchical_attention
from .base import ProjectedAttention, ProjectionOptions
from .cache import PooledCache


class HierarchicalAttention(ProjectedAttention):
    """Sees near tokens exactly and far ones ever more coarsely, in nearly linear time.

    Tokens share the weights of pooled keys, so `dropout` acts on the heads' outputs.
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
