"""Multi-head latent attention."""

from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..patterns import Pattern
from .absorbing import absorb_queries, by_head, is_cheaper_absorbed, matrix_of
from .checks import refusal
from .padding import without_padding
from .plain import SelfAttention
from .rotary import Rotary


class LatentAttention(SelfAttention):
    """DeepSeek-V2's attention, whose cache holds `kv_rank + rotary_dim` numbers for each token.

    `kv_down` gives each token a latent `c`, which `kv_norm` normalises, and a rotary key `r` that
    the heads share. The key of head `h` is `[k_proj_h(c), r]` and its value is `v_proj_h(c)`. The
    other parameters are `q_proj` and `out_proj`.

    A pass over a whole sequence expands the latents. A few tokens that follow a cache attend to the
    latents themselves, with `k_proj` folded into the queries and `v_proj` into the output. If those
    two are hooked, wrapped or quantised, every step expands the whole cache, unless the wrapper is
    peft's plain LoRA in fp32. The cache cannot be paged or kept in int8.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        kv_rank: The width of the latent.
        rotary_dim: The width of the rotary key, an even number. With 0 the layer has no positions.
        head_dim: The width of a value, and of a key without its rotary part. It is `C / H` by
            default.
        q_rank: If given, the queries come from a latent of this width too, through `q_down` and
            `q_norm`. That saves parameters.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias. `k_proj` and `v_proj` never have one.
        rotary: What rotates the `rotary_dim` channels, which is `Rotary()` by default.
        softcap: As in [`SelfAttention`][AttentionGrid.SelfAttention].
        sinks: As in [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.LatentAttention(16, 2, kv_rank=8, rotary_dim=4, causal=True)
        >>> layer(torch.randn(2, 5, 16), cache=layer.new_cache()).shape
        torch.Size([2, 5, 16])
    """

    takes_pages = False
    _shown = ("kv_rank", "rotary_dim", *SelfAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        kv_rank: int,
        rotary_dim: int,
        *,
        head_dim: int | None = None,
        q_rank: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: Rotary | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        kv_rank = check_count(self, "kv_rank", kv_rank)
        rotary_dim = check_count(self, "rotary_dim", rotary_dim, least=0)
        if rotary_dim % 2:
            raise refusal(self, "rotary_dim", rotary_dim, "an even number")
        options: Any = {"head_dim": head_dim, "softcap": softcap, "sinks": sinks}
        super().__init__(d_model, num_heads, causal, dropout, bias, context_dim=kv_rank, **options)
        self.kv_rank, self.rotary_dim = kv_rank, rotary_dim
        self.q_rank = None if q_rank is None else check_count(self, "q_rank", q_rank)

        self.kv_down = nn.Linear(d_model, kv_rank + rotary_dim, bias)
        self.kv_norm = nn.RMSNorm(kv_rank, eps=1e-6)
        self.k_proj.register_parameter("bias", None)
        self.v_proj.register_parameter("bias", None)
        if self.q_rank is not None:
            self.q_down = nn.Linear(d_model, self.q_rank, bias)
            self.q_norm = nn.RMSNorm(self.q_rank, eps=1e-6)
        width = self.num_heads * (self.head_dim + rotary_dim)
        self.q_proj = nn.Linear(self.q_rank or d_model, width, bias)
        if rotary or rotary_dim:
            LatentAttention.use_rotary(self, rotary or Rotary())

    def use_rotary(self, rotary: Rotary) -> None:
        if self.rotary_dim == 0:
            raise ValueError(
                f"{type(self).__name__}: got a rotary embedding with rotary_dim=0; "
                "expected channels for it to rotate"
            )
        super().use_rotary(rotary)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        x = without_padding(x, mask)
        source = x if self.q_rank is None else _normalized(self.q_norm, self.q_down(x))
        q = self.q_proj(source).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
        latent, shared = self.kv_down(x), None
        if self.rotary_dim:
            latent, shared = latent.split_with_sizes([self.kv_rank, self.rotary_dim], -1)
            shared = shared.unsqueeze(1)
        if shared is not None and (rotary := self.rotary) is not None:
            positions = self._positions(x, mask, cache, per_token.get("pattern"))
            plain, rotated = q.split_with_sizes([self.head_dim, self.rotary_dim], -1)
            q = torch.cat([plain, rotary(rotated, positions)], -1)
            shared = rotary(shared, positions)
        latent = _normalized(self.kv_norm, latent)
        if cache is None:
            return self.output(self._attend_expanded(q, latent, shared, mask, **per_token), mask)
        rows = latent[:, None] if shared is None else torch.cat([latent[:, None], shared], -1)
        # The values are columns of the keys, and take no room of their own.
        rows, _, key_mask = self._append(cache, {"k": rows, "v": rows[..., :0]}, mask)
        return self.output(self._attend_to_latents(q, rows, key_mask), mask)

    def _attend_to_latents(self, q: Tensor, rows: Tensor, key_mask: Tensor | None) -> Tensor:
        """`rows` [B, 1, Nk, kv_rank + rotary_dim] are each token's latent and rotary key."""
        latent = rows[..., : self.kv_rank]
        if is_cheaper_absorbed(q.shape[2], rows.shape[2], self.kv_rank, 2 * self.head_dim):
            key_weight, value_weight = matrix_of(self.k_proj), matrix_of(self.v_proj)
            if key_weight is not None and value_weight is not None:
                shape = (self.num_heads, self.head_dim, self.kv_rank)
                q = absorb_queries(q, key_weight.view(shape))
                return by_head(self.attend(q, rows, latent, key_mask), value_weight.view(shape).mT)
        return self._attend_expanded(q, latent[:, 0], rows[..., self.kv_rank :], key_mask)

    def _attend_expanded(
        self,
        q: Tensor,
        latent: Tensor,
        shared: Tensor | None,
        key_mask: Tensor | None,
        **keywords: Any,
    ) -> Tensor:
        """`latent` is [B, Nk, kv_rank], and `shared` the rotary key [B, 1, Nk, rotary_dim]."""
        k, v = self._project(latent, ("k_proj", "v_proj"))
        if shared is not None:
            k = torch.cat([k, shared.expand(-1, self.num_heads, -1, -1)], -1)
        return self.attend(q, k, v, key_mask, **keywords)

    def _arguments(
        self, pattern: Pattern | None, key_mask: Tensor | None, q: Tensor
    ) -> tuple[Pattern | None, dict[str, Any]]:
        pattern, options = super()._arguments(pattern, key_mask, q)
        return pattern, options | {"scale": (self.head_dim + self.rotary_dim) ** -0.5}


def _normalized(norm: Any, x: Tensor) -> Tensor:
    """Under autocast, `x` has another dtype than the norm's weight."""
    dtype = norm.weight.dtype
    y = norm(x if x.dtype is dtype else x.to(dtype))
    return y if y.dtype is x.dtype else y.to(x.dtype)
