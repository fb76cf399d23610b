"""The checks of arguments that cannot be left to C++, because they would not get that far."""

from typing import Any

import torch
from torch import Tensor


def require_flags(op: str, **arguments: Any) -> None:
    """Refuses what is true or false only by accident, such as the string "False"."""
    for name, x in arguments.items():
        if not (x is None or isinstance(x, int) or getattr(x, "ndim", None) == 0):
            raise TypeError(f"{op}: {name} must be True or False, got {x!r}")


def require_tensors(op: str, **arguments: Any) -> None:
    """Refuses all but ordinary strided tensors."""
    for name, x in arguments.items():
        require_tensor(op, name, x)


def require_optional_tensors(op: str, **arguments: Any) -> None:
    for name, x in arguments.items():
        if x is not None:
            require_tensor(op, name, x)


def require_one_device(op: str, names: tuple[str, ...], tensors: Any) -> None:
    """One tensor on the meta device sends a call to the rule that only allocates its results."""
    device = tensors[0].device
    for name, x in zip(names, tensors, strict=True):
        if x is not None and x.device != device:
            raise ValueError(f"{op}: {name} must be on {device}, as {names[0]} is, got {x.device}")


def require_tensor(op: str, name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout is not torch.strided:
        got = "a nested tensor" if x.is_nested else x.layout
        raise ValueError(f"{op}: {name} must be a strided tensor, got {got}")
