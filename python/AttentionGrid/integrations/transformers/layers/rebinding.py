"""A copy of a layer's `forward` in which some global names mean something else.

The layers of transformers call their kernels by global names. A copy changes those for one model,
and keeps all the rest of each family's own code.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any


def globals_read(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that the body of `function` names, below any decorators."""
    body = inspect.unwrap(function)
    known = getattr(body, "__globals__", {})
    return {x: known[x] for x in body.__code__.co_names if x in known} if known else {}


def rebound(function: Any, names: Mapping[str, Any]) -> Any:
    """`function` with these globals, inside copies of its decorators."""
    scope, closure = function.__globals__, function.__closure__
    attributes = dict(vars(function))
    if (inner := attributes.get("__wrapped__")) is None:
        # With a `__name__`, torch.compile would look the globals up in that module.
        scope = {key: x for key, x in scope.items() if key != "__name__"} | dict(names)
    else:
        cell = CellType(rebound(inner, names))
        closure = tuple(cell if x.cell_contents is inner else x for x in closure)
        attributes["__wrapped__"] = cell.cell_contents
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(attributes)
    return copy
