"""Sliding-window attention, alone and with global tokens."""

from typing import Any, Unpack

import torch
from torch import Tensor

from .. import patterns
from ..checks import check_count
from ..patterns import Pattern
from .cache import Cache, GlobalCache
from .checks import check_flags, check_sequences
from .padding import is_readable
from .plain import SelfAttention, SoftmaxOptions, both, static_pattern


class LocalAttention(SelfAttention):
    """Sliding-window attention, whose time is linear in the length.

    Its cache holds only the window, so a step costs the same at any position.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        window_size: Token `i` sees token `j` when `|i - j| <= window_size`.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.LocalAttention(16, 2, window_size=3, causal=True)
        >>> layer(torch.randn(2, 10, 16)).shape
        torch.Size([2, 10, 16])
    """

    packs_in_place = True
    _shown = ("window_size", *SelfAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        window_size: int,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        super().__init__(d_model, num_heads, causal, dropout, bias, **options)
        self.window_size = check_count(self, "window_size", window_size, least=0)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "window_size":  # Or a cache would forget keys that a wider window reads.
            self.reach = value

    def pattern(self, key_mask: Tensor | None) -> Pattern:
        return static_pattern(patterns.window, self.window_size, self.window_size)


_SHORT_CACHE = 4096  # Up to here, planning over all keys is quicker than gathering those in view.


class GlobalAttention(SelfAttention):
    """Longformer's attention: a window, and global tokens that see all and are seen by all.

    The cache keeps every token, but a step reads only its window and the global tokens. A step
    passes over the whole past if the layer has ALiBi, or if it or the step before it has padding or
    a global token.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        window_size: Token `i` sees token `j` when `|i - j| <= window_size`. With None it sees every
            token, and time is quadratic in the length.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.GlobalAttention(16, 2, window_size=3)
        >>> is_first = (torch.arange(10) == 0).expand(2, 10)
        >>> layer(torch.randn(2, 10, 16), global_mask=is_first).shape
        torch.Size([2, 10, 16])
    """

    packs_in_place = True
    takes_int8 = True
    _dense_cache = GlobalCache
    _shown = ("window_size", *SelfAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        window_size: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        super().__init__(d_model, num_heads, causal, dropout, bias, **options)
        if window_size is not None:
            window_size = check_count(self, "window_size", window_size, least=0)
        self.window_size = window_size

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        global_mask: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Mixes the tokens of each sequence.

        Args:
            x: The tokens, `[B, N, C]`.
            mask: Booleans `[B, N]`, False for padding.
            global_mask: Booleans `[B, N]`, True for the global tokens. By default there are none.
            pattern: A pattern that hides further keys, as in
                [`SelfAttention`][AttentionGrid.SelfAttention].
            cache: A cache from `new_cache`, which is updated in place. It needs a causal layer.

        Returns:
            The output, `[B, N, C]`, whose padded rows are 0.
        """
        check_sequences(self, x, mask, self.d_model)
        batch, length, _ = x.shape
        check_flags(self, "global_mask", global_mask, batch, length)
        if global_mask is None or (
            cache is not None and is_readable(global_mask) and not global_mask.any()
        ):
            return self._run(x, mask, pattern, cache)
        return self._run(x, mask, pattern, cache, is_global=global_mask)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        is_global: Tensor | None = None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        if self.window_size is not None:
            near = static_pattern(patterns.window, self.window_size, self.window_size)
            if is_global is not None:
                near = near | patterns.global_tokens(is_global.squeeze(1))
            pattern = both(pattern, near)
        return self.attend_within(pattern, q, k, v, key_mask)

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        window = self.window_size
        if (
            window is not None
            and isinstance(cache, GlobalCache)
            and len(cache) > max(_SHORT_CACHE, 8 * window)
            and (mask is None and not marks and len(q) > 0)
            and not self.alibi  # Gathering changes the distances.
            and type(self).attend is GlobalAttention.attend
        ):
            seen = cache.append_local(k, v, window)
            return self.attend(q, seen["k"], seen["v"], seen["mask"][:, 0], seen["is_global"])
        marks = marks or {"is_global": q.new_zeros(len(q), 1, q.shape[2], dtype=torch.bool)}
        return super()._attend_cached(q, k, v, mask, cache, **marks)
