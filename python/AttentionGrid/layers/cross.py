"""Attention from one sequence to another."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..patterns import Pattern
from .base import ProjectionOptions
from .cache import KVCache
from .checks import check_cache, check_flags, check_tokens
from .padding import without_padding
from .plain import SelfAttention

_INPUTS = ("q_proj", "k_proj", "v_proj")


class CrossAttention(SelfAttention):
    """Queries come from `x`, and keys and values from a context, which is `x` by default.

    `load_state_dict` also takes the weights of a `torch.nn.MultiheadAttention`, as in ImageBind.
    Positions (rotary embedding, ALiBi) and `causal` apply only without a context.

    Args:
        context_dim: the width of the context's tokens; `d_model` by default.
        add_bias_kv: adds one learned key and value, `bias_k` and `bias_v`, that every query sees.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        context_dim: int | None = None,
        add_bias_kv: bool = False,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[ProjectionOptions],
    ) -> None:
        super().__init__(
            d_model, num_heads, causal, dropout, bias, context_dim=context_dim, **options
        )
        self.bias_k = self._learned_token() if add_bias_kv else None
        self.bias_v = self._learned_token() if add_bias_kv else None
        self.register_load_state_dict_pre_hook(_rename_torch_weights)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        """
        Args:
            x: [B, N, C].
            context: [B, M, context_dim].
            mask: boolean [B, M], False for the context's padding.
            cache: with a context, it keeps the first call's keys, values and mask for later calls.
        """
        if context is None:
            self.check_no_context()
            return super().forward(x, mask, cache=cache)
        return self.output(self.attend(*self.project_context(x, context, mask, cache)), None)

    def check_no_context(self) -> None:
        """Raises unless `x` can serve as its own context."""
        if self.context_dim != self.d_model:
            raise ValueError(
                f"{type(self).__name__}: context is None; expected [B, M, {self.context_dim}]"
            )

    def project_context(
        self, x: Tensor, context: Tensor, mask: Tensor | None, cache: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Checks the arguments of `forward`, and returns those of `attend`."""
        name = type(self).__name__
        check_tokens(self, "x", x, self.d_model)
        check_tokens(self, "context", context, self.context_dim)
        if context.shape[0] != x.shape[0]:
            raise ValueError(f"{name}: context has batch {len(context)}; expected {len(x)}, as x")
        if self.causal or self.alibi or self.rotary is not None:
            raise ValueError(
                f"{name}: got a context; expected none with causal=True, rotary or ALiBi"
            )
        check_flags(self, "mask", mask, context.shape[0], context.shape[1])
        check_cache(self, cache, KVCache)
        if cache is not None and len(cache) > 0:
            k, v, mask = cache["k"], cache["v"], cache.key_mask
        else:
            context = without_padding(context, mask)
            k, v = self.split_heads(self.k_proj(context)), self.split_heads(self.v_proj(context))
            if cache is not None:
                cache.append(k, v, mask)
        return self.split_heads(self.q_proj(x)), k, v, mask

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
            # In front, where a causal query sees it too.
            k, v = self._prepend(self.bias_k, k), self._prepend(self.bias_v, v)
            if key_mask is not None:
                key_mask = nn.functional.pad(key_mask, (1, 0), value=True)
        return super().attend(q, k, v, key_mask, pattern=pattern)

    @property
    def takes_pages(self) -> bool:
        return type(self).attend is CrossAttention.attend and self.bias_k is None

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


def _rename_torch_weights(_: nn.Module, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    for kind in ("weight", "bias"):
        if (packed := state.pop(f"{prefix}in_proj_{kind}", None)) is not None:
            for name, part in zip(_INPUTS, packed.chunk(3), strict=True):
                state[f"{prefix}{name}.{kind}"] = part
    for name in _INPUTS:
        if (weight := state.pop(f"{prefix}{name}_weight", None)) is not None:
            state[f"{prefix}{name}.weight"] = weight
