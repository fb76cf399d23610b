"""AFT in plain PyTorch. No gradient flows through the maxima, which only keep exp in range."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad


def _shifted_exp(x: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    return (x - x.detach().amax(axes, keepdim=True)).exp()


def dense(q: Tensor, k: Tensor, v: Tensor, w: Tensor) -> Tensor:
    """The formula as two matrix products, on [T, B, C]. -inf in w [T, T] hides a key."""
    weights, keys = _shifted_exp(w, 1), _shifted_exp(k, 0)
    mean = (weights @ (keys * v).flatten(1)) / (weights @ keys.flatten(1))
    return q.sigmoid() * mean.view_as(q)


def _far(x: Tensor, causal: bool) -> Tensor:
    return x.cumsum(1) if causal else x.sum(tuple(range(1, x.ndim - 1)), keepdim=True)


def simple(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """On [B, T, C], as are the next."""
    keys = _shifted_exp(k, 1)
    return q.sigmoid() * (_far(keys * v, causal) / _far(keys, causal))


def local(q: Tensor, k: Tensor, v: Tensor, band: Tensor, causal: bool) -> Tensor:
    """The sums with w = 0, plus exp(w) - 1 times each diagonal of the band."""
    radius, length = band.shape[1] // 2, q.shape[1]
    keys = _shifted_exp(k, 1)
    terms = torch.cat([keys * v, keys], 2)
    padded, sums = pad(terms, (0, 0, radius, radius)), _far(terms, causal)
    for m in range(radius + 1 if causal else band.shape[1]):
        sums = sums + band[:, m, None].expm1() * padded[:, m : m + length]
    values, weights = sums.chunk(2, 2)
    return q.sigmoid() * values / weights


def conv(q: Tensor, k: Tensor, v: Tensor, kernel: Tensor) -> Tensor:
    """The paper's depthwise convolutions by exp(w) - 1, channels last; also on [B, Y, X, C]."""
    if q.ndim == 3:
        return conv(q[:, None], k[:, None], v[:, None], kernel[:, None])[:, 0]

    def total(x: Tensor, taps: Tensor) -> Tensor:
        padding = taps.shape[1] // 2, taps.shape[2] // 2
        near = conv2d(x.permute(0, 3, 1, 2), taps[:, None], padding=padding, groups=len(taps))
        return near.permute(0, 2, 3, 1) + _far(x, False)

    heads, taps, keys = len(kernel), kernel.expm1(), _shifted_exp(k, (1, 2))
    weighted = (keys[..., None] * v.unflatten(3, (heads, -1))).flatten(3)
    values = total(weighted, taps.repeat_interleave(q.shape[3] // heads, 0))
    means = values.unflatten(3, (heads, -1)) / total(keys, taps)[..., None]
    return q.sigmoid() * means.flatten(3)
