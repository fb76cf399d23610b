"""Modules that remember how they were made, so that `load_model` can make them again."""

from copy import copy
from dataclasses import is_dataclass
from functools import partial
from typing import Any, Self

from numpy import ndarray
from torch import nn


def _copied(value: Any) -> Any:
    """With containers of its own, which the caller cannot change later."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(x) for key, x in value.items()}
    if type(value) is partial:
        return partial(value.func, *_copied(value.args), **_copied(value.keywords))
    is_record = is_dataclass(value) and not isinstance(value, nn.Module)
    return copy(value) if is_record or type(value) is ndarray else value


class Recorded(nn.Module):
    """Remembers what its constructor got."""

    _built_from: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        module = super().__new__(cls)
        module._built_from = _copied((arguments, keywords))
        return module
