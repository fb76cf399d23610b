"""CoLT5: a light branch for every token, and a heavy one for the few that a router chooses."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import patterns
from ..checks import check_count
from ..ops.attention import attention
from ..ops.routing import Routes, route
from ..ops.tensors import accumulator_dtype, device_kind
from ..patterns import Pattern
from .base import ProjectedAttention
from .cache import Cache
from .checks import check_sequences
from .local import LocalAttention
from .mixer import TokenMixer
from .packing import check_pattern, each_document, only_packs
from .padding import token_positions, without_padding
from .rotary import Rotary


class Router(nn.Module):
    """Scores tokens by their product with a learned vector, and chooses the best `count`.

    In training it chooses an eighth more, so that the runners-up get a gradient too.
    """

    def __init__(self, dim: int, count: int) -> None:
        super().__init__()
        self.count = count
        self.weight = nn.Parameter(torch.randn(dim) * dim**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        """The scores [B, N], not in 16 bits, where many would tie."""
        dtype = accumulator_dtype(x.dtype)
        with torch.autocast(device_kind(x), enabled=False):
            return x.to(dtype) @ self.weight.to(dtype)

    def choose(self, scores: Tensor, mask: Tensor | None, run: int = 0, queries: int = 0) -> Routes:
        take = -(-9 * self.count // 8) if self.training else self.count
        take = min(take, max(scores.shape[1], 1))
        return route(scores, min(self.count, take), take, mask, run, queries)


def _rows(x: Tensor, routes: Routes) -> Tensor:
    """The chosen rows [B, R * take, ...] of x [B, N, ...]. A missing one is some other row."""
    sequences = torch.arange(x.shape[0], device=x.device)[:, None]
    return x[sequences, routes.indices.flatten(1)]


def _weighed(rows: Tensor, routes: Routes) -> Tensor:
    return rows * routes.weights.flatten(1)[..., None].to(rows.dtype)


def _add_rows(to: Tensor, routes: Routes, rows: Tensor) -> Tensor:
    starts = torch.arange(to.shape[0], device=to.device)[:, None] * to.shape[1]
    index = (routes.indices.flatten(1).clamp(min=0) + starts).flatten()
    terms = _weighed(rows, routes).to(to.dtype).flatten(0, 1)
    return to.flatten(0, 1).index_add(0, index, terms).view(to.shape)


class RoutedAttention(ProjectedAttention):
    """The heavy branch. Its projections have no bias, so weighing a token weighs its key and value.

    Routing queries would leak the future. The causal form routes keys only, for each `run` of
    queries among the tokens before it.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        queries: int,
        keys: int,
        run: int,
        causal: bool,
        dropout: float,
    ) -> None:
        super().__init__(dim, heads, causal, dropout, bias=False, head_dim=head_dim)
        self.run = run
        self.q_router = None if causal else Router(dim, queries)
        self.kv_router = Router(dim, keys)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        x = without_padding(x, mask)
        scores = self.kv_router(x)
        if self.q_router is None:
            return super()._mix(x, mask, cache, scores=scores)
        if x.shape[1] == 0:
            return x
        queries = self.q_router.choose(self.q_router(x), mask)
        keys = self.kv_router.choose(scores, mask)
        (q,) = self._project(_rows(x, queries), ("q_proj",))
        k, v = self._project(_weighed(_rows(x, keys), keys), ("k_proj", "v_proj"))
        if self.rotary is not None:
            positions = token_positions(mask, 0, x)
            q, k = (
                self.rotary(
                    y, _rows(positions, r) if isinstance(positions, Tensor) else r.indices[:, 0]
                )
                for y, r in ((q, queries), (k, keys))
            )
        found = None if mask is None else patterns.padding(keys.indices[:, 0] >= 0)
        heads = attention(q, k, v, found, dropout=self.active_dropout)
        rows = self.output(heads, None)
        return _add_rows(rows.new_zeros(x.shape), queries, rows)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scores: Tensor | None = None
    ) -> Tensor:
        assert scores is not None
        if k.shape[2] == 0:
            return q
        k, v, pattern = self._routed(k, v, key_mask, scores, q.shape[2])
        return attention(q, k, v, pattern, dropout=self.active_dropout)

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        """Single tokens share the choice of their run, which only the first of them makes."""
        is_step = mask is None and q.shape[2] == 1 and len(q) > 0
        if not is_step or torch.compiler.is_compiling():
            return super()._attend_cached(q, k, v, mask, cache, **marks)
        settings = self.run, self.kv_router.count, self.training
        chosen_for, steps_left, chosen = cache._derived or (None, 0, [])
        k, v, key_mask = self._append(cache, {"k": k, "v": v, **marks}, None)
        if steps_left == 0 or chosen_for != settings:
            k, v, found = self._routed(k, v, key_mask, cache["scores"], 1)
            chosen = [k, v, *found.tensors]
            # The choice serves until some sequence starts another run.
            steps_left = int(torch.as_tensor(-cache.next_position % self.run).min()) + 1
        cache._derived = [settings, steps_left - 1, chosen]
        k, v, exists = chosen
        return attention(q, k, v, patterns.padding(exists), dropout=self.active_dropout)

    def _routed(
        self, k: Tensor, v: Tensor, key_mask: Tensor | None, scores: Tensor, queries: int
    ) -> tuple[Tensor, Tensor, Pattern]:
        """The weighted keys and values that the last tokens read, and which query sees which."""
        keys = self.kv_router.choose(scores[:, 0], key_mask, self.run, queries)
        k, v = (
            self.split_heads(_weighed(_rows(y.transpose(1, 2), keys).flatten(2), keys))
            for y in (k, v)
        )
        if queries == 1:
            return k, v, patterns.padding(keys.indices[:, 0] >= 0)
        choices = torch.arange(keys.indices.shape[1], device=k.device)[:, None]
        key_runs = choices.where(keys.indices >= 0, -1).flatten(1)
        return k, v, patterns.buckets(keys.runs[:, None], key_runs[:, None])


