"""Gives one module a subclass of its class, of the same name, as `parametrize` does.

A class, unlike a hook, can undo its work after any exception, and unlike an attribute it holds no
reference to its module, which would outlive a copy and delay freeing the weights.
"""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from torch.nn.utils import parametrize


def subclass(bases: tuple[Any, ...], members: dict[str, Any], again: Callable[[], Any]) -> Any:
    """Pickle and deepcopy cannot find it by its name, so they call `again` for it."""
    own = bases[0]
    members |= {x: getattr(own, x) for x in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = lambda module, _: (_allocate, (again,), module.__getstate__())
    return type(own)(own.__name__, bases, members)


def _allocate(again: Callable[[], Any]) -> Any:
    return object.__new__(again())


def own_class(module: Any) -> Any:
    """A parametrized module's was made for it alone, and later makes way for its base."""
    return parametrize.type_before_parametrizations(module)


def change_class(module: Any, kind: Any) -> None:
    forward = type(module).forward
    if parametrize.is_parametrized(module):
        type(module).__bases__ = (kind,)
    else:
        module.__class__ = kind
    # A wrapper around `forward`, such as accelerate's, keeps the method that it found.
    for name, x in vars(module).items():
        if isinstance(x, MethodType) and x.__func__ is forward and x.__self__ is module:
            vars(module)[name] = MethodType(kind.forward, module)


def in_place_of(own: Any, wrapper: Any) -> Callable[..., Any]:
    """`wrapper` with a code object of its own, since the compiler keeps few graphs for each."""
    wrapper.__code__ = wrapper.__code__.replace()
    return wraps(own)(wrapper)
