"""The base of the mechanisms that have queries, keys and values in heads."""

from abc import abstractmethod
from typing import Any, TypedDict

from torch import Tensor, nn
from torch.nn.functional import linear

from ..checks import check_count, check_divides, check_probability, check_switch
from ..ops.internals import is_observed
from .cache import Cache, KVCache
from .fusing import is_plain
from .mixer import TokenMixer
from .packing import find_documents
from .padding import token_positions, without_padding
from .rotary import Rotary


class HeadOptions(TypedDict, total=False):
    head_dim: int | None
    rotary: Rotary | None


class ProjectionOptions(HeadOptions, total=False):
    """The keywords of `ProjectedAttention` that a mechanism passes on."""

    num_kv_heads: int | None


class ProjectedAttention(TokenMixer):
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
        head_dim: the head dimension D; C / H by default.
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

    def new_cache(self, capacity: int | None = None) -> Cache:
        return KVCache(capacity, self.reach)

    def use_rotary(self, rotary: Rotary) -> None:
        if isinstance(rotary, type) or not callable(rotary):
            raise TypeError(f"{type(self).__name__}: rotary is {rotary!r}; expected a Rotary()")
        self.rotary = rotary

    @property
    def active_dropout(self) -> float:
        """`dropout` in training, else 0."""
        return self.dropout if self.training else 0.0

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, N, H * D] as [B, H, N, D]."""
        batch, length, channels = x.shape
        return x.view(batch, length, channels // self.head_dim, self.head_dim).transpose(1, 2)

    def output(self, heads: Tensor, mask: Tensor | None) -> Tensor:
        """[B, H, N, D] projected to [B, N, C]."""
        batch, count, length, head_dim = heads.shape
        tokens = heads if length == 1 else heads.transpose(1, 2)
        if (weights := self._plain_weights(("out_proj",))) is None:
            out = self.out_proj(tokens.reshape(batch, length, count * head_dim))
        else:
            out = linear(tokens.reshape(batch * length, count * head_dim), *weights[0])
            out = out.view(batch, length, out.shape[1])
        return without_padding(out, mask)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, causal={self.causal}, dropout={self.dropout}"

    @property
    def _cache_kinds(self) -> tuple[type[Cache], ...]:
        return (KVCache,)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        """`attend` gets each of `per_token` for all keys, as [B, 1, Nk]."""
        pattern = per_token.pop("pattern", None)
        x = without_padding(x, mask)
        q, k, v = self._project(x, ("q_proj", "k_proj", "v_proj"))
        if (rotary := self.rotary) is not None:
            positions = self._positions(x, mask, cache, pattern)
            q, k = rotary(q, positions), rotary(k, positions)
        keywords: dict[str, Any] = {name: y[:, None] for name, y in per_token.items()}
        if cache is not None:
            return self.output(self._attend_cached(q, k, v, mask, cache, keywords), mask)
        if pattern is not None:
            keywords["pattern"] = pattern
        return self.output(self.attend(q, k, v, mask, **keywords), mask)

    def _positions(self, x: Tensor, mask: Tensor | None, cache: Any, pattern: Any) -> Tensor | int:
        """Where the tokens stand in their sequences or documents, as `Rotary` takes it."""
        if (documents := find_documents(self, pattern, mask, x)) is not None:
            return documents.places()[0]
        return token_positions(mask, 0 if cache is None else cache.next_position, x)

    def _project(self, x: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        """`x` through each of these projections, as [B, heads, N, D]."""
        if (weights := self._plain_weights(names)) is None:
            return [self.split_heads(getattr(self, name)(x)) for name in names]
        (batch, length, channels), size = x.shape, self.head_dim
        rows = x.reshape(batch * length, channels)
        if length == 1:
            return [linear(rows, w, b).view(batch, w.shape[0] // size, 1, size) for w, b in weights]
        return [
            linear(rows, w, b).view(batch, length, w.shape[0] // size, size).transpose(1, 2)
            for w, b in weights
        ]

    def _plain_weights(self, names: tuple[str, ...]) -> list[tuple[Any, Any]] | None:
        """The weight and bias of each projection, or None if they must be called.

        A small call is bound by Python and by the views that each `nn.Linear` makes.
        """
        if is_observed():
            return None
        weights = []
        for name in names:
            module: Any = self._modules.get(name)
            if type(module) is not nn.Linear or not is_plain(module, nn.Linear):
                return None
            parameters = module._parameters
            if "weight" not in parameters or "bias" not in parameters:
                return None
            weights.append((parameters["weight"], parameters["bias"]))
        return weights

    def _attend_cached(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        cache: Any,
        marks: dict[str, Tensor],
    ) -> Tensor:
        """`attend` of new tokens. Their `marks` [B, heads or 1, N, ...] are cached with them."""
        if cache.window is not None and (self.reach is None or cache.window < self.reach):
            raise ValueError(
                f"{type(self).__name__}: cache has window={cache.window}; expected one that "
                "keeps every key that the layer reads, as new_cache() gives"
            )
        k, v, key_mask = cache._append({"k": k, "v": v, **marks}, mask)
        return self.attend(q, k, v, key_mask, **{name: cache[name] for name in marks})
