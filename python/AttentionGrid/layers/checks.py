"""Argument checks that the layers share. `owner` is the layer or cache that an error names."""

import torch
from torch import Tensor


def check_count(owner: object, name: str, value: int, least: int = 1) -> int:
    """`value`, which must be an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(
            f"{type(owner).__name__}: {name} is {value!r}; expected an integer of at least {least}"
        )
    return value


def check_divides(owner: object, name: str, value: int, whole_name: str, whole: int) -> int:
    """`whole / value`, which must be an integer."""
    if check_count(owner, whole_name, whole) % check_count(owner, name, value):
        raise ValueError(
            f"{type(owner).__name__}: {name} is {value}; expected a divisor of {whole_name}={whole}"
        )
    return whole // value


def check_probability(owner: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{type(owner).__name__}: {name} is {value}; expected a value in [0, 1]")
    return value


def check_tokens(owner: object, name: str, x: Tensor, width: int) -> None:
    """`x` must be [B, N, width]."""
    if x.ndim != 3 or x.shape[2] != width:
        raise ValueError(
            f"{type(owner).__name__}: {name} has shape {list(x.shape)}; expected [B, N, {width}]"
        )


def check_flags(owner: object, name: str, flags: Tensor | None, batch: int, length: int) -> None:
    """`flags` must be None or boolean [batch, length]."""
    if flags is not None and (flags.dtype is not torch.bool or flags.shape != (batch, length)):
        raise ValueError(
            f"{type(owner).__name__}: {name} is {flags.dtype} of shape {list(flags.shape)}; "
            f"expected torch.bool of shape [{batch}, {length}]"
        )
