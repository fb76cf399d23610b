"""Takes the calls of `F.scaled_dot_product_attention` within the `forward` of one module."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from ..integrations.subclasses import in_place_of
from ..ops.internals import enter_mode, function_modes, is_exporting, leave_mode
from ..ops.reporting import count_passed_over
from . import process
from .routing import route


class _Mode(TorchFunctionMode):
    """PyTorch keeps a stack of modes for each thread."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and not process.is_enabled():
            if is_dynamo_compiling() or not _is_recomputed_outside():
                return route(function, *args, **kwargs)
            count_passed_over("it is checkpointed apart from the forward of its module")
        return function(*args, **kwargs)


class _CompiledMode:
    def __enter__(self) -> None:
        enter_mode(_Mode())

    def __exit__(self, *exception: object) -> None:
        leave_mode()


def scoped_forward(kind: type[nn.Module]) -> Callable[..., Any]:
    """`kind.forward` within the mode."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_exporting() or any(type(x) is _Mode for x in function_modes()):
            return kind.forward(self, *args, **kwargs)
        with _CompiledMode() if is_dynamo_compiling() else _Mode():
            return kind.forward(self, *args, **kwargs)

    return in_place_of(kind.forward, forward)


def _is_recomputed_outside() -> bool:
    """Whether a checkpoint began between the nearest scoped `forward` and this call.

    The backward pass will then repeat the call outside the mode, and must find the same kernel.
    A custom autograd function counts as a checkpoint, since libraries build theirs from one.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals is not globals():
        code = frame.f_code
        if frame.f_globals is vars(checkpoint):
            return True
        first = code.co_varnames[0] if code.co_name == "forward" and code.co_argcount else "self"
        if first != "self" and isinstance(frame.f_locals.get(first), FunctionCtx):
            return True
        frame = frame.f_back
    return False
