"""The arguments that built a model, as JSON and back.

A name in a recipe is only ever looked up among the library's modules and those that the caller
gives. Nothing is imported or evaluated for it.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import nn

from ..layers.rotary import Rotary
from ..models.recorded import Recorded, RotarySettings, changes_since_built, is_setting

_PACKAGE = __name__.partition(".")[0]
_DTYPES = {str(x): x for x in (torch.float32, torch.float64, torch.bfloat16, torch.float16)}


@cache
def _library() -> dict[str, type]:
    """The public layers and models, by name."""
    package = sys.modules[_PACKAGE]
    homes: dict[str, str] = package._HOMES
    names = [name for name, home in homes.items() if home.startswith(("layers", "models"))]
    found = {name: getattr(package, name) for name in names}
    return {name: x for name, x in found.items() if inspect.isclass(x) and issubclass(x, nn.Module)}


def _name(target: Any) -> dict[str, str]:
    name = getattr(target, "__name__", type(target).__name__)
    return {"library" if _library().get(name) is target else "custom": name}


def _call(kind: str, target: Any, arguments: Iterable[Any], keywords: dict[str, Any]) -> Any:
    named = {name: describe(x) for name, x in keywords.items()}
    return {kind: _name(target), "arguments": describe(list(arguments)), "keywords": named}


def _describe_model(model: Recorded) -> Any:
    recipe = _call("call", type(model), *model.built_from)
    replaced, settings = changes_since_built(model)
    if replaced:
        return {"altered": replaced[0]}
    if settings:
        return {"changed": recipe, "settings": {x: describe(y) for x, y in settings.items()}}
    return recipe


def describe(value: Any) -> Any:
    """`value` as JSON. What has no such form is noted, and `Builder` refuses it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, numpy.generic):
        return describe(value.item())
    if type(value) in (Rotary, RotarySettings):
        return _call("call", Rotary, (value.rotary_dim, value.base, value.interleaved), {})
    if isinstance(value, list | tuple | range):
        return [describe(x) for x in value]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if isinstance(value, Recorded):
        return _describe_model(value)
    if type(value) is partial:
        return _call("partial", value.func, value.args, value.keywords)
    if inspect.isclass(value) or (inspect.isfunction(value) and value.__name__ != "<lambda>"):
        return _name(value)
    return {"opaque": getattr(value, "__name__", type(value).__name__)}


def _with_settings(model: nn.Module, settings: dict[str, Any]) -> nn.Module:
    for name, value in settings.items():
        path, _, attribute = name.rpartition(".")
        part = model.get_submodule(path)
        if not (is_setting(attribute, getattr(part, attribute)) and is_setting(attribute, value)):
            raise ValueError(f"its config changes {name}, which is no setting")
        setattr(part, attribute, value)
    return model


class Builder:
    """Undoes `describe`.

    Args:
        custom: the classes and functions, beside the library's, that a recipe may name.
        most_layers: how many layers the recipe's stacks may have in all.
    """

    def __init__(self, custom: Iterable[Callable[..., Any]], most_layers: int) -> None:
        self.library, self.custom = _library(), {x.__name__: x for x in custom}
        self.layers_left = most_layers

    def __call__(self, recipe: Any) -> Any:
        match recipe:
            case list():
                return [self(x) for x in recipe]
            case {"opaque": name}:
                raise ValueError(
                    f"it was built from a {name}, which a file cannot describe; "
                    "build the model yourself and pass it as into="
                )
            case {"altered": part}:
                raise ValueError(
                    f"its part {part} was added, removed or replaced after it was built, which a "
                    "file cannot describe; build the model yourself and pass it as into="
                )
            case {"changed": model, "settings": dict(settings)}:
                return _with_settings(self(model), self._named(settings))
            case {"dtype": str(name)} if name in _DTYPES:
                return _DTYPES[name]
            case {"library": name}:
                if name not in self.library:
                    raise ValueError(f"it names {name!r}, which this version does not have")
                return self.library[name]
            case {"custom": name}:
                if name not in self.custom:
                    raise ValueError(f"it was built from your own {name}; pass custom=[{name}]")
                return self.custom[name]
            case {"partial": target, "arguments": list(arguments), "keywords": dict(keywords)}:
                return partial(self(target), *self(arguments), **self._named(keywords))
            case {"call": target, "arguments": list(arguments), "keywords": dict(keywords)}:
                return self._construct(self(target), self(arguments), self._named(keywords))
            case dict():
                raise ValueError(f"its config has an entry with the unknown keys {sorted(recipe)}")
        return recipe

    def _named(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {name: self(x) for name, x in keywords.items()}

    def _construct(self, target: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        bound = inspect.signature(target).bind(*arguments, **keywords).arguments
        if target in self.library.values():
            self.layers_left -= bound.get("depth", 0)
        if self.layers_left < 0:
            raise ValueError(f"its config has depth={bound['depth']}, more than its weights fill")
        return target(*arguments, **keywords)
