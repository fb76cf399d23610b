"""Checks and converts the flags or ids [B, N, H] that come with tokens [B, N, H, D]."""

import torch
from torch import Tensor

from .checks import require_one_device, require_optional_tensors, require_tensors
from .internals import is_observed


def check_labels(op: str, name: str, labels: Tensor | None, of: str, tokens: Tensor) -> Tensor:
    """`labels`, which must be [B, N, H] for the `tokens` [B, N, H, D] that are called `of`."""
    require_tensors(op, **{of: tokens})
    require_optional_tensors(op, **{name: labels})
    if labels is None or tokens.ndim != 4 or labels.shape != tokens.shape[:3]:
        got = "is None" if labels is None else f"has shape {list(labels.shape)}"
        raise ValueError(
            f"{op}: {name} {got} for {of} of shape {list(tokens.shape)}; "
            "expected [B, N, H] for [B, N, H, D]"
        )
    require_one_device(op, (of, name), (tokens, labels))
    return labels


def as_ids(op: str, name: str, x: Tensor) -> Tensor:
    """int32 or int64 for whole numbers of any dtype."""
    _check_dtype(op, name, x)
    if x.dtype is torch.int32:
        return x
    ids = x.long()
    if x.is_floating_point():
        _check_values(op, name, x, ids, "whole numbers")
    return ids


def as_flags(op: str, name: str, x: Tensor) -> Tensor:
    """Booleans for zeros and ones of any dtype."""
    _check_dtype(op, name, x)
    flags = x.bool()
    if x.dtype is not torch.bool:
        _check_values(op, name, x, flags, "only 0 and 1")
    return flags


def _check_dtype(op: str, name: str, x: Tensor) -> None:
    require_tensors(op, **{name: x})
    if x.is_complex() or (x.is_floating_point() and x.itemsize == 1):
        raise ValueError(f"{op}: {name} is {x.dtype}; expected booleans, integers or wider floats")


def _check_values(op: str, name: str, x: Tensor, converted: Tensor, expected: str) -> None:
    """Only where the values are at hand: not on a device, and not while tracing or mapping."""
    if x.is_cpu and not is_observed() and len(wrong := x[x != converted]) > 0:
        raise ValueError(f"{op}: {name} holds {wrong[0].item()}; expected {expected}")
