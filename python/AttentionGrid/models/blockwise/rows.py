"""Work on each token alone, in chunks, with nothing kept for the backward pass but its inputs.

Checkpointing each chunk would hold every result and gradient twice, as pieces and joined, and the
heap would keep the pieces' memory. Here each piece goes straight into its place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from ...ops.autograd import first_derivative_only
from ...ops.tensors import accumulator_dtype, device_kind
from .policies import call_with


class Rows:
    """A method of `layer` from tensors [1, N, ...] to a tuple of such, `step` rows at a time.

    It remembers the generators and autocast as they are now, so that it can be repeated.
    """

    def __init__(
        self, layer: nn.Module, method: Callable[..., Sequence[Tensor]], step: int, like: Tensor
    ) -> None:
        self.layer, self.method, self.step = layer, method, step
        self.parameters = dict(layer.named_parameters())
        self.device = device = device_kind(like)
        self.autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self.cpu_state, self.gpu_states = torch.get_rng_state(), get_device_states(like)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        length = inputs[0].shape[1]
        results: list[Tensor] = []
        for rows in self._chunks(length):
            pieces = self.method(*(x[rows] for x in inputs))
            results = results or [y.new_empty(1, length, *y.shape[2:]) for y in pieces]
            for result, piece in zip(results, pieces, strict=True):
                result[rows] = piece
        return results

    def run_again(self, parameters: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        with self._as_before():
            return self._with(parameters, lambda: self.run(*inputs))

    def gradients(
        self,
        parameters: Sequence[Tensor],
        inputs: Sequence[Tensor],
        upstream: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """Of the inputs and then the parameters, where they are `needed` and used."""
        count = len(inputs)
        wanted = [index for index, need in enumerate(needed) if need]
        leaves = [x.detach().requires_grad_(needed[count + i]) for i, x in enumerate(parameters)]
        totals: dict[int, Tensor] = {}

        def add_chunk(rows: tuple[slice, slice]) -> None:
            pieces = [x[rows].detach().requires_grad_(needed[i]) for i, x in enumerate(inputs)]
            with torch.enable_grad():
                results = self.method(*pieces)
            pairs = [
                (y, g[rows]) for y, g in zip(results, upstream, strict=True) if y.requires_grad
            ]
            if not pairs:
                return
            ys, gs = zip(*pairs, strict=True)
            sources = [*pieces, *leaves]
            with torch.autocast(self.device, enabled=False):
                found = torch.autograd.grad(ys, [sources[i] for i in wanted], gs, allow_unused=True)
            for index, gradient in zip(wanted, found, strict=True):
                if gradient is None:
                    continue
                if index < count:
                    if index not in totals:
                        totals[index] = inputs[index].new_empty(inputs[index].shape)
                    totals[index][rows] = gradient
                elif index in totals:
                    totals[index] += gradient
                else:
                    totals[index] = gradient.to(accumulator_dtype(gradient.dtype), copy=True)

        with self._as_before():
            self._with(leaves, lambda: [*map(add_chunk, self._chunks(inputs[0].shape[1]))])
        return [totals.get(index) for index in range(len(needed))]

    def _chunks(self, length: int) -> Iterator[tuple[slice, slice]]:
        return ((slice(None), slice(i, i + self.step)) for i in range(0, length, self.step))

    def _with(self, parameters: Sequence[Tensor], work: Callable[[], Any]) -> Any:
        return call_with(self.layer, dict(zip(self.parameters, parameters, strict=True)), work)

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(self.gpu_states[0]),
            torch.autocast(self.device, *self.autocast, cache_enabled=False),
        ):
            torch.set_rng_state(self.cpu_state)
            set_device_states(*self.gpu_states, device_type=self.device)
            yield


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Rows, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rows, ctx.count = rows, len(tensors) - len(rows.parameters)
        ctx.save_for_backward(*tensors)
        return tuple(rows.run(*tensors[: ctx.count]))

    @staticmethod
    @first_derivative_only("the blockwise block")
    def backward(ctx: Any, saved: tuple[Any, ...], *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parameters = saved[: ctx.count], saved[ctx.count :]
        return None, *ctx.rows.gradients(parameters, inputs, upstream, ctx.needs_input_grad[1:])


def in_chunks(rows: Rows, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`rows.run(*inputs)`, differentiably."""
    return _InChunks.apply(rows, *inputs, *rows.parameters.values())
