"""Finds the masks [T or 1, T, B or 1] that need no T x T computation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..causal_masks import is_small_triangle
from ..padding import up_to_last_token


class Visibility(NamedTuple):
    """A mask as the intersection of its parts."""

    causal: bool = False
    keys: Tensor | None = None
    """[B or 1, T]."""
    pairs: Tensor | None = None
    """[B or 1, T, T]: the mask itself, if it hides more than the other parts."""

    def reordered(self, order: Tensor) -> "Visibility":
        """For tokens in `order` [B or 1, T], which leaves the visible keys in their order."""
        causal, keys, pairs = self
        if pairs is not None:
            pairs = pairs.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
        return Visibility(causal, None if keys is None else keys.gather(1, order), pairs)


def _inspect(mask: Tensor) -> Visibility:
    """Every call reads the mask anew: PyTorch cannot tell whether NumPy has written to it."""
    # Down a column, a padding mask never changes, and a causal one only at the diagonal.
    changes = int((mask[1:].view(torch.uint8) ^ mask[:-1].view(torch.uint8)).count_nonzero())
    diagonal = mask.diagonal()
    if changes == 0 or (changes == diagonal[:, 1:].sum() and not mask.diagonal(1).any()):
        return Visibility(changes > 0, None if diagonal.all() else diagonal)
    pairs = mask.permute(2, 0, 1)
    keys = pairs.any(1)
    return Visibility(not pairs.triu(1).any(), None if keys.all() else keys, pairs)


def recognise(mask: Tensor | None) -> Visibility:
    """The parts of mask[i, j, b]. A compiler cannot see its values, and takes it pair by pair."""
    if mask is None:
        return Visibility()
    if mask.shape[0] == 1:
        return Visibility(keys=mask[0].T)
    if torch.compiler.is_compiling():
        return Visibility(keys=mask.any(0).T, pairs=mask.permute(2, 0, 1))
    return Visibility(causal=True) if is_small_triangle(mask, False, True) else _inspect(mask)


def skipped_slots(keys: Tensor, closes_gaps: bool) -> Tensor:
    """[B or 1, T]: the padding before each sequence's first token, or before any of its tokens."""
    return up_to_last_token(keys) & (~keys if closes_gaps else keys.cumsum(1) == 0)
