"""Finds the masks [T or 1, T, B or 1] that need no T x T computation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Visibility(NamedTuple):
    """A mask as the intersection of its parts."""

    causal: bool = False
    keys: Tensor | None = None
    """[B or 1, T]."""
    needs_pairs: bool = False
    """Whether the mask itself is a part too, because it hides more than the others."""


# A model gives one mask to every layer at every step, and reading it takes T x T time.
_known = WeakIdKeyDictionary()


def _inspect(mask: Tensor) -> Visibility:
    pairs = mask.permute(2, 0, 1)
    keys = pairs.any(1)
    padding = keys[:, None].expand_as(pairs)
    some_keys = None if keys.all() else keys
    if torch.equal(pairs, padding):
        return Visibility(False, some_keys)
    if torch.equal(pairs, padding.tril()):
        return Visibility(True, some_keys)
    return Visibility(not pairs.triu(1).any(), some_keys, needs_pairs=True)


def recognise(mask: Tensor | None) -> Visibility:
    """The parts of mask[i, j, b]. A compiler cannot see its values, and takes it pair by pair."""
    if mask is None:
        return Visibility()
    if len(mask) == 1:
        return Visibility(keys=mask[0].T)
    if torch.compiler.is_compiling():
        return Visibility(needs_pairs=True)
    # Inference tensors keep no count of their changes, and must not reach a later training step.
    if mask.is_inference() or torch.is_inference_mode_enabled():
        return _inspect(mask)
    version, visibility = _known.get(mask, (None, None))
    if version != mask._version:
        visibility = _inspect(mask)
        _known[mask] = mask._version, visibility
    return visibility
