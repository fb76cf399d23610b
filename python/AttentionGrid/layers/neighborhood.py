"""Neighbourhood attention on images."""

from collections.abc import Sequence

from torch import Tensor, nn

from .. import patterns
from .checks import check_flags, check_pair, check_tokens
from .plain import SelfAttention


class NeighborhoodAttention2d(nn.Module):
    """Each pixel of [B, Y, X, C] attends to the window that `patterns.neighborhood` gives it.

    One layer serves images of any size of at least `kernel_size * dilation`. The parameters are
    those of its `attention`, a `SelfAttention`.

    Args:
        kernel_size: one size, or a pair (along Y, along X), as are `stride` and `dilation`.

    Example:
        >>> NeighborhoodAttention2d(128, 4, 7)(torch.randn(2, 56, 56, 128)).shape
        torch.Size([2, 56, 56, 128])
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
        """`mask` is boolean [B, Y, X]. False hides a pixel, and does not move any window."""
        check_tokens(self, "x", x, self.attention.d_model, "B, Y, X")
        check_flags(self, "mask", mask, *x.shape[:3])
        pattern = patterns.neighborhood(
            x.shape[1:3], self.kernel_size, stride=self.stride, dilation=self.dilation
        )
        flat_mask = None if mask is None else mask.flatten(1)
        out: Tensor = self.attention(x.flatten(1, 2), flat_mask, pattern=pattern)
        return out.view(x.shape)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
