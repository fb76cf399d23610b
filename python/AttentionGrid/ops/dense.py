"""A pattern as a boolean tensor."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..patterns import Pattern
from ..patterns import torch_tensors as _torch_tensors  # noqa: F401  (It makes Pattern a pytree.)
from .operator import Operator
from .tensors import Items


class ToDense(Operator):
    """`like` gives the shape, dtype and device of the result."""

    name = "to_dense"
    required = ("like",)
    options = ("SymInt[] pattern",)
    residuals = ("visible",)
    batch_ranks: ClassVar = {"like": 4}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        return (tensors[0].new_empty(tensors[0].shape),)


_to_dense = ToDense()


def to_dense(pattern: Pattern, shape: tuple[int, ...], device: Any) -> Tensor:
    """Whether each of the [B, H, Nq, Nk] pairs is visible."""
    like = torch.empty((), dtype=torch.bool, device=device).expand(shape)
    return _to_dense((like, *pattern.tensors), (pattern.codes,))[0]
