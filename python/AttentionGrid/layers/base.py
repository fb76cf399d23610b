"""The base of the mechanisms that have queries, keys and values in heads."""

from abc import abstractmethod
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..checks import check_count, check_divides, check_probability, check_switch
from .cache import Cache, KVCache
from .fusing import Weights, plain_weights
from .mixer import TokenMixer
from .packing import find_documents
from .padding import token_positions, without_padding
from .rotary import Rotary

# Up to this many numbers in a weight and in the tokens, the copies that join three projections cost
# less than the autograd nodes that they save.
_JOINED_SIZE = 8192


class HeadOptions(TypedDict, total=False):
    head_dim: int | None
    rotary: Rotary | None


class ProjectionOptions(HeadOptions, total=False):
    """The keywords of `ProjectedAttention` that a mechanism passes on."""

    num_kv_heads: int | None


class ProjectedAttention(TokenMixer):
    """The base of the mechanisms that have queries, keys and values in heads.

    A subclass writes `attend`, and gets the projections, rotary embedding, padding, packed
    documents and a cache. The projections are `q_proj`, `k_proj`, `v_proj` and `out_proj`, each an
    `nn.Linear`.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        num_kv_heads: The number `Hkv` of key and value heads, a divisor of `H`. It is `H` by
            default.
        head_dim: The head dimension `D`, which is `C / H` by default.
        rotary: A [`Rotary`][AttentionGrid.Rotary] that rotates queries and keys by their positions.
        context_dim: The width of the tokens that keys and values come from, which is `C` by
            default.

    Examples:
        >>> class Sharp(ag.ProjectedAttention):
        ...     def attend(self, q, k, v, key_mask):
        ...         keys = None if key_mask is None else ag.patterns.padding(key_mask)
        ...         return ag.attention(q, k, v, keys, causal=self.causal, scale=1.0)
        >>> Sharp(16, 2)(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    reach: int | None = None
    """How many earlier tokens a query can see, if that is bounded. The cache forgets the rest."""
    _cache_kind: ClassVar[type[Cache]] = KVCache
    _shown: ClassVar[tuple[str, ...]] = ("num_heads", "causal", "dropout")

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
        """Computes the mechanism itself, between the projections.

        Query `i` sits at position `i + Nk - Nq`. There are fewer queries than keys only with a
        cache.

        Args:
            q: The queries, `[B, H, Nq, D]`.
            k: The keys, `[B, Hkv, Nk, D]`.
            v: The values, `[B, Hkv, Nk, D]`.
            key_mask: Booleans `[B, Nk]`, False for padding, or None.

        Returns:
            The outputs of the heads, `[B, H, Nq, D]`.
        """

    def new_cache(self, capacity: int | None = None) -> Cache:
        return KVCache(capacity, self.reach)

    def use_rotary(self, rotary: Rotary) -> None:
        if isinstance(rotary, type) or not callable(rotary):
            raise TypeError(f"{type(self).__name__}: rotary is {rotary!r}; expected a Rotary()")
        self.rotary = rotary

    @property
    def active_dropout(self) -> float:
        """The probability of dropout now: `dropout` in training, and 0 in evaluation."""
        return self.dropout if self.training else 0.0

    def split_heads(self, x: Tensor) -> Tensor:
        """Splits the result of a projection into heads.

        Args:
            x: A tensor `[B, N, H * D]`.

        Returns:
            A view `[B, H, N, D]` of it.
        """
        batch, length, channels = x.shape
        return x.view(batch, length, channels // self.head_dim, self.head_dim).transpose(1, 2)

    def output(self, heads: Tensor, mask: Tensor | None) -> Tensor:
        """Joins the heads and applies `out_proj`.

        Args:
            heads: The result of `attend`, `[B, H, N, D]`.
            mask: Booleans `[B, N]`, False for the rows that become 0, or None.

        Returns:
            The layer's output, `[B, N, C]`.
        """
        batch, count, length, head_dim = heads.shape
        tokens = heads if length == 1 else heads.transpose(1, 2)
        if (weights := plain_weights(self, ("out_proj",))) is None:
            out = self.out_proj(tokens.reshape(batch, length, count * head_dim))
        else:
            out = linear(tokens.reshape(batch * length, count * head_dim), *weights[0])
            out = out.view(batch, length, out.shape[1])
        return out if mask is None else without_padding(out, mask)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        """`attend` gets each of `per_token` for all keys, as [B, 1, Nk]."""
        x = x if mask is None else without_padding(x, mask)
        q, k, v = self._project(x, ("q_proj", "k_proj", "v_proj"))
        if (rotary := self.rotary) is not None:
            positions = self._positions(x, mask, cache, per_token.get("pattern"))
            q, k = rotary(q, positions), rotary(k, positions)
        for name, y in per_token.items():
            per_token[name] = y if name == "pattern" else y.unsqueeze(1)
        if cache is not None:
            return self.output(self._attend_cached(q, k, v, mask, cache, **per_token), mask)
        return self.output(self.attend(q, k, v, mask, **per_token), mask)

    def _positions(self, x: Tensor, mask: Tensor | None, cache: Any, pattern: Any) -> Tensor | int:
        """Where the tokens stand in their sequences or documents, as `Rotary` takes it."""
        if (documents := find_documents(self, pattern, mask, x)) is not None:
            return documents.places()[0]
        return token_positions(mask, 0 if cache is None else cache.next_position, x)

    def _project(self, x: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        """`x` through each of these projections, as [B, heads, N, D]."""
        if (weights := plain_weights(self, names)) is None:
            return [self.split_heads(getattr(self, name)(x)) for name in names]
        (batch, length, channels), size = x.shape, self.head_dim
        rows = x.reshape(batch * length, channels)
        if weights[0][0].requires_grad and _are_worth_joining(rows, weights):
            matrices, biases = zip(*weights, strict=True)
            y = linear(rows, torch.cat(matrices), None if biases[0] is None else torch.cat(biases))
            counts = [w.shape[0] // size for w in matrices]
            y = y.view(batch, length, sum(counts), size).transpose(1, 2)
            # Unlike those of `split`, its parts may be changed in place.
            return list(y.unsafe_split_with_sizes(counts, 1))
        heads = []
        for weight, bias in weights:
            y = linear(rows, weight, bias)
            width = y.shape[1]
            if y.requires_grad or type(y) is not Tensor:
                heads.append(y.view(batch, length, width // size, size).transpose(1, 2))
            else:  # The same in one call, whose gradient would be slow.
                shape = batch, width // size, length, size
                heads.append(y.as_strided(shape, (length * width, size, width, 1)))
        return heads

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        """`attend` of new tokens. Their `marks` [B, heads or 1, N, ...] are cached with them."""
        k, v, key_mask = self._append(cache, {"k": k, "v": v, **marks}, mask)
        for name in marks:
            marks[name] = cache[name]
        return self.attend(q, k, v, key_mask, **marks)

    def _append(
        self, cache: KVCache, pieces: dict[str, Tensor], mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if cache.window is not None and (self.reach is None or cache.window < self.reach):
            raise ValueError(
                f"{type(self).__name__}: cache has window={cache.window}; expected one that "
                "keeps every key that the layer reads, as new_cache() gives"
            )
        return cache._append(pieces, mask)


def _are_worth_joining(rows: Tensor, weights: list[Weights]) -> bool:
    """Whether a training step is quicker with one product in place of three."""
    if len(weights) != 3 or not torch.is_grad_enabled():
        return False
    (weight, q_bias), (_, k_bias), (_, v_bias) = weights
    is_small = max(weight.numel(), rows.numel()) <= _JOINED_SIZE
    return is_small and (q_bias is None) == (k_bias is None) == (v_bias is None)
