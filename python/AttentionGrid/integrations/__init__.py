"""Adapters for other libraries. Each submodule imports its library when it is first used."""

from importlib import import_module
from types import ModuleType

_SUBMODULES = ("fla", "flash_attn", "natten", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
