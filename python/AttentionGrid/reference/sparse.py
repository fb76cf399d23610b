"""Top-k and neighbourhood attention: which keys each query sees."""

from collections.abc import Sequence

import torch
from torch import Tensor


def top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """By a full, stable sort."""
    nq, nk = q.shape[2], k.shape[1]
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    # The scale comes last, so that scores which tie in exact arithmetic tie here too.
    products = (q @ k[:, None].mT) * (-1 if scale < 0 else 1)
    scores = (weights[..., None] * products.relu()).sum(1) * abs(scale)
    visible = torch.ones_like(scores, dtype=torch.bool)
    visible = visible.tril(nk - nq) if causal else visible
    visible = visible if key_mask is None else visible & key_mask[:, None]
    order = scores.argsort(dim=-1, descending=True, stable=True)
    shown = visible.gather(-1, order)
    best = order.where(shown & (shown.cumsum(-1) <= top_k), nk).sort().values
    best = torch.nn.functional.pad(best, (0, top_k), value=nk)[..., :top_k]
    return best.where(best < nk, -1).int()


def selected_mask(indices: Tensor, nk: int, block_size: int = 1) -> Tensor:
    """[B, H, Nq, Nk], for indices [B, H, Nq, K]."""
    chosen = indices.new_zeros((*indices.shape[:-1], nk + 1), dtype=torch.bool)
    chosen.scatter_(-1, indices.long() + 1, True)
    return chosen[..., torch.arange(nk, device=indices.device) // block_size + 1]


def _axis_mask(size: int, kernel: int, stride: int, dilation: int, causal: bool) -> Tensor:
    position = torch.arange(size)
    residue, j = position % dilation, position // dilation
    length, i = ((size - 1 - residue) // dilation + 1)[:, None], j[:, None]
    leader = (i // stride * stride + (stride - 1 if causal else stride // 2)).minimum(length - 1)
    start = (leader - kernel // 2).clamp(min=0).minimum(length - kernel)
    near = (j <= i) & (leader - j < kernel) if causal else (start <= j) & (j < start + kernel)
    return near & (residue[:, None] == residue)


def neighborhood_mask(
    shape: Sequence[int],
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
) -> Tensor:
    """[N, N], for the N tokens of the grid."""
    options = [
        x if isinstance(x, Sequence) else [x] * len(shape)
        for x in (kernel_size, stride, dilation, causal)
    ]
    mask = torch.ones(1, 1, dtype=torch.bool)
    for size, kernel, step, spacing, ordered in zip(shape, *options, strict=True):
        mask = torch.kron(mask, _axis_mask(size, kernel, step, spacing, bool(ordered)))
    return mask
