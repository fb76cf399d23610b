"""A pattern holds the arrays of any framework that has registered itself here.

The package of that framework does so, and makes `Pattern` a pytree there, when it is imported.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from jax import Array
    from torch import Tensor

AnyArray: TypeAlias = "Tensor | Array"


class Framework(NamedTuple):
    array: type
    convert: Callable[[Any, bool], Any]
    """To booleans if the flag is set, and else to int32 or int64. None unless it holds either."""
    to_dense: Callable[..., Any]
    density: Callable[..., float]
    to_numpy: Callable[[Any], Any]


_registered: dict[str, Framework] = {}
# A pattern may be the first thing that a program asks for, so these are loaded on demand.
_PACKAGES = {"torch": ("Tensor", "AttentionGrid.ops"), "jax": ("Array", "AttentionGrid.jax")}


def register(name: str, framework: Framework) -> None:
    _registered[name] = framework


def load(name: str) -> None:
    if name not in _registered:
        import_module(_PACKAGES[name][1])


def framework_of(x: Any) -> Any:
    """None for anything but a tensor or an array."""
    for framework in _registered.values():
        if isinstance(x, framework.array):
            return framework
    for name, (array, _) in _PACKAGES.items():
        if name in sys.modules and isinstance(x, getattr(sys.modules[name], array)):
            load(name)
            return _registered[name]
    return None


def framework_for(tensors: tuple[Any, ...]) -> Any:
    """That of a pattern's tensors. With none it is PyTorch, unless only JAX is in use."""
    if tensors:
        return framework_of(tensors[0])
    name = "jax" if "jax" in _registered and "torch" not in sys.modules else "torch"
    load(name)
    return _registered[name]
