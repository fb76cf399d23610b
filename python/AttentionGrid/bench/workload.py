"""The inputs of one call, and what is made of them: a timed step, peers and a check."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from AttentionGrid.reference import relative_error

from . import limits
from .case import Case, Layout
from .compare import Peer, Trial

# (batch, head, query, key) -> bool on index tensors that broadcast, as FlexAttention takes it.
Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The inputs -> the output.
Form = Callable[..., Tensor]

# Returns the output and, in training, the gradient of each input.
Step = Callable[[], Sequence[Tensor]]

# What a step returned -> its error.
Check = Callable[[Sequence[Tensor]], float]


def laid_out(x: Tensor, layout: Layout) -> Tensor:
    """A copy of `x`."""
    batch, heads, length, head_dim = x.shape
    if layout == "contiguous":
        return x.clone()
    if layout == "transposed":
        return x.new_empty(batch, heads, head_dim, length).mT.copy_(x)
    whole = x.new_empty(batch, length, 3 if layout == "fused" else 1, heads, head_dim)
    return whole[:, :, 0].transpose(1, 2).copy_(x)


def in_fp32(form: Form) -> Form:
    def converting(*inputs: Tensor) -> Tensor:
        out = form(*(x.float() for x in inputs))
        return out.to(inputs[0].dtype) if out.is_floating_point() else out

    return converting


def step(
    form: Form, inputs: Sequence[Tensor], dout: Tensor | None, parameters: Sequence[Tensor] = ()
) -> Step:
    """It trains if there is a `dout`. The gradients of `parameters` are computed and dropped."""
    if dout is None:
        return lambda: (form(*inputs),)
    inputs = [x.detach().requires_grad_() for x in inputs]
    leaves, count = (*inputs, *parameters), len(inputs)

    def train() -> Sequence[Tensor]:
        out = form(*inputs)
        return out.detach(), *torch.autograd.grad(out, leaves, dout, allow_unused=True)[:count]

    return train


def check(exact: Step, places: Sequence[Any] = ()) -> Check:
    """The largest relative error of the results, each at its place, or infinity if any value is
    not finite. `exact` gives those parts, and runs once."""
    exact = cache(exact)

    def error(results: Sequence[Tensor]) -> float:
        if not all(x.isfinite().all() for x in results):
            return math.inf
        parts = zip(results, places or repeat(...), exact(), strict=False)
        return max((relative_error(x[place], part) for x, place, part in parts), default=0)

    return error


@dataclass(frozen=True)
class Workload:
    case: Case
    inputs: Sequence[Tensor]
    dout: Tensor | None = None  # Given in training.
    visible: Visibility | None = None  # Of softmax attention.
    in_fp32: bool = False  # A step converts its inputs to fp32, and its output back.

    @staticmethod
    def random(case: Case, *sizes: Sequence[int], visible: Visibility | None = None) -> "Workload":
        """Inputs of these sizes, or else q, k and v. The output is like the first."""

        def draw(size: Sequence[int]) -> Tensor:
            x = torch.randn(size, dtype=case.dtype, device=case.device)
            return x if case.layout == "contiguous" else laid_out(x, case.layout)

        inputs = [draw(size) for size in sizes or (case.shape.q, case.shape.kv, case.shape.kv)]
        return Workload(case, inputs, draw(inputs[0].shape) if case.train else None, visible)

    def on(self, *inputs: Tensor) -> "Workload":
        return replace(self, inputs=inputs)

    def step(self, form: Form) -> Step:
        form = in_fp32(form) if self.in_fp32 else form
        form = torch.compile(form, dynamic=False) if self.case.compiled else form
        return step(form, self.inputs, self.dout)

    def peer(self, name: str, form: Form) -> Peer:
        return Peer(name, lambda: self.step(form))

    def peers(self, form: Form, name: str = "pytorch", **flags: bool) -> list[Peer]:
        return self.built_peers(lambda _: form, name, **flags)

    def built_peers(
        self, build: Callable[[torch.dtype], Form], name: str, **flags: bool
    ) -> list[Peer]:
        """A peer, and for 16 bits on the CPU the same between conversions to fp32 and back, which
        is far quicker on a processor that has no 16-bit products. `build` is not timed."""
        case, wide = self.case, replace(self, in_fp32=True)
        peer = Peer(name, lambda: self.step(build(case.dtype)), **flags)
        if case.dtype.itemsize > 2 or case.device == "cuda" or case.compiled:
            return [peer]
        flags = {"on_request": True} | flags
        return [peer, Peer(f"{name} in fp32", lambda: wide.step(build(torch.float32)), **flags)]

    def against(self, formula: Form, places: Sequence[Any] = ()) -> Check:
        """Compares with `formula` in float64, on the part of each input that `places` names."""
        places = places or [...] * len(self.inputs)

        def exact() -> Sequence[Tensor]:
            inputs = [x[place].double() for x, place in zip(self.inputs, places, strict=False)]
            dout = None if self.dout is None else self.dout[places[0]].double()
            return step(formula, inputs, dout)()

        return check(exact, [places[0], *places])

    def one_head_against(self, formula: Form) -> Check:
        return self.against(formula, [self.case.shape.one_head()] * 3)

    def trial(self, ours: Form, peers: Sequence[Peer], error: Check, flops: float) -> Trial:
        """A trial whose limit is the machine's arithmetic."""
        peak = limits.arithmetic(self.case.device, self.case.dtype)
        size = sum(x.nbytes for x in self.inputs)
        return Trial(self.step(ours), peers, error, flops, {"peak": peak}, input_bytes=size)
