"""Modules that remember how they were made, so that `load_model` can make them again."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, Self

from torch import nn

from ..layers.rotary import Rotary


class RotarySettings(NamedTuple):
    """A `Rotary` as a value."""

    rotary_dim: int | None
    base: float
    interleaved: bool


def uncompiled(module: Any) -> Any:
    """What `torch.compile` has wrapped, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def is_setting(name: str, value: Any) -> bool:
    """Whether an attribute is a public number, flag, text or `Rotary`, or a list of such."""
    if isinstance(value, list):
        return all(is_setting(name, x) for x in value)
    plain = value is None or isinstance(value, int | float | str) or type(value) is Rotary
    return plain and name != "training" and not name.startswith("_")


def _snapshot(module: nn.Module, prefix: str = "") -> tuple[dict[str, type], dict[str, Any]]:
    """The class of each part and the value of each setting, by their dotted names."""
    module = uncompiled(module)
    parts, settings = {prefix.rstrip("."): type(module)}, dict[str, Any]()
    for name, x in (vars(module) | module._modules).items():
        if type(x) is Rotary:
            settings[prefix + name] = RotarySettings(x.rotary_dim, x.base, x.interleaved)
        elif isinstance(x, nn.Module):
            inner_parts, inner_settings = _snapshot(x, f"{prefix}{name}.")
            parts |= inner_parts
            settings |= inner_settings
        elif is_setting(name, x):
            settings[prefix + name] = x[:] if isinstance(x, list) else x
    return parts, settings


def _recording(initialise: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialise)
    def wrapper(self: "Recorded", *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        self._as_built = _snapshot(self)

    return wrapper


class Recorded(nn.Module):
    """Remembers what its constructor got, and what that made."""

    built_from: tuple[tuple[Any, ...], dict[str, Any]]
    _as_built: tuple[dict[str, type], dict[str, Any]] | None = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        module = super().__new__(cls)
        module.built_from = arguments, keywords
        return module

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]


def changes_since_built(model: Recorded) -> tuple[list[str], dict[str, Any]]:
    """The parts that were added, removed or given another class, and the settings that changed."""
    parts, settings = now = _snapshot(model)
    first_parts, first_settings = model._as_built or now
    replaced = [x for x in first_parts | parts if x and first_parts.get(x) is not parts.get(x)]
    changed = {}
    for name, value in settings.items():
        path, _, attribute = name.rpartition(".")
        # An attribute that neither the constructor nor the class had is no setting of the model.
        if first_settings.get(name, getattr(parts[path], attribute, value)) != value:
            changed[name] = value
    return replaced, changed
