"""Forward-mode and second derivatives, beside SDPA's math back end, which alone has them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, func
from torch.nn.attention import SDPBackend

import AttentionGrid as ag
from AttentionGrid import reference

from .. import softmax
from ..case import FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..peers import sdpa
from ..workload import Form, Workload, check
from . import memory

# How many products our kernels take for each score tile.
PRODUCTS = {"jvp": 7, "hvp": 32, "double-backward": 32}


def _derivative(kind: str, form: Form, *inputs: Tensor) -> Sequence[Tensor]:
    """Of q, k and v, followed by a direction for each."""
    point, direction = inputs[:3], inputs[3:]

    def loss(*qkv: Tensor) -> Tensor:
        return form(*qkv).square().sum()

    if kind == "jvp":
        return func.jvp(form, point, direction)[1:]
    if kind == "hvp":  # Forward mode over reverse mode.
        return func.jvp(func.grad(loss, (0, 1, 2)), point, direction)[1]
    leaves = [x.detach().requires_grad_() for x in point]  # As in a gradient penalty.
    gradients = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(gradients, leaves, direction)


def trial(case: Case, causal: bool = False) -> Trial:
    """A long row is causal, so its first result can be checked on the first tokens alone."""
    work, derive = Workload.random(case), partial(_derivative, case.mechanism)
    inputs = *work.inputs, *Workload.random(case).inputs
    places = [(slice(1), slice(1), slice(1024))] if case.isolated else [case.shape.one_head()] * 3
    exact, ours = (partial(x.attention, causal=causal) for x in (reference, ag))
    error = check(lambda: derive(exact, *(x[places[0]].double() for x in inputs)), places)
    math = partial(derive, sdpa.held_to(SDPBackend.MATH, is_causal=causal), *inputs)
    keys = (case.shape.length + 1) / 2 if causal else case.shape.length
    flops = softmax.flops_of(case, keys) * PRODUCTS[case.mechanism] / 2
    common = work.trial(ours, [Peer("math", lambda: math)], error, flops)
    return replace(common, ours=partial(derive, ours, *inputs))


def rows(seed: int) -> Cases:
    for name in PRODUCTS:
        case = Case(name, trial, FP32, Shape(1, 8, 2048, 64))
        yield case.having(str(case.shape))
        yield case.having(f"{case.shape} causal", causal=True)
        long = Case(name, memory.weighed, FP32, Shape(1, 1, 32000, 64), isolated=True)
        yield long.having(f"{long.shape} causal", prepare=partial(trial, causal=True), held=2)
