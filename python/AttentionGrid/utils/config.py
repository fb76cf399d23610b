"""Constructor calls and the values of settings, as JSON and back.

A name in a config is only ever looked up among the library's modules and those that the caller
gives. Nothing is imported or evaluated for it.
"""

import dataclasses
import inspect
import json
import sys
import zlib
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..layers.rotary import Rotary
from ..models.recorded import Recorded
from ..rotary_scaling import RotaryScaling

PACKAGE = __name__.partition(".")[0]
USE_INTO = "build the model yourself and pass it as into="
_SCALARS = (type(None), bool, int, float, str)
_DTYPES = {str(x): x for x in vars(torch).values() if type(x) is torch.dtype}


@cache
def library() -> dict[str, type]:
    """The public layers and models, and the classes of their settings, by name."""
    package = sys.modules[PACKAGE]
    found = {name: getattr(package, name) for name in dir(package) if name[0].isupper()}
    kinds = (nn.Module, RotaryScaling)
    return {name: x for name, x in found.items() if inspect.isclass(x) and issubclass(x, kinds)}


def is_storable(x: object) -> bool:
    """Whether `x` is a tensor of ordinary numbers in memory."""
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    return x.layout is torch.strided and not (x.is_meta or x.is_quantized or x.is_nested)


def crc32(x: Tensor, start: int = 0) -> int:
    if not x.numel():
        return start
    return zlib.crc32(x.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, start)


def _name(target: Any) -> dict[str, str]:
    name = getattr(target, "__name__", type(target).__name__)
    return {"library" if library().get(name) is target else "custom": name}


def _call(kind: str, target: Any, arguments: Iterable[Any], keywords: dict[str, Any]) -> Any:
    named = {name: describe(x) for name, x in keywords.items()}
    return {kind: _name(target), "arguments": describe(list(arguments)), "keywords": named}


def _fingerprint(value: Any) -> Any:
    """Enough of an object that JSON cannot hold to tell it from another of its class."""
    if isinstance(value, Number | PurePath | str | bytes):
        return repr(value)
    if is_storable(value):
        return None if value.requires_grad else crc32(value)
    if isinstance(value, dict):
        return describe(dict(value))
    fields = getattr(value, "__dict__", {}).items()
    public = {x: y for x, y in fields if x[0] != "_" and x != "training"}
    return json.loads(json.dumps(public, skipkeys=True, default=lambda x: type(x).__name__))


def describe(value: Any) -> Any:
    """`value` as JSON. What has no such form is noted, and `Builder` refuses it."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, numpy.number | numpy.bool_ | numpy.str_) and not numpy.iscomplexobj(value):
        return float(value) if isinstance(value, numpy.floating) else value.item()
    if isinstance(value, numpy.ndarray):
        return {"array": describe(value.tolist()), "of": value.dtype.str}
    if isinstance(value, list | range):
        return [describe(x) for x in value]
    if isinstance(value, tuple):
        is_named = hasattr(value, "_fields")
        return _call("call", type(value), value, {}) if is_named else {"tuple": describe([*value])}
    if isinstance(value, Enum):
        return _call("call", type(value), [value.value], {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        fields = {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value) if x.init}
        if fields.keys() >= getattr(value, "__dict__", {}).keys():
            return _call("call", type(value), [], fields)
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(describe, value), key=str)}
    if type(value) is dict:
        return {"dict": [describe(list(item)) for item in value.items()]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if type(value) is Rotary:
        scaled = {} if value.scaling is None else {"scaling": value.scaling}
        return _call("call", Rotary, (value.rotary_dim, value.base, value.interleaved), scaled)
    if isinstance(value, Recorded):
        return _call("call", type(value), *value._built_from)
    if type(value) is partial:
        return _call("partial", value.func, value.args, value.keywords)
    has_name = inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)
    if has_name and value.__name__ != "<lambda>":
        return _name(value)
    name = value.__name__ if inspect.isroutine(value) else type(value).__name__
    return {"opaque": name, "fingerprint": _fingerprint(value)}


class Builder:
    """Undoes `describe`.

    Args:
        custom: the classes and functions, beside the library's, that a config may name.
        most_layers: how many layers the config's stacks may have in all.
    """

    def __init__(self, custom: Iterable[Callable[..., Any]], most_layers: int) -> None:
        self.custom, self.layers_left = {x.__name__: x for x in custom}, most_layers

    def __call__(self, config: Any) -> Any:
        match config:
            case list():
                return [self(x) for x in config]
            case {"tuple": list(items)}:
                return tuple(self(items))
            case {"array": items, "of": str(dtype)}:
                return numpy.array(self(items), dtype)
            case {"set": list(items)}:
                return set(self(items))
            case {"dict": list(items)}:
                return dict(self(items))
            case {"opaque": name}:
                raise ValueError(
                    f"it was built from a {name}, which a file cannot describe; {USE_INTO}"
                )
            case {"dtype": str(name)} if name in _DTYPES:
                return _DTYPES[name]
            case {"library": name}:
                if name not in library():
                    raise ValueError(f"it names {name!r}, which this version does not have")
                return library()[name]
            case {"custom": name}:
                if name not in self.custom:
                    raise ValueError(f"it was built from your own {name}; pass custom=[{name}]")
                return self.custom[name]
            case {"partial": target, "arguments": list(arguments), "keywords": dict(keywords)}:
                return partial(self(target), *self(arguments), **self._named(keywords))
            case {"call": target, "arguments": list(arguments), "keywords": dict(keywords)}:
                return self._construct(self(target), self(arguments), self._named(keywords))
            # Only format 2 has these two.
            case {"altered": part}:
                raise ValueError(f"its part {part} was added, removed or replaced; {USE_INTO}")
            case {"changed": call, "settings": dict(settings)}:
                model = self(call)
                for name, value in self._named(settings).items():
                    assign(model, name, value)
                return model
            case dict():
                raise ValueError(f"its config has an entry with the unknown keys {sorted(config)}")
        return config

    def _named(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {name: self(x) for name, x in keywords.items()}

    def _construct(self, target: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        bound = inspect.signature(target).bind(*arguments, **keywords).arguments
        if target in library().values():
            self.layers_left -= bound.get("depth", 0)
        if self.layers_left < 0:
            raise ValueError(f"its config has depth={bound['depth']}, more than its weights fill")
        return target(*arguments, **keywords)


def locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule and its attribute that a dotted name stands for."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def assign(model: nn.Module, name: str, value: Any) -> None:
    """Sets the public attribute with this dotted name, unless the class derives it."""
    part, attribute = locate(model, name)
    member = getattr(type(part), attribute, None)
    if attribute.startswith("_") or inspect.isfunction(member):
        raise ValueError(f"its config changes {name}, which is no setting")
    if not (isinstance(member, property) and member.fset is None):
        setattr(part, attribute, value)
