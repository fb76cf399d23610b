"""The names that the package offers to users, found from its `__all__` lists."""

import inspect
import runpy
from functools import cache
from importlib import import_module
from pathlib import Path

import AttentionGrid
from AttentionGrid import _native

MODULES = (
    "AttentionGrid",
    "AttentionGrid.patterns",
    "AttentionGrid.utils",
    "AttentionGrid.distributed",
    "AttentionGrid.jax",
    "AttentionGrid.jax.blockwise",
    "AttentionGrid.integrations.fla",
    "AttentionGrid.integrations.flash_attn",
    "AttentionGrid.integrations.flash_attn.bert_padding",
    "AttentionGrid.integrations.flash_attn.layers.rotary",
    "AttentionGrid.integrations.natten",
    "AttentionGrid.integrations.transformers",
)


@cache
def public_names():
    """Each function and class, by its first dotted name. Modules and constants are left out."""
    found = {}
    stubs = runpy.run_path(str(Path(AttentionGrid.__file__).with_name("_native.pyi")))
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if value is getattr(_native, name, None):  # The reference shows the stub's docstring.
                value = stubs.get(name)
            if callable(value) and not any(value is other for other in found.values()):
                found[f"{module.__name__}.{name}"] = value
    return found


def _is_ours(cls):
    return cls.__module__.startswith("AttentionGrid")


def public_members(cls):
    """The public methods and properties that our own classes give to `cls`.

    An override without a docstring counts as the method that it overrides. Overrides of a
    framework's hooks, such as `extra_repr`, are left out, except for the call itself.
    """
    members = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for name, value in vars(base).items():
            is_hook = any(name in vars(x) for x in cls.__mro__ if not _is_ours(x))
            if name not in ("forward", "__call__") and (name.startswith("_") or is_hook):
                continue
            value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            if inspect.isfunction(value) and (value.__doc__ or name not in members):
                members[name] = value
    return members
