"""Finds the modules whose own code may call `F.scaled_dot_product_attention`.

Watching for the call costs a microsecond for every operator, so only these modules are watched. The
search follows names from `forward`, through whatever function, object or table they may stand for.
It stops at other modules, which are searched in their turn.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

_PACKAGE = __name__.partition(".")[0]
# None of these calls it on behalf of a model, but for nn.MultiheadAttention, which is replaced.
_UNSEARCHED = {"torch", "numpy", _PACKAGE, *sys.stdlib_module_names} - {"__main__"}
_DATA = (type(None), bool, int, float, str, bytes, Tensor, nn.Module)
_TABLES = (dict, list, tuple)
_BOOKKEEPING = frozenset(vars(nn.Module()))
# The attention interface of transformers, which is switched by name.
_NOT_FOLLOWED = _BOOKKEEPING | {"ALL_ATTENTION_FUNCTIONS", "__init__"}


def callers(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Those of `modules` that may. Most repeat another, and are not searched again."""
    known: dict[Any, bool] = {}
    for module in modules:
        held = (x for name, x in vars(module).items() if name not in _BOOKKEEPING)
        key = (type(module), *(id(x) for x in held if not isinstance(x, _DATA)))
        if key not in known:
            known[key] = _may_call(module)
        if known[key]:
            yield module


def _may_call(module: nn.Module) -> bool:
    """Any name that has been read may be an attribute of any object that has been reached."""
    names, namespaces = {"forward", "__call__"}, _namespaces(module)
    seen: dict[int, Any] = {}
    found = _look_up(names, namespaces)
    while found:
        x = found.pop()
        if x is F.scaled_dot_product_attention:
            return True
        if isinstance(x, _DATA) or id(x) in seen:
            continue
        seen[id(x)] = x
        found += _contents(x)
        if isinstance(x, FunctionType):
            read = _names(x.__code__) - _NOT_FOLLOWED if _is_searched(x) else set()
            if "scaled_dot_product_attention" in read:
                return True
            found += _look_up(read, [x.__globals__, sys.modules])  # It may import by itself.
            found += _look_up(read - names, namespaces)
            names |= read
        elif not (isinstance(x, type) and issubclass(x, nn.Module)):
            namespaces += (added := _namespaces(x))
            found += _look_up(names, added)
    return False


def _is_searched(x: Any) -> bool:
    origin = x.__globals__.get("__name__") if isinstance(x, FunctionType) else x.__module__
    return str(origin).partition(".")[0] not in _UNSEARCHED


def _namespaces(x: Any) -> list[Any]:
    if isinstance(x, ModuleType):
        return [] if x.__name__.partition(".")[0] in _UNSEARCHED else [vars(x)]
    classes = (x if isinstance(x, type) else type(x)).__mro__
    spaces = [vars(kind) for kind in classes if _is_searched(kind)]
    return [*spaces, vars(x)] if spaces and type(x).__dictoffset__ else spaces


def _look_up(names: set[str], namespaces: list[Any]) -> list[Any]:
    return [space[name] for space in namespaces for name in names if name in space]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if type(x) is CodeType))


def _contents(x: Any) -> list[Any]:
    """What `x` holds under no name."""
    if isinstance(x, _TABLES):
        return list(dict.values(x) if isinstance(x, dict) else x)
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, staticmethod | classmethod):
        return [x.__func__]
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if not isinstance(x, FunctionType):
        return []
    held = [x.__defaults__, x.__kwdefaults__]
    for cell in x.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            held.append(cell.cell_contents)
    return held
