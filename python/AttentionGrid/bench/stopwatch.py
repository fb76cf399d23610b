"""Times the attention function of a transformers model while the model runs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _MarkInBackward(torch.autograd.Function):
    """The identity. It calls `mark` once the gradients of all its results have arrived."""

    @staticmethod
    def forward(ctx: Any, mark: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mark = mark
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.mark()
        return None, *gradients


class Stopwatch:
    """Stands in for `function`, and notes when it starts and ends, forward and backward."""

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        self._function, self._on_cuda = function, device == "cuda"
        self.last_call: list[Tensor] = []  # Its q, k, v and output.
        self._steps: list[list[Any]] = []

    def start_step(self) -> None:
        self._steps.append([])

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Any:
        trains = torch.is_grad_enabled()
        if trains:
            q, k, v = _MarkInBackward.apply(self._mark, q, k, v)
        self._mark()
        out, weights = self._function(module, q, k, v, *args, **kw)
        self._mark()
        self.last_call = [x.detach() for x in (q, k, v, out)]
        return _MarkInBackward.apply(self._mark, out)[0] if trains else out, weights

    def seconds(self) -> float:
        """The median over the steps after the first."""
        if self._on_cuda:
            torch.cuda.synchronize()
        return statistics.median(
            sum(map(self._between, marks[::2], marks[1::2])) for marks in self._steps[1:]
        )

    def _mark(self) -> None:
        mark = torch.cuda.Event(enable_timing=True) if self._on_cuda else time.perf_counter()
        if not isinstance(mark, float):
            mark.record()
        self._steps[-1].append(mark)

    def _between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1e3 if self._on_cuda else end - start)
