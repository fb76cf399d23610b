"""The classes that swapped modules get.

A class, unlike a hook, can undo its work after any exception, and unlike an attribute it holds no
reference to its module, which would outlive a copy and delay freeing the weights.
"""

from functools import cache
from typing import Any

from torch import nn

from ..layers.multihead import MultiheadAttention
from .scope import scoped_forward


@cache
def swapped_class(kind: Any, scoped: bool) -> type[nn.Module]:
    """A subclass of `kind` under its name. A subclass of PyTorch's attention module keeps its own
    methods, and its calls to `super().forward` reach ours."""
    if kind is nn.MultiheadAttention:
        return MultiheadAttention
    is_multihead = issubclass(kind, nn.MultiheadAttention)
    needs_ours = is_multihead and not issubclass(kind, MultiheadAttention)

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return _allocate, (kind, scoped), self.__getstate__()

    members = {x: getattr(kind, x) for x in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "_swapped_from": kind}
    if scoped:
        members["forward"] = scoped_forward(kind)
    return type(kind.__name__, (kind, MultiheadAttention) if needs_ours else (kind,), members)


def _allocate(kind: Any, scoped: bool) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(swapped_class(kind, scoped))
