"""What patterns need from PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .. import _native
from .pattern import Pattern

# So that vmap and export find the tensors in a pattern that is passed as an argument.
_pytree.register_pytree_node(
    Pattern,
    lambda pattern: (list(pattern.tensors), list(pattern.codes)),
    lambda tensors, codes: Pattern(tuple(codes), tuple(tensors)),
    serialized_type_name="AttentionGrid.Pattern",
    flatten_with_keys_fn=lambda pattern: (
        [(_pytree.SequenceKey(index), x) for index, x in enumerate(pattern.tensors)],
        list(pattern.codes),
    ),
)


def is_whole(x: Tensor) -> bool:
    strided = x.layout is torch.strided and not x.is_nested
    return strided and not (x.is_floating_point() or x.is_complex())


def flags(x: Tensor) -> Tensor:
    return x.bool()


def integers(x: Tensor) -> Tensor:
    return x if x.dtype is torch.int32 else x.long()


def to_dense(pattern: Pattern, shape: tuple[int, ...], device: Any) -> Tensor:
    from ..ops.dense import to_dense

    return to_dense(pattern, shape, pattern.tensors[0].device if pattern.tensors else device)


def density(pattern: Pattern, sizes: tuple[int, ...]) -> float:
    return _native.density(tuple(x.cpu() for x in pattern.tensors), (pattern.codes, *sizes))


def to_numpy(x: Tensor) -> Any:
    return x.cpu().numpy()
