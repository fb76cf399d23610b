"""The dtype rules that all operators share."""

from typing import Any

import torch
from torch import Tensor

from ..schema import Items as Items
from .internals import is_lazy, is_wrapped

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums over `dtype` are kept."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def as_stored(op: str, name: str, x: Any) -> Any:
    """`x` with its values in its memory, for code that reads them without PyTorch's dispatcher."""
    if not isinstance(x, Tensor):
        return x
    if is_wrapped(x):
        raise TypeError(
            f"{op}: {name} must be an ordinary tensor, got a {type(x).__name__} that wraps another"
        )
    return x.clone() if is_lazy(x) else x


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Converts a floating-point tensor, and leaves anything else for the op to accept or refuse."""
    convertible = (
        x is not None and isinstance(x, Tensor) and x.dtype is not dtype and x.is_floating_point()
    )
    return x.to(dtype) if convertible else x


def device_kind(x: Tensor) -> str:
    """Whose autocast and sizes apply to `x`. The meta device has none of its own."""
    return "cuda" if x.is_cuda else "cpu"


def autocast(x: Any) -> Any:
    """`x` as autocast would hand it to a matrix product."""
    if not isinstance(x, Tensor) or x.dtype is torch.float64:
        return x
    device = device_kind(x)
    return cast(x, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def draw_seed(device: torch.device) -> Tensor:
    """A dropout seed from the device's generator, which checkpointing and compilers can replay."""
    return torch.randint(2**62, (1,), device=device)