class Colt5Cache(Cache):
    """Its parts are the caches of the light and the heavy branch."""


class Colt5Attention(TokenMixer):
    """CoLT5's attention: a window for every token, and full attention for a few routed ones.

    The output is the sum of a light branch, which is local attention, and a heavy branch, in which
    the routed queries attend to the routed keys. The layer has no normalisation or residual.

    Routing the queries would leak the future. In the causal form every query therefore takes the
    heavy branch, and each run of `light_window_size` queries routes keys among the tokens before
    it. A cached step of one token reads its window and the routed keys. The routing scores of the
    whole past are read once for each run of each sequence, and by every longer or padded piece.

    Args:
        dim: The width `C` of a token.
        num_heavy_tokens_q: How many queries are routed, unless the layer is causal.
        num_heavy_tokens_kv: How many keys are routed.
        light_heads: The number of heads in the light branch.
        light_dim_head: Their head dimension.
        light_window_size: The light branch sees half as many tokens on each side.
        heavy_heads: The number of heads in the heavy branch.
        heavy_dim_head: Their head dimension.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.

    Examples:
        >>> layer = ag.Colt5Attention(16, num_heavy_tokens_q=4, num_heavy_tokens_kv=8)
        >>> layer(torch.randn(2, 20, 16)).shape
        torch.Size([2, 20, 16])
    """

    _cache_kind = Colt5Cache

    def __init__(
        self,
        dim: int,
        *,
        num_heavy_tokens_q: int,
        num_heavy_tokens_kv: int,
        light_heads: int = 8,
        light_dim_head: int = 64,
        light_window_size: int = 128,
        heavy_heads: int = 8,
        heavy_dim_head: int = 64,
        causal: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        queries = check_count(self, "num_heavy_tokens_q", num_heavy_tokens_q)
        keys = check_count(self, "num_heavy_tokens_kv", num_heavy_tokens_kv)
        window = check_count(self, "light_window_size", light_window_size)
        self.causal = causal
        self.light = LocalAttention(
            dim, light_heads, window // 2, causal, dropout, bias=False, head_dim=light_dim_head
        )
        self.heavy = RoutedAttention(
            dim, heavy_heads, heavy_dim_head, queries, keys, window, causal, dropout
        )
        self.d_model = self.light.d_model

    def new_cache(self, capacity: int | None = None) -> Colt5Cache:
        return Colt5Cache([self.light.new_cache(), self.heavy.new_cache(capacity)], capacity)

    def use_rotary(self, rotary: Rotary) -> None:
        self.light.use_rotary(rotary)
        self.heavy.use_rotary(rotary)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        light = heavy = None
        if cache is not None:
            cache.check_room(*x.shape[:2])
            cache.advance(len(x), x.shape[1], mask, x.device)
            light, heavy = cache.parts
        return self.light(x, mask, cache=light) + self.heavy(x, mask, cache=heavy)


class Colt5FeedForward(nn.Module):
    """A narrow feed-forward layer for every token, plus a wide one for the routed tokens.

    The choice depends on the whole sequence, so this layer has no causal form.

    Args:
        dim: The width `C` of a token.
        num_heavy_tokens: How many tokens of a sequence are routed.
        light_mult: The hidden width of the narrow network, as a multiple of `C`.
        heavy_mult: The hidden width of the wide network, as a multiple of `C`.

    Examples:
        >>> ag.Colt5FeedForward(16, num_heavy_tokens=4)(torch.randn(2, 20, 16)).shape
        torch.Size([2, 20, 16])
    """

    causal = False

    def __init__(
        self, dim: int, *, num_heavy_tokens: int, light_mult: float = 0.5, heavy_mult: float = 4
    ) -> None:
        super().__init__()
        self.dim = check_count(self, "dim", dim)
        self.router = Router(dim, check_count(self, "num_heavy_tokens", num_heavy_tokens))
        self.light = self._branch("light_mult", light_mult)
        self.heavy = self._branch("heavy_mult", heavy_mult)

    def _branch(self, name: str, mult: float) -> nn.Module:
        hidden = check_count(self, f"dim * {name}", int(self.dim * mult))
        return nn.Sequential(nn.Linear(self.dim, hidden), nn.GELU(), nn.Linear(hidden, self.dim))

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, pattern: Pattern | None = None
    ) -> Tensor:
        """Applies the two networks.

        Args:
            x: The tokens, `[B, N, C]`.
            mask: Booleans `[B, N]`, False for padding.
            pattern: Packed documents, each of which routes its own tokens.

        Returns:
            The output, `[B, N, C]`, whose padded rows are 0.
        """
        check_sequences(self, x, mask, self.dim)
        if pattern is None:
            return self._mix(x, mask)
        if not only_packs(check_pattern(self, pattern)):
            raise TypeError(
                f"Colt5FeedForward: got the pattern {pattern}; expected only packed or documents"
            )
        return each_document(self, self._mix, pattern, x, mask)

    def _mix(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = without_padding(x, mask)
        light = without_padding(self.light(x), mask)
        if x.shape[1] == 0:
            return light
        routes = self.router.choose(self.router(x), mask)
        return _add_rows(light, routes, self.heavy(_rows(x, routes)))
