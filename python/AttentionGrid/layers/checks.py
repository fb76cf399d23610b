"""Checks of the tensors and caches that layers get. `owner` is as in `AttentionGrid.checks`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_count, name_of


def refusal(owner: object, name: str, got: object, expected: str) -> ValueError:
    """The error for an argument. A tensor is described by its dtype and shape."""
    got = f"{got.dtype} of shape {list(got.shape)}" if isinstance(got, Tensor) else got
    return ValueError(f"{name_of(owner)}: {name} is {got}; expected {expected}")


def wrong_shape(owner: object, name: str, x: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name_of(owner)}: {name} has shape {list(x.shape)}; expected {expected}")


def check_kind(owner: object, name: str, x: object, kind: type, expected: str) -> None:
    if not isinstance(x, kind):
        raise TypeError(f"{name_of(owner)}: {name} is a {type(x).__name__}; expected {expected}")


def check_tensor(owner: object, name: str, x: Any) -> None:
    check_kind(owner, name, x, Tensor, "a tensor")


def check_tokens(owner: object, name: str, x: Tensor, width: int, axes: str = "B, N") -> None:
    """`x` must have the `axes`, and then one of size `width`."""
    check_tensor(owner, name, x)
    if x.ndim != axes.count(",") + 2 or x.shape[-1] != width:
        raise wrong_shape(owner, name, x, f"[{axes}, {width}]")


def check_flags(owner: object, name: str, flags: Tensor | None, *shape: int) -> None:
    """`flags` must be None, or boolean of this shape."""
    if flags is None:
        return
    if not isinstance(flags, Tensor) or flags.dtype is not torch.bool or flags.shape != shape:
        check_tensor(owner, name, flags)
        raise refusal(owner, name, flags, f"torch.bool of shape {list(shape)}")


def check_sequences(owner: object, x: Tensor, mask: Tensor | None, width: int) -> None:
    """`x` must be [B, N, width], and `mask` None or its flags."""
    if type(x) is not Tensor or x.ndim != 3 or x.shape[2] != width:
        check_tokens(owner, "x", x, width)
    if mask is not None:
        batch, length, _ = x.shape
        check_flags(owner, "mask", mask, batch, length)


def check_pair(owner: object, name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """One size for both axes of an image, or one for each, as a pair."""
    sizes = value if isinstance(value, Sequence) else (value, value)
    if len(sizes) != 2:
        raise refusal(owner, name, repr(value), "an integer or a pair")
    return tuple(check_count(owner, name, size) for size in sizes)


def check_cache(owner: object, cache: Any, kind: type, causal: bool = True) -> None:
    """`cache` must be None, or else of this `kind` and given to a causal layer."""
    if cache is not None and not causal:
        raise ValueError(f"{name_of(owner)}: got a cache; expected causal=True for one")
    if cache is not None and not isinstance(cache, kind):
        raise ValueError(
            f"{name_of(owner)}: got a {type(cache).__name__}; "
            "expected the cache that new_cache() gives"
        )


def check_takes_int8(layer: object) -> None:
    if not getattr(layer, "takes_int8", False):
        raise ValueError(
            f"{name_of(layer)}: got kv_dtype=torch.int8; expected None, since the layer does not "
            "declare takes_int8 = True"
        )
