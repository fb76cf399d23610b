"""Argument checks that the layers share. `owner` is what an error names: an object, or a name."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor


def _name(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__


def check_count(owner: object, name: str, value: int, least: int = 1) -> int:
    """`value` as an int. It must be an integer, Python's or NumPy's, of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral) or value < least:
        raise ValueError(
            f"{_name(owner)}: {name} is {value!r}; expected an integer of at least {least}"
        )
    return int(value)


def check_divides(owner: object, name: str, value: int, whole_name: str, whole: int) -> int:
    """`whole / value`, which must be an integer."""
    share, rest = divmod(check_count(owner, whole_name, whole), check_count(owner, name, value))
    if rest:
        raise ValueError(
            f"{_name(owner)}: {name} is {value}; expected a divisor of {whole_name}={whole}"
        )
    return share


def check_probability(owner: object, name: str, value: float) -> float:
    if not (isinstance(value, float | Real) and 0 <= value <= 1):
        raise ValueError(f"{_name(owner)}: {name} is {value!r}; expected a value in [0, 1]")
    return float(value)


def check_switch(owner: object, name: str, value: bool) -> bool:
    if value not in (False, True):
        raise ValueError(f"{_name(owner)}: {name} is {value!r}; expected True or False")
    return bool(value)


def check_tensor(owner: object, name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{_name(owner)}: {name} is a {type(x).__name__}; expected a tensor")


def check_tokens(owner: object, name: str, x: Tensor, width: int, axes: str = "B, N") -> None:
    """`x` must have the `axes`, and then one of size `width`."""
    check_tensor(owner, name, x)
    if x.ndim != axes.count(",") + 2 or x.shape[-1] != width:
        raise ValueError(
            f"{_name(owner)}: {name} has shape {list(x.shape)}; expected [{axes}, {width}]"
        )


def check_flags(owner: object, name: str, flags: Tensor | None, *shape: int) -> None:
    """`flags` must be None, or boolean of this shape."""
    if flags is None:
        return
    check_tensor(owner, name, flags)
    if flags.dtype is not torch.bool or flags.shape != shape:
        raise ValueError(
            f"{_name(owner)}: {name} is {flags.dtype} of shape {list(flags.shape)}; "
            f"expected torch.bool of shape {list(shape)}"
        )


def check_sequences(owner: object, x: Tensor, mask: Tensor | None, width: int) -> None:
    """`x` must be [B, N, width], and `mask` None or its flags."""
    check_tokens(owner, "x", x, width)
    check_flags(owner, "mask", mask, x.shape[0], x.shape[1])


def check_cache(owner: object, cache: Any, *kinds: type, causal: bool = True) -> None:
    """`cache` must be None, or else one of the `kinds` and given to a causal layer."""
    if cache is not None and not causal:
        raise ValueError(f"{_name(owner)}: got a cache; expected causal=True for one")
    if cache is not None and not isinstance(cache, kinds):
        raise ValueError(
            f"{_name(owner)}: got a {type(cache).__name__}; "
            "expected the cache that new_cache() gives"
        )
