"""The calls that PyTorch's dispatcher could not take to our kernels as they are."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ..schema import Items
from . import distributed_tensors, jagged, onnx_formulas
from .internals import is_exporting_to_onnx

if TYPE_CHECKING:
    from .operator import Operator


def adapter_for(op: "Operator", tensors: Items) -> Callable[..., Sequence[Tensor]] | None:
    """What replaces `Operator.apply`, if anything. Classes go by name, which imports nothing."""
    for x in tensors:
        kind = type(x).__name__
        if kind == "DTensor":
            return distributed_tensors.apply
        if kind == "NestedTensor" and op.name == "attention":
            return jagged.apply
    return onnx_formulas.apply if is_exporting_to_onnx() else None
