"""Checks of the tensors and caches that layers get. `owner` is as in `AttentionGrid.checks`."""

from typing import Any

import torch
from torch import Tensor

from ..checks import name_of


def check_tensor(owner: object, name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name_of(owner)}: {name} is a {type(x).__name__}; expected a tensor")


def check_tokens(owner: object, name: str, x: Tensor, width: int, axes: str = "B, N") -> None:
    """`x` must have the `axes`, and then one of size `width`."""
    check_tensor(owner, name, x)
    if x.ndim != axes.count(",") + 2 or x.shape[-1] != width:
        raise ValueError(
            f"{name_of(owner)}: {name} has shape {list(x.shape)}; expected [{axes}, {width}]"
        )


def check_flags(owner: object, name: str, flags: Tensor | None, *shape: int) -> None:
    """`flags` must be None, or boolean of this shape."""
    if flags is None:
        return
    check_tensor(owner, name, flags)
    if flags.dtype is not torch.bool or flags.shape != shape:
        raise ValueError(
            f"{name_of(owner)}: {name} is {flags.dtype} of shape {list(flags.shape)}; "
            f"expected torch.bool of shape {list(shape)}"
        )


def check_sequences(owner: object, x: Tensor, mask: Tensor | None, width: int) -> None:
    """`x` must be [B, N, width], and `mask` None or its flags."""
    if type(x) is not Tensor or x.ndim != 3 or x.shape[2] != width:
        check_tokens(owner, "x", x, width)
    if mask is not None:
        batch, length, _ = x.shape
        check_flags(owner, "mask", mask, batch, length)


def check_cache(owner: object, cache: Any, *kinds: type, causal: bool = True) -> None:
    """`cache` must be None, or else one of the `kinds` and given to a causal layer."""
    if cache is not None and not causal:
        raise ValueError(f"{name_of(owner)}: got a cache; expected causal=True for one")
    if cache is not None and not isinstance(cache, kinds):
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
