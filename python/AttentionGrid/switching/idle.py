"""Warns if the first run of a swapped model reaches none of our kernels."""

import warnings
from threading import RLock
from typing import Any

import torch
from torch import nn

from ..ops.reporting import Report

_lock = RLock()
_runs: dict[int, Report] = {}
"""By the id of the model, so that its hooks hold nothing that a copy would share."""


def warn_if_idle(model: nn.Module) -> None:
    """The hooks take themselves off after the first run that ends."""
    if _begin not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_begin)
        model.register_forward_hook(_end, always_call=True)


def _is_recorded() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _begin(model: nn.Module, arguments: Any) -> None:
    if _is_recorded():
        return
    with _lock:
        if id(model) not in _runs and _end in model._forward_hooks.values():
            _runs[id(model)] = Report().__enter__()


def _end(model: nn.Module, arguments: Any, result: Any) -> None:
    if _is_recorded():
        return
    with _lock:
        if (run := _runs.pop(id(model), None)) is None:
            return
        run.__exit__()
        if result is None:  # It raised.
            return
        for hooks in (model._forward_pre_hooks, model._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_begin, _end)]:
                del hooks[key]
                model._forward_hooks_always_called.pop(key, None)
    if not run.calls:
        warnings.warn(
            f"swap_attention: {type(model).__name__} ran on none of our kernels. {_explain(run)}",
            stacklevel=5,
        )


def _explain(run: Report) -> str:
    if run.passed_over:
        return f"Its attention stayed with PyTorch, because {'; '.join(run.passed_over)}"
    return (
        "No call of F.scaled_dot_product_attention, nn.MultiheadAttention or the attention "
        "interface of transformers was seen in it, so it may compute attention by its own formula"
    )
