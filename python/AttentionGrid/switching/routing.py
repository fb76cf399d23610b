"""Which calls of `F.scaled_dot_product_attention` we take."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops import internals
from ..ops.deferral import reason_to_defer
from ..ops.reporting import count_passed_over
from ..ops.sdpa import scaled_dot_product_attention
from ..ops.tensors import Items

_LEAST_WORK = 2**16
"""In multiplications for q·k. Below it, PyTorch is done before our call has got through Python."""


def route(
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
) -> Tensor:
    """Computes the call, or hands it to `pytorch`, which also words the error for a wrong one."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    reason = _reason_to_pass(*arguments)
    if reason is None:
        try:
            out = scaled_dot_product_attention(*arguments, scale, enable_gqa)
        except (TypeError, ValueError) as error:
            reason = f"our kernels refused it ({error})"
        else:
            is_alike = out.is_contiguous() or _follows_query(pytorch, arguments, enable_gqa)
            return out if is_alike else out.contiguous()
    count_passed_over(reason)
    return pytorch(*arguments, scale=scale, enable_gqa=enable_gqa)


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
    queries, keys, width = q_shape[-2], k_shape[-2], q_shape[-1]
    if q.numel() * keys < (1 if dropout else _LEAST_WORK) or v.numel() == 0:
        return "it is too small to gain"
    # Reentrant checkpointing must draw the same dropout mask without a gradient as with one.
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if dropout:
        gains = queries >= 4 and keys >= 4 and 16 * keys >= width
    elif q.dtype.itemsize == 2:
        gains = keys >= 4 and (queries >= 4 or not trains)
    elif keys < 16 or 4 * keys < width or keys * width < 256:
        gains = False
    elif trains or q.dtype is torch.float64:
        is_long = queries >= 32 and keys >= 32 and 4 * queries >= width
        gains = is_long and q.dtype.itemsize * width <= 1024
    else:
        shares_keys = len(q_shape) == len(k_shape) == 4 and q_shape[1] >= 3 * k_shape[1]
        gains = queries >= 16 or (width >= 32 and (queries >= 4 or shares_keys))
    return None if gains else "it has too few queries or keys for the width of its heads"


def _follows_query(pytorch: Callable[..., Tensor], arguments: Items, enable_gqa: bool) -> bool:
    """Whether PyTorch's result would lie in memory as the query does, as ours does. Otherwise it
    would be contiguous, and the caller may rely on that for a `view`."""
    mask, dropout = arguments[3:5]
    if dropout or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        return False
    if internals.is_in_compiler():  # It drops a call whose values are not used.
        return not (pytorch(*arguments, enable_gqa=enable_gqa).is_contiguous())
    return internals.chooses_flash(*arguments, enable_gqa=enable_gqa)
