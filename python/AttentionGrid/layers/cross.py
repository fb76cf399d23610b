"""Attention from one sequence to another."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..patterns import Pattern
from .cache import KVCache, atomic
from .checks import check_cache, check_flags, check_sequences, check_takes_int8, check_tokens
from .packing import check_pattern
from .padding import without_padding
from .plain import SelfAttention, SoftmaxOptions

_INPUTS = ("q_proj", "k_proj", "v_proj")


class ContextAttention(SelfAttention):
    """What `CrossAttention` and `Attention` share: keys and values may come from a context."""

    def _run_with_context(
        self,
        x: Tensor,
        context: Tensor | None,
        mask: Tensor | None,
        context_mask: Tensor | None,
        pattern: Pattern | None,
        cache: KVCache | None,
    ) -> Tensor:
        """`mask` is that of `x`, as in every layer, and `context_mask` that of `context`."""
        name = type(self).__name__
        check_sequences(self, x, mask, self.d_model)
        if context is None:
            if self.context_dim != self.d_model:
                raise ValueError(f"{name}: context is None; expected [B, M, {self.context_dim}]")
            if context_mask is not None:
                raise ValueError(f"{name}: got a context_mask; expected a context with it")
            return self._run(x, mask, pattern, cache)

        check_tokens(self, "context", context, self.context_dim)
        if context.shape[0] != x.shape[0]:
            raise ValueError(f"{name}: context has batch {len(context)}; expected {len(x)}, as x")
        if self.causal or self.alibi or self.rotary is not None:
            raise ValueError(
                f"{name}: got a context; expected none with causal=True, rotary or ALiBi"
            )
        check_flags(self, "the context's mask", context_mask, context.shape[0], context.shape[1])
        check_cache(self, cache, KVCache)
        if cache is not None and cache.kv_dtype is not None:
            check_takes_int8(self)
        keywords = {} if pattern is None else {"pattern": check_pattern(self, pattern)}
        x = without_padding(x, mask)
        with atomic(cache):
            if cache is not None and len(cache) > 0:
                k, v, context_mask = cache["k"], cache["v"], cache.key_mask
            else:
                k, v = self._project(without_padding(context, context_mask), ("k_proj", "v_proj"))
                if cache is not None:
                    k, v, _ = cache.append(k, v, context_mask)
            (q,) = self._project(x, ("q_proj",))
            return self.output(self.attend(q, k, v, context_mask, **keywords), mask)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """It also takes the names of `torch.nn.MultiheadAttention`."""
        for kind in ("weight", "bias"):
            if (packed := state.pop(f"{prefix}in_proj_{kind}", None)) is not None:
                for name, part in zip(_INPUTS, packed.chunk(3), strict=True):
                    state[f"{prefix}{name}.{kind}"] = part
        for name in _INPUTS:
            if (weight := state.pop(f"{prefix}{name}_weight", None)) is not None:
                state[f"{prefix}{name}.weight"] = weight
        super()._load_from_state_dict(state, prefix, *rest)


class CrossAttention(ContextAttention):
    """Attention whose queries come from `x`, and whose keys and values come from a context.

    Without a context it is self-attention. Rotary embedding, ALiBi and `causal` are for that case
    only. `load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        context_dim: The width of the context's tokens, which is `C` by default.
        add_bias_kv: Whether to add a learned key and value, `bias_k` and `bias_v`, that every query
            sees, as in ImageBind.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.CrossAttention(16, 2, context_dim=8)
        >>> layer(torch.randn(2, 5, 16), torch.randn(2, 9, 8)).shape
        torch.Size([2, 5, 16])
    """

    _ignores_gaps = SelfAttention._ignores_gaps

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        context_dim: int | None = None,
        add_bias_kv: bool = False,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        super().__init__(
            d_model, num_heads, causal, dropout, bias, context_dim=context_dim, **options
        )
        self.bias_k = self._learned_token() if add_bias_kv else None
        self.bias_v = self._learned_token() if add_bias_kv else None

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        context_mask: Tensor | None = None,
        pattern: Pattern | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Attends from each token of `x` to the context.

        Args:
            x: The tokens, `[B, N, C]`.
            context: The tokens `[B, M, context_dim]` that give the keys and values. They are `x` by
                default.
            mask: Booleans `[B, M]`, False for the padding of the context.
            context_mask: Another name for the mask of a given context, as
                [`Attention`][AttentionGrid.Attention] has it.
            pattern: A pattern that hides further keys, as in
                [`SelfAttention`][AttentionGrid.SelfAttention].
            cache: A cache from `new_cache`. With a context, it keeps the first call's keys, values
                and mask, and the later calls use those.

        Returns:
            The output, `[B, N, C]`.
        """
        if context is not None and mask is not None:
            if context_mask is not None:
                raise ValueError("CrossAttention: got mask and context_mask; expected one of them")
            mask, context_mask = None, mask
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
        if self.bias_k is not None and self.bias_v is not None:
            if pattern is not None:
                raise ValueError("CrossAttention: got a pattern; expected none with add_bias_kv")
            # In front, where a causal query sees it too.
            k, v = self._prepend(self.bias_k, k), self._prepend(self.bias_v, v)
            if key_mask is not None:
                key_mask = nn.functional.pad(key_mask, (1, 0), value=True)
        return super().attend(q, k, v, key_mask, pattern=pattern)

    @property
    def takes_pages(self) -> bool:  # type: ignore[override]
        """True unless the layer has `add_bias_kv`, whose key and value belong to no token."""
        return self.bias_k is None

    takes_int8 = packs_in_place = takes_pages  # type: ignore[assignment]

    def use_alibi(self) -> None:
        if self.bias_k is not None:
            raise NotImplementedError(
                f"{type(self).__name__} cannot use ALiBi: the key of add_bias_kv has no position"
            )
        super().use_alibi()

    def _learned_token(self) -> nn.Parameter:
        return nn.Parameter(nn.init.xavier_normal_(torch.empty(1, 1, self.k_proj.out_features)))

    def _prepend(self, token: Tensor, x: Tensor) -> Tensor:
        return torch.cat((self.split_heads(token).to(x.dtype).expand(len(x), -1, -1, -1), x), 2)
