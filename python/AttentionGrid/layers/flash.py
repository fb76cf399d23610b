"""The two modules of FlashAttention 1, on our kernels."""

import torch
from torch import Tensor, nn

from .. import patterns
from ..checks import check_divides, check_probability
from ..ops.attention import attention
from ..ops.weights import attention_weights
from .checks import check_flags, check_tensor, check_tokens, wrong_shape
from .plain import both


class FlashAttention(nn.Module):
    """FlashAttention 1's module for attention on packed queries, keys and values.

    Args:
        softmax_scale: What multiplies the products of queries and keys, `1 / sqrt(D)` by default.
        attention_dropout: The probability of dropping a weight in training.

    Examples:
        >>> out, weights = ag.FlashAttention()(torch.randn(2, 5, 3, 4, 8), causal=True)
        >>> out.shape
        torch.Size([2, 5, 4, 8])
    """

    def __init__(self, softmax_scale: float | None = None, attention_dropout: float = 0.0) -> None:
        super().__init__()
        self.softmax_scale = softmax_scale
        self.dropout_p = check_probability(self, "attention_dropout", attention_dropout)

    def forward(
        self,
        qkv: Tensor,
        key_padding_mask: Tensor | None = None,
        causal: bool = False,
        cu_seqlens: Tensor | None = None,
        max_s: int | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Computes self-attention.

        Args:
            qkv: Queries, keys and values as `[B, N, 3, H, D]`, or as `[total, 3, H, D]` with
                `cu_seqlens`.
            key_padding_mask: Booleans `[B, N]` or `[total]`, False for padding, whose rows of the
                output are 0.
            causal: Whether each token sees only itself and earlier tokens.
            cu_seqlens: Integers `[S + 1]`: where each packed sequence starts, and where the last
                one ends.
            max_s: The length of the longest sequence, which the kernels do not need to be told.
            need_weights: Whether to return the weights too, which takes quadratic memory.

        Returns:
            The output, `[B, N, H, D]` or `[total, H, D]`, and None or the weights before dropout,
                `[B, H, N, N]` or `[H, total, total]`.
        """
        check_tensor(self, "qkv", qkv)
        packed = cu_seqlens is not None
        if qkv.ndim != (4 if packed else 5) or qkv.shape[-3] != 3:
            expected = "[total, 3, H, D] with cu_seqlens" if packed else "[B, N, 3, H, D]"
            raise wrong_shape(self, "qkv", qkv, expected)
        if packed:
            qkv = qkv[None]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        check_flags(self, "key_padding_mask", key_padding_mask, qkv.shape[0], qkv.shape[1])

        pattern = None if cu_seqlens is None else patterns.packed(cu_seqlens)
        if key_padding_mask is not None:
            tokens = patterns.keep(key_padding_mask[:, None], key_padding_mask[:, None])
            pattern = both(pattern, tokens)
        q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
        scale, dropout = self.softmax_scale, self.dropout_p if self.training else 0.0
        out = attention(q, k, v, pattern, causal=causal, scale=scale, dropout=dropout)
        out = out.transpose(1, 2)
        if not need_weights:
            return out.squeeze(0) if packed else out, None
        weights = attention_weights(q, k, pattern, causal=causal, scale=scale)
        return (out.squeeze(0), weights.squeeze(0)) if packed else (out, weights)


class FlashMHA(nn.Module):
    """FlashAttention 1's self-attention layer, with the projections `Wqkv` and `out_proj`.

    Args:
        embed_dim: The width `C` of a token.
        num_heads: The number `H` of heads, a divisor of `C`.
        bias: Whether the projections have a bias.
        batch_first: Whether tokens come and go as `[B, N, C]`, and not as `[N, B, C]`.
        attention_dropout: The probability of dropping a weight in training.
        causal: Whether each token sees only itself and earlier tokens.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> out, weights = ag.FlashMHA(16, 2, causal=True)(torch.randn(2, 5, 16))
        >>> out.shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        bias: bool = True,
        batch_first: bool = True,
        attention_dropout: float = 0.0,
        causal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = check_divides(self, "num_heads", num_heads, "embed_dim", embed_dim)
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.batch_first, self.causal = batch_first, causal
        self.Wqkv = nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.inner_attn = FlashAttention(attention_dropout=attention_dropout)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, need_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Computes self-attention.

        Args:
            x: The tokens, `[B, N, C]`, or `[N, B, C]` unless `batch_first`.
            key_padding_mask: Booleans `[B, N]`, False for padding.
            need_weights: Whether to return the weights too, which takes quadratic memory.

        Returns:
            The output in the shape of `x`, and None or the weights before dropout, `[B, H, N, N]`.
        """
        check_tokens(self, "x", x, self.embed_dim, "B, N" if self.batch_first else "N, B")
        qkv = self.Wqkv(x).unflatten(2, (3, self.num_heads, self.head_dim))
        if not self.batch_first:
            qkv = qkv.transpose(0, 1)
        out, weights = self.inner_attn(
            qkv, key_padding_mask, self.causal, need_weights=need_weights
        )
        if not self.batch_first:
            out = out.transpose(0, 1)
        return self.out_proj(out.flatten(2)), weights
