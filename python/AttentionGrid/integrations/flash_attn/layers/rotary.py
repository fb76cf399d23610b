"""flash-attn's rotary embedding from tables."""

import torch
from torch import Tensor

from ....ops.rotary import rotary_embedding
from ..conventions import check_axes, check_integers

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]

_OP = "apply_rotary_emb"


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Applies rotary embedding from tables of cosines and sines.

    It rotates the first `rotary_dim` channels of each head. The tables get no gradient.

    Args:
        x: A tensor `[B, N, H, D]`, or with `cu_seqlens` `[total, H, D]`.
        cos: The cosines, `[positions, rotary_dim / 2]`.
        sin: The sines, in the same shape.
        interleaved: Whether neighbouring channels form the rotated pairs. Otherwise the two halves
            do.
        inplace: Whether to copy the result into `x`, and return `x`.
        seqlen_offsets: The position of each sequence's first token: one integer or `[B]`.
        cu_seqlens: `[B + 1]` integers: where each packed sequence starts, and where the last ends.
        max_seqlen: Is not needed, and is not read.

    Returns:
        The rotated tensor, in the shape of `x`.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn.layers.rotary import apply_rotary_emb
        >>> angles = torch.rand(10, 8)
        >>> apply_rotary_emb(torch.randn(2, 10, 4, 16), angles.cos(), angles.sin()).shape
        torch.Size([2, 10, 4, 16])
    """
    check_axes(_OP, "B, N, H, D" if cu_seqlens is None else "total, H, D", x=x)
    check_axes(_OP, "positions, rotary_dim / 2", cos=cos, sin=sin)
    if cu_seqlens is not None:
        check_integers(_OP, "B + 1", cu_seqlens=cu_seqlens)
    offsets = seqlen_offsets
    if isinstance(offsets, Tensor):
        batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        check_integers(_OP, str(batch), seqlen_offsets=offsets)

    positions = offsets
    if cu_seqlens is not None:
        row = torch.arange(x.shape[0], device=x.device)
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), row, right=True)
        first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
        positions = (row - cu_seqlens[sequence] + first).where(row < cu_seqlens[-1], 0)
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)

    rows = (x if cu_seqlens is None else x[None]).transpose(1, 2)
    cos, sin = (y if y.dtype is x.dtype else y.float() for y in (cos, sin))
    out = rotary_embedding(rows, positions, interleaved=interleaved, tables=(cos, sin))
    out = out.transpose(1, 2).reshape(x.shape)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb
