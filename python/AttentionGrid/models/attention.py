"""The default attention of a model, with the arguments of x-transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import patterns
from ..checks import check_count
from ..layers.cache import KVCache
from ..layers.cross import ContextAttention
from ..layers.plain import SelfAttention, both, static_pattern
from ..ops.attention import attention
from ..ops.merge import merge_attention
from ..patterns import Pattern

_COSINE_SCALE = 10.0
_UNBOUNDED = 2**31


def _unit_rms(x: Tensor) -> Tensor:
    return nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6).to(x.dtype)


class Attention(ContextAttention):
    """The default attention of a stack, with the arguments of x-transformers.

    It attends from `x` to itself or to a context. Its time is quadratic in the length, unless it is
    causal and has `max_attend_past`.

    Args:
        dim: The width `C` of a token.
        dim_head: The head dimension. Its product with `heads` need not be `C`.
        heads: The number of query heads.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        one_kv_head: Short for `kv_heads=1`.
        kv_heads: The number of key and value heads, a divisor of `heads`, which is the default.
        num_mem_kv: The number of learned keys and values that have no position, and that every
            query sees.
        qk_norm: Whether a logit is ten times the cosine of its query and key.
        max_attend_past: If given, the keys that lie more than this many tokens back are hidden, and
            the cache forgets them.
        dim_context: The width of the context's tokens, which is `C` by default.
        bias: Whether the projections have a bias.
        softcap: As in [`SelfAttention`][AttentionGrid.SelfAttention].
        sinks: As in [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.Attention(16, dim_head=8, heads=4, kv_heads=2, causal=True)
        >>> layer(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    takes_int8 = packs_in_place = True
    _ignores_gaps = SelfAttention._ignores_gaps

    def __init__(
        self,
        dim: int,
        dim_head: int = 64,
        heads: int = 8,
        causal: bool = False,
        dropout: float = 0.0,
        one_kv_head: bool = False,
        kv_heads: int | None = None,
        num_mem_kv: int = 0,
        qk_norm: bool = False,
        max_attend_past: int | None = None,
        *,
        dim_context: int | None = None,
        bias: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        if one_kv_head and kv_heads not in (None, 1):
            raise ValueError(f"Attention: kv_heads is {kv_heads}; expected none with one_kv_head")
        kv_heads = 1 if one_kv_head else kv_heads
        super().__init__(
            *(dim, heads, causal, dropout, bias),
            context_dim=dim_context,
            num_kv_heads=kv_heads,
            head_dim=dim_head,
            softcap=softcap,
            sinks=sinks,
        )
        self.qk_norm = qk_norm
        if max_attend_past is not None:
            self.reach = check_count(self, "max_attend_past", max_attend_past, least=0)
        shape = self.num_kv_heads, check_count(self, "num_mem_kv", num_mem_kv, least=0), dim_head
        self.mem_k = nn.Parameter(torch.randn(shape)) if num_mem_kv else None
        self.mem_v = nn.Parameter(torch.randn(shape)) if num_mem_kv else None

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Attends from each token of `x` to the context, or to `x` itself.

        Args:
            x: The tokens, `[B, N, C]`.
            context: The tokens `[B, M, dim_context]` that give the keys and values. They are `x` by
                default.
            mask: Booleans `[B, N]`, False for the padding of `x`.
            context_mask: Booleans `[B, M]`, False for the padding of `context`.
            attn_mask: Booleans that broadcast to `[B, heads, N, M]`, True for the visible pairs.
            pattern: A pattern, which says the same as `attn_mask` with no N × M tensor.
            cache: A cache from `new_cache`. With a context, it keeps the first call's keys, values
                and mask, and the later calls use those.

        Returns:
            The output, `[B, N, C]`, whose padded rows are 0.
        """
        if attn_mask is not None:
            pattern = both(pattern, patterns.from_mask(attn_mask))
        if context is not None and self.reach is not None:
            raise ValueError("Attention: got a context; expected none with max_attend_past")
        return self._run_with_context(x, context, mask, context_mask, pattern, cache)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        pattern = both(pattern, self.pattern(key_mask))
        if self.mem_k is None or self.mem_v is None:
            return self.attend_within(pattern, q, k, v, key_mask)

        # The memory is a call of its own: it has no position, and the cache is not copied.
        mem_k = _unit_rms(self.mem_k) if self.qk_norm else self.mem_k
        mem_k, mem_v = (y.to(q.dtype).expand(len(q), -1, -1, -1) for y in (mem_k, self.mem_v))
        memory = attention(
            q, mem_k, mem_v, softcap=self.softcap, dropout=self.active_dropout, return_lse=True
        )
        pattern, options = self._arguments(pattern, key_mask, q)
        tokens = attention(q, k, v, pattern, return_lse=True, **options)
        return merge_attention([memory[0], tokens[0]], [memory[1], tokens[1]])[0]

    @property
    def takes_pages(self) -> bool:  # type: ignore[override]
        """Whether `cache` may be a `PagedKVCache`, which it may without `num_mem_kv`."""
        return self.mem_k is None

    def _arguments(
        self, pattern: Pattern | None, key_mask: Tensor | None, q: Tensor
    ) -> tuple[Pattern | None, dict[str, Any]]:
        if self.reach is not None:
            pattern = both(pattern, static_pattern(patterns.window, self.reach, _UNBOUNDED))
        return super()._arguments(pattern, key_mask, q)

    def _project(self, x: Tensor, names: tuple[str, ...]) -> list[Tensor]:
        heads = super()._project(x, names)
        if not self.qk_norm:
            return heads
        for i, name in enumerate(names):
            heads[i] = heads[i] if name == "v_proj" else _unit_rms(heads[i])
        if names[0] == "q_proj":
            # Rows of unit mean square have the product D cos, which `attention` divides by sqrt(D).
            heads[0] = heads[0] * (_COSINE_SCALE * self.head_dim**-0.5)
        return heads
