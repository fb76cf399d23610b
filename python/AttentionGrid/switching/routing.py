"""Which calls of `F.scaled_dot_product_attention` we take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import internals
from ..ops.deferral import reason_to_defer
from ..ops.reporting import count_passed_over
from ..ops.sdpa import scaled_dot_product_attention
from ..ops.tensors import Items

_FEW_ELEMENTS = 2**11
"""Of k, with at least 16 x 16 for each head. Up to it, handing a call back to PyTorch costs more
than its kernel could save."""

_LEAST_COMPILED_WORK = 2**16
"""In multiplications for q·k. A graph calls PyTorch's kernel directly, and ours through Python."""


def route(pytorch: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Computes the call, or hands it to `pytorch`, which also words the error for a wrong one."""
    found = _try(pytorch, *args, **kwargs)
    if type(found) is not str:
        return found
    count_passed_over(found)
    return pytorch(*args, **kwargs)


def _try(
    pytorch: Callable[..., Tensor],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The output, or the reason for leaving the call to PyTorch."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if reason := _reason_to_pass(*arguments):
        return reason
    try:
        out = scaled_dot_product_attention(*arguments, scale, enable_gqa)
    except (TypeError, ValueError) as error:
        return f"our kernels refused it ({error})"
    is_alike = out.is_contiguous() or _follows_query(pytorch, arguments, enable_gqa)
    return out if is_alike else out.contiguous()


def _reason_to_pass(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> str | None:
    """The shapes come first, since the time of the other tests shows only in a small call."""
    if not internals.are_ordinary((q, k, v) if mask is None else (q, k, v, mask)):
        return "an input is nested, sparse, of a subclass or under a torch.func transform"
    if q.is_cpu and (reason := _reason_from_shape(q, k, v, dropout)):
        return reason
    is_usual = mask is None or (
        not causal and mask.ndim >= 2 and mask.dtype in (torch.bool, torch.float32, q.dtype)
    )
    return reason_to_defer(q) if is_usual else "PyTorch may refuse its mask"


def _reason_from_shape(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> str | None:
    """The limits are from timings of random shapes, which benchmarks/routing.py repeats."""
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) < 2 or len(k_shape) < 2:
        return "an input has too few axes"
    keys, width, elements = k_shape[-2], q_shape[-1], k.numel()
    work = q.numel() * keys
    if work == 0 or elements == 0 or v.numel() == 0:
        return "it is empty"
    if not dropout and work < _LEAST_COMPILED_WORK and internals.is_in_compiler():
        return "it is too small to gain in a graph"
    rows, size = q_shape[-2], q.dtype.itemsize
    if len(q_shape) == len(k_shape) == 4:
        rows *= q_shape[1] // k_shape[1] or 1  # The heads that share keys go through them together.
    # Reentrant checkpointing must draw the same dropout mask without a gradient as with one.
    if dropout:
        gains = rows >= 4 and keys >= 4 and 16 * keys >= width
    elif torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        fills_tiles = rows >= 8 and rows * width >= 128 and 32 * min(rows, keys) >= width
        gains = rows >= 2 if size == 2 else fills_tiles and size * width <= 1024
    elif size == 2:
        gains = True
    elif keys < 2 or 64 * keys < width:
        gains = False
    else:
        is_wide_row = rows == 1 and width > 128 and keys < 2048
        gains = (rows * width >= 64 or keys < 128) and not is_wide_row
    if gains or elements * max(keys, 16) * max(width, 16) <= _FEW_ELEMENTS * keys * width:
        return None
    return "it has too few queries or keys for the width of its heads"


def _follows_query(pytorch: Callable[..., Tensor], arguments: Items, enable_gqa: bool) -> bool:
    """Whether PyTorch's result would lie in memory as the query does, as ours does. Otherwise it
    would be contiguous, and the caller may rely on that for a `view`."""
    mask, dropout = arguments[3:5]
    if dropout or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        return False
    if internals.is_in_compiler():  # It drops a call whose values are not used.
        return not (pytorch(*arguments, enable_gqa=enable_gqa).is_contiguous())
    return internals.chooses_flash(*arguments, enable_gqa=enable_gqa)
