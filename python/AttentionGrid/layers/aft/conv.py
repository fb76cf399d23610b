"""AFT-conv, on sequences and on images."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...checks import check_count, check_divides
from ...ops.aft import aft_conv, aft_decode
from ..cache import AFTState
from ..checks import check_flags, check_pair, check_tokens, refusal
from ..mixer import TokenMixer
from ..padding import without_padding


class AFTConv(nn.Module):
    """The projections, with one key for each head, and a kernel that is standardised by head."""

    def __init__(
        self, d_model: int, heads: int, sizes: tuple[int, ...], centred: bool, bias: bool
    ) -> None:
        super().__init__()
        for size in sizes:
            if check_count(self, "kernel_size", size) % 2 == 0 and centred:
                raise refusal(self, "kernel_size", size, "an odd number")
        check_divides(self, "heads", heads, "d_model", d_model)
        self.d_model = d_model
        self.heads = heads
        self.query = nn.Linear(d_model, d_model, bias)
        self.key = nn.Linear(d_model, heads, bias)
        self.value = nn.Linear(d_model, d_model, bias)
        self.output = nn.Linear(d_model, d_model)
        self.weight = nn.Parameter(torch.randn(heads, *sizes))
        self.gamma = nn.Parameter(torch.zeros(heads))
        self.beta = nn.Parameter(torch.zeros(heads))

    def kernel(self) -> Tensor:
        """Computes the position weights from the parameters `weight`, `gamma` and `beta`.

        For each head they are `gamma * (weight - mean) / sqrt(variance + 1e-5) + beta`. Both
        `gamma` and `beta` start at 0.

        Returns:
            The kernel, `[H, taps]`, or `[H, taps along Y, taps along X]` for images.
        """
        taps = self.weight.flatten(1)
        standard = nn.functional.layer_norm(taps, taps.shape[1:])
        return (self.gamma[:, None] * standard + self.beta[:, None]).view_as(self.weight)

    def _project(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        x = without_padding(x, mask)
        return self.query(x), self.key(x), self.value(x)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kernel_size={tuple(self.weight.shape[1:])}"


class AFTConv1d(AFTConv, TokenMixer):
    """AFT-conv on sequences `[B, N, C]`, with the interface of the other attention layers.

    Each head has one key for a token, and a kernel of position weights over the offset between two
    tokens. Keys outside the kernel have the weight 0, and still count. A token takes
    O(`kernel_size` C) time, also from a cache. The projections are `query`, `key`, `value` and
    `output`.

    Args:
        d_model: The width `C` of a token.
        heads: The number `H` of heads, a divisor of `C`.
        kernel_size: The number of taps. It must be odd, unless the layer is causal.
        causal: Whether each token sees only itself and earlier tokens. The kernel then ends at the
            token, and is not centred on it.
        bias: Whether `query`, `key` and `value` have a bias.

    Examples:
        >>> ag.AFTConv1d(16, heads=4, kernel_size=3)(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    _starts_at_slot_0 = True
    _cache_kind = AFTState

    def __init__(
        self, d_model: int, heads: int, kernel_size: int, causal: bool = False, bias: bool = True
    ) -> None:
        super().__init__(d_model, heads, (kernel_size,), not causal, bias)
        self.causal = causal

    def new_cache(self, capacity: int | None = None) -> AFTState:
        return AFTState(capacity=capacity)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        q, k, v = self._project(x, mask)
        if cache is None:
            out = aft_conv(q, k, v, self.kernel(), causal=self.causal, key_mask=mask)
        else:
            out = self._decode(q, k, v, mask, cache)
        return without_padding(self.output(out), mask)

    def _decode(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: AFTState
    ) -> Tensor:
        """Each head as a sequence of AFT-local, whose band is the head's kernel."""
        batch, length, heads = k.shape
        cache.check_room(batch, length)

        def split(x: Tensor) -> Tensor:
            return x.unflatten(2, (heads, -1)).transpose(1, 2).flatten(0, 1)

        def join(x: Tensor) -> Tensor:
            return x.unflatten(0, (batch, heads)).transpose(1, 2).flatten(2)

        kernel = self.kernel()
        band = pad(kernel, (0, kernel.shape[1] - 1)).repeat(batch, 1)
        out, state = aft_decode(
            split(q),
            split(k).expand(-1, -1, self.d_model // heads),
            split(v),
            None if cache.tensor is None else split(cache.tensor),
            band=band[:, None],
            key_mask=None if mask is None else mask.repeat_interleave(heads, 0),
        )
        cache.append(join(state), length, mask)
        return join(out)


class AFTConv2d(AFTConv):
    """AFT-conv on images: [`AFTConv1d`][AttentionGrid.AFTConv1d] with a kernel on two axes.

    Args:
        d_model: The width `C` of a pixel.
        heads: The number `H` of heads, a divisor of `C`.
        kernel_size: One odd size, or a pair (along Y, along X).
        bias: Whether `query`, `key` and `value` have a bias.

    Examples:
        >>> ag.AFTConv2d(16, heads=4, kernel_size=3)(torch.randn(2, 6, 8, 16)).shape
        torch.Size([2, 6, 8, 16])
    """

    def __init__(
        self, d_model: int, heads: int, kernel_size: int | tuple[int, int], bias: bool = True
    ) -> None:
        super().__init__(d_model, heads, check_pair(self, "kernel_size", kernel_size), True, bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Mixes the pixels of each image.

        Args:
            x: The images, `[B, Y, X, C]`.
            mask: Booleans `[B, Y, X]`, False for padding.

        Returns:
            The output, `[B, Y, X, C]`, which is 0 at the padding.
        """
        check_tokens(self, "x", x, self.d_model, "B, Y, X")
        check_flags(self, "mask", mask, *x.shape[:3])
        out = aft_conv(*self._project(x, mask), self.kernel(), key_mask=mask)
        return without_padding(self.output(out), mask)
