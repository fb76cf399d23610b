"""What every attention layer is built on."""

from abc import ABC, abstractmethod
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ..checks import check_count, check_divides, check_probability, check_switch
from .cache import KVCache
from .checks import check_cache, check_sequences
from .padding import token_positions, without_padding
from .paged import PagedKVCache
from .rotary import Rotary


class AbstractAttention(nn.Module, ABC):
    """A mechanism as a model sees it: a map from [B, N, C] to [B, N, C].

    A causal layer that is given a cache continues the sequences that the cache has seen, and its
    outputs equal those of one pass over the whole.
    """

    causal: bool = False

    @property
    def takes_pages(self) -> bool:
        """Whether `cache` may be a `PagedKVCache`."""
        return False

    @abstractmethod
    def forward(self, x: Tensor, mask: Tensor | None = None, *, cache: Any = None) -> Tensor:
        """
        Args:
            x: [B, N, C].
            mask: boolean [B, N], False for padding. It covers `x` alone, not what is cached.
            cache: from `new_cache`; it is updated in place.
        """

    def new_cache(self, capacity: int | None = None) -> Any:
        """An empty state for incremental decoding of at most `capacity` tokens, or any number."""
        raise NotImplementedError(f"{type(self).__name__} cannot decode from a cache")

    def use_rotary(self, rotary: Rotary) -> None:
        """Makes the layer rotate its queries and keys by their positions."""
        raise NotImplementedError(f"{type(self).__name__} cannot use a rotary embedding")

    def use_alibi(self) -> None:
        """Makes the layer subtract a multiple of the distance, fixed per head, from its logits."""
        raise NotImplementedError(f"{type(self).__name__} cannot use ALiBi")


class HeadOptions(TypedDict, total=False):
    head_dim: int | None
    rotary: Rotary | None


class ProjectionOptions(HeadOptions, total=False):
    """The keywords of `ProjectedAttention` that a mechanism passes on."""

    num_kv_heads: int | None


class ProjectedAttention(AbstractAttention):
    """Projections into heads and back, rotary embedding and the cache, around `attend`.

    The parameters are `q_proj`, `k_proj`, `v_proj` and `out_proj`. Padding may hold any values, and
    its rows of the output are 0.

    Args:
        d_model: the width C of a token.
        num_heads: the number H of query heads.
        causal: hides later tokens from each token.
        dropout: the probability of dropping an attention weight in training.
        bias: whether the projections have a bias.
        num_kv_heads: the number of key and value heads, a divisor of H; H by default.
        head_dim: the width D of a head; C / H by default.
        rotary: rotates queries and keys by their positions.
        context_dim: the width of the tokens that keys and values come from; C by default.
    """

    reach: int | None = None
    """How many earlier tokens a query can see, if that is bounded. The cache forgets the rest."""

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rotary: Rotary | None = None,
        context_dim: int | None = None,
    ) -> None:
        super().__init__()
        if head_dim is None:
            head_dim = check_divides(self, "num_heads", num_heads, "d_model", d_model)
        self.d_model = check_count(self, "d_model", d_model)
        self.context_dim = check_count(
            self, "context_dim", d_model if context_dim is None else context_dim
        )
        self.num_heads = check_count(self, "num_heads", num_heads)
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_divides(self, "num_kv_heads", kv_heads, "num_heads", num_heads)
        self.num_kv_heads = int(kv_heads)
        self.head_dim = check_count(self, "head_dim", head_dim)
        self.causal = check_switch(self, "causal", causal)
        self.dropout = check_probability(self, "dropout", dropout)

        self.q_proj = nn.Linear(d_model, num_heads * head_dim, bias)
        self.k_proj = nn.Linear(self.context_dim, self.num_kv_heads * head_dim, bias)
        self.v_proj = nn.Linear(self.context_dim, self.num_kv_heads * head_dim, bias)
        self.out_proj = nn.Linear(num_heads * head_dim, d_model, bias)
        self.rotary: Rotary | None = None
        if rotary:
            ProjectedAttention.use_rotary(self, rotary)

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """The mechanism itself: [B, H, Nq, D].

        Args:
            q: [B, H, Nq, D]. Query i sits at position i + Nk - Nq; Nq < Nk only with a cache.
            k: [B, Hkv, Nk, D].
            v: [B, Hkv, Nk, D].
            key_mask: boolean [B, Nk], False for padding, or None.
        """

    def forward(self, x: Tensor, mask: Tensor | None = None, *, cache: Any = None) -> Tensor:
        return self.mix(*self.project(x, mask, cache), mask, cache)

    def new_cache(self, capacity: int | None = None) -> Any:
        return KVCache(capacity, self.reach)

    def use_rotary(self, rotary: Rotary) -> None:
        if isinstance(rotary, type) or not callable(rotary):
            raise TypeError(f"{type(self).__name__}: rotary is {rotary!r}; expected a Rotary()")
        self.rotary = rotary

    @property
    def active_dropout(self) -> float:
        """`dropout` in training, else 0."""
        return self.dropout if self.training else 0.0

    def project(
        self, x: Tensor, mask: Tensor | None = None, cache: KVCache | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Checks the arguments of `forward`, and returns the rotated q, k and v of `x` alone."""
        check_sequences(self, x, mask, self.d_model)
        if cache is not None:
            kinds = (KVCache, PagedKVCache) if self.takes_pages else (KVCache,)
            check_cache(self, cache, *kinds, causal=self.causal)
        x = without_padding(x, mask)
        q, k, v = (self.split_heads(p(x)) for p in (self.q_proj, self.k_proj, self.v_proj))
        if self.rotary is not None:
            positions = token_positions(mask, 0 if cache is None else cache.next_position, x)
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        return q, k, v

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        cache: KVCache | PagedKVCache | None,
        **marks: Any,
    ) -> Tensor:
        """The rest of `forward`: the cache, `attend` and `output`.

        `marks` describe each token, [B, heads or 1, N, ...]. They are cached beside the keys, and
        `attend` gets them, for all keys, as keywords.
        """
        if isinstance(cache, PagedKVCache):
            return self.output(self.attend_paged(q, k, v, mask, cache), mask)
        key_mask = mask
        if cache is not None:
            if cache.window is not None and (self.reach is None or cache.window < self.reach):
                raise ValueError(
                    f"{type(self).__name__}: cache has window={cache.window}; expected one that "
                    "keeps every key that the layer reads, as new_cache() gives"
                )
            k, v, key_mask = cache.append(k, v, mask, **marks)
            marks = {name: cache[name] for name in marks}
        return self.output(self.attend(q, k, v, key_mask, **marks), mask)

    def attend_paged(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: PagedKVCache
    ) -> Tensor:
        """`attend` for new tokens, whose earlier ones lie in `cache`, if `takes_pages`."""
        raise NotImplementedError

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, N, H * D] as [B, H, N, D]."""
        return torch.unflatten(x, 2, (x.shape[2] // self.head_dim, self.head_dim)).transpose(1, 2)

    def output(self, heads: Tensor, mask: Tensor | None) -> Tensor:
        """[B, H, N, D] projected to [B, N, C]."""
        return without_padding(self.out_proj(heads.transpose(1, 2).flatten(2)), mask)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, causal={self.causal}, dropout={self.dropout}"
