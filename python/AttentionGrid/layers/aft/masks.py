"""Finds the masks [T or 1, T, B or 1] that need no T x T computation."""

from typing import NamedTuple

import torch
from torch import Tensor


class Visibility(NamedTuple):
    """A mask as the intersection of its parts."""

    causal: bool = False
    keys: Tensor | None = None
    """[B or 1, T]."""
    needs_pairs: bool = False
    """Whether the mask itself is a part too, because it hides more than the others."""


def _inspect(mask: Tensor) -> Visibility:
    """Every call reads the mask anew: PyTorch cannot tell whether NumPy has written to it."""
    # Down a column, a padding mask never changes, and a causal one only at the diagonal.
    changes = int((mask[1:].view(torch.uint8) ^ mask[:-1].view(torch.uint8)).count_nonzero())
    diagonal = mask.diagonal()
    if changes == 0 or (changes == diagonal[:, 1:].sum() and not mask.diagonal(1).any()):
        return Visibility(changes > 0, None if diagonal.all() else diagonal)
    pairs = mask.permute(2, 0, 1)
    keys = pairs.any(1)
    return Visibility(not pairs.triu(1).any(), None if keys.all() else keys, needs_pairs=True)


def recognise(mask: Tensor | None) -> Visibility:
    """The parts of mask[i, j, b]. A compiler cannot see its values, and takes it pair by pair."""
    if mask is None:
        return Visibility()
    if len(mask) == 1:
        return Visibility(keys=mask[0].T)
    if torch.compiler.is_compiling():
        return Visibility(needs_pairs=True)
    return _inspect(mask)
