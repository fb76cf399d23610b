"""What the arguments of flash-attn mean in our terms. `op` is the function that an error names."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ... import patterns
from ...ops.attention import attention
from ...patterns import Pattern

Result: TypeAlias = Any
"""The output, or with `return_attn_probs` the triple (output, log-sum-exp, None)."""

_UNBOUNDED = 2**31


def check_axes(op: str, axes: str, **tensors: Tensor) -> None:
    """Each tensor must have the axes named in `axes`; a number there is a size."""
    names = axes.split(", ")
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(x).__name__}")
        if x.ndim != len(names) or any(
            axis.isdigit() and size != int(axis) for axis, size in zip(names, x.shape, strict=True)
        ):
            raise ValueError(f"{op}: {name} must have shape [{axes}], got {list(x.shape)}")


def check_integers(op: str, axes: str, **tensors: Tensor) -> None:
    check_axes(op, axes, **tensors)
    for name, x in tensors.items():
        if x.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{op}: {name} must be int32 or int64, got {x.dtype}")


def check_deterministic(op: str, deterministic: bool, q: Tensor) -> None:
    """Only the backward pass on CUDA can vary, and PyTorch's setting decides whether it does."""
    trains = q.is_cuda and q.requires_grad and torch.is_grad_enabled()
    if deterministic and trains and not torch.are_deterministic_algorithms_enabled():
        raise ValueError(
            f"{op}: deterministic=True on CUDA must come with "
            "torch.use_deterministic_algorithms(True), got it switched off"
        )


def reach(op: str, causal: bool, window_size: Sequence[int]) -> tuple[int, int]:
    """How far a query sees to the left and to the right. A negative size is no bound."""
    if len(window_size) != 2:
        raise ValueError(f"{op}: window_size must be a pair (left, right), got {window_size}")
    left, right = (_UNBOUNDED if size < 0 else size for size in window_size)
    return left, 0 if causal else right


def band(op: str, causal: bool, window_size: Sequence[int]) -> Pattern:
    return patterns.window(*reach(op, causal, window_size))


def logits(softmax_scale: float | None, softcap: float, slopes: Tensor | None) -> dict[str, Any]:
    """Keywords of `attention`. A softcap that is not positive is none."""
    cap = None if softcap <= 0 else softcap
    return {"scale": softmax_scale, "softcap": cap, "alibi_slopes": slopes}


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, with_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`attention` on [B, N, H, D]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not with_lse:
        return attention(q, k, v, pattern, **options).transpose(1, 2), None
    out, lse = attention(q, k, v, pattern, return_lse=True, **options)
    return out.transpose(1, 2), lse
