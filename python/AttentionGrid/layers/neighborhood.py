"""Neighbourhood attention on images."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .. import patterns
from .checks import check_flags, check_pair, check_tokens
from .plain import SelfAttention, static_pattern


def _window(height: int, width: int, kernel: Any, stride: Any, dilation: Any) -> patterns.Pattern:
    return patterns.neighborhood((height, width), kernel, stride=stride, dilation=dilation)


class NeighborhoodAttention2d(nn.Module):
    """Attention in which each pixel of an image sees a window around it.

    The window is that of [`patterns.neighborhood`][AttentionGrid.patterns.neighborhood]. One layer
    serves images of any size of at least `kernel_size * dilation`. The parameters are those of its
    submodule `attention`, a [`SelfAttention`][AttentionGrid.SelfAttention].

    Args:
        d_model: The width `C` of a pixel.
        num_heads: The number of heads.
        kernel_size: The size of the window: one number, or a pair (along Y, along X).
        stride: How many neighbouring pixels share a window, as one number or a pair.
        dilation: The distance between the pixels of a window, as one number or a pair.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.

    Examples:
        >>> ag.NeighborhoodAttention2d(16, 2, 3)(torch.randn(2, 6, 8, 16)).shape
        torch.Size([2, 6, 8, 16])
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size = check_pair(self, "kernel_size", kernel_size)
        self.stride = check_pair(self, "stride", stride)
        self.dilation = check_pair(self, "dilation", dilation)
        self.attention = SelfAttention(d_model, num_heads, dropout=dropout, bias=bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Mixes the pixels of each image.

        Args:
            x: The images, `[B, Y, X, C]`.
            mask: Booleans `[B, Y, X]`. False hides a pixel, and does not move any window.

        Returns:
            The output, `[B, Y, X, C]`, which is 0 at hidden pixels.
        """
        attention = self.attention
        check_tokens(self, "x", x, attention.d_model, "B, Y, X")
        batch, height, width, channels = x.shape
        check_flags(self, "mask", mask, batch, height, width)
        pattern = static_pattern(
            _window, height, width, self.kernel_size, self.stride, self.dilation
        )
        tokens = x.reshape(batch, height * width, channels)
        out: Tensor = attention(tokens, None if mask is None else mask.flatten(1), pattern=pattern)
        return out.view(batch, height, width, channels)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
