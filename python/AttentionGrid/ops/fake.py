"""Results and gradients for tensors that hold no values, and whose sizes may be symbols."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..schema import Items, Signature, Trait
from .internals import example_size, has_example
from .tensors import accumulator_dtype


def _has_examples(item: Any) -> bool:
    return all(map(_has_examples, item)) if isinstance(item, tuple | list) else has_example(item)


def _example(item: Any, exact: bool) -> Any:
    """Reading a symbol itself would tie the graph to one size."""
    if isinstance(item, tuple | list):
        return tuple(_example(x, exact) for x in item)
    return example_size(item, exact) if isinstance(item, torch.SymInt) else item


def empty_like(x: Tensor, shape: Items, dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor whose rows lie in the order of those of x, as a result's do."""
    layout = x.shape, x.stride()
    order = _native.memory_order(*_example(layout, _has_examples(layout)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def results(op: Signature, tensors: Items, options: Items) -> Items:
    """The op checks its arguments too, unless a size depends on the values of a tensor."""
    shapes = tuple(None if x is None else x.shape for x in tensors)
    exact = _has_examples((shapes, options))
    described = tuple(
        None if x is None else (str(x.dtype).removeprefix("torch."), _example(x.shape, exact))
        for x in tensors
    )
    found = op.native.infer(described, _example(options, exact), shapes, options, exact)
    return tuple(
        tensors[0].new_empty(shape, dtype=getattr(torch, dtype))
        if like < 0
        else empty_like(tensors[like], shape, getattr(torch, dtype))
        for dtype, shape, like in found
    )


def gradient(op: Signature, tensors: Items, index: int) -> Tensor:
    x = tensors[index]
    dtype = accumulator_dtype(tensors[0].dtype) if op.has(index, Trait.WIDENED) else x.dtype
    return empty_like(x, x.shape, dtype)
