"""The checks of arguments that cannot be left to C++, because they would not get that far."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..patterns import Pattern

_P = ParamSpec("_P")
_R = TypeVar("_R")


def in_own_words(**names: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """For a function that leaves checks to the ops which it calls: their errors get its name, and
    for each `inner="outer"` the name that it has for that argument."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except (TypeError, ValueError) as error:
                error.args = (_reworded(str(error), function.__name__, names),)
                raise

        return call

    return decorate


def require_flags(op: str, **arguments: Any) -> None:
    """Refuses what is true or false only by accident, such as the string "False"."""
    for name, x in arguments.items():
        if not (x is None or isinstance(x, int) or getattr(x, "ndim", None) == 0):
            raise TypeError(f"{op}: {name} must be True or False, got {x!r}")


def require_tensors(op: str, **arguments: Any) -> None:
    """Refuses all but ordinary strided tensors."""
    for name, x in arguments.items():
        _require_tensor(op, name, x)


def require_optional_tensors(op: str, **arguments: Any) -> None:
    for name, x in arguments.items():
        if x is not None:
            _require_tensor(op, name, x)


def require_operands(op: str, names: tuple[str, ...], required: int, tensors: Any) -> None:
    """Refuses what PyTorch's dispatcher would refuse in its own words."""
    for index, (name, x) in enumerate(_named(names, tensors)):
        if x is not None or index < required:
            _require_tensor(op, name, x)


def require_one_device(op: str, names: tuple[str, ...], tensors: Any) -> None:
    """One tensor on the meta device sends a call to the rule that only allocates its results."""
    device = tensors[0].device
    for name, x in _named(names, tensors):
        if x is not None and x.device != device:
            raise ValueError(f"{op}: {name} must be on {device}, as {names[0]} is, got {x.device}")


def require_pattern(op: str, pattern: Any) -> None:
    if not isinstance(pattern, Pattern):
        hint = " (patterns.from_mask takes a tensor)" if isinstance(pattern, Tensor) else ""
        raise TypeError(
            f"{op}: pattern must come from AttentionGrid.patterns, "
            f"got {type(pattern).__name__}{hint}"
        )


def name_bad_input(function: Callable[..., None], tensors: Any, options: Any) -> None:
    """For when results could not be allocated: raises the C++ function's error, if it finds one in
    the inputs before it misses the results."""
    try:
        function(tensors, options, (None, None))
    except (TypeError, ValueError) as error:
        if not str(error).endswith("must be a tensor, got none"):
            raise error from None


def _reworded(message: str, op: str, names: dict[str, str]) -> str:
    found = re.fullmatch(r"\w+: (.*?)(, got .*)?", message, re.DOTALL)
    if found is None:
        return message
    complaint = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), found[1])
    return f"{op}: {complaint}{found[2] or ''}"


def _named(names: tuple[str, ...], tensors: Any) -> Iterable[tuple[str, Any]]:
    further = ("each tensor of the pattern",) * (len(tensors) - len(names))
    return zip(names + further, tensors, strict=False)


def _require_tensor(op: str, name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout is not torch.strided:
        got = "a nested tensor" if x.is_nested else x.layout
        raise ValueError(f"{op}: {name} must be a strided tensor, got {got}")
