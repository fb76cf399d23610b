"""Forward-mode and second derivatives of attention, beside SDPA's math back end, the only one on
the CPU that has them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor, func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention, reference

from .. import limits, softmax
from ..case import FP32, Case, Shape
from ..compare import Measurement, Peer, Trial
from ..processes import memory_meter
from ..workload import Form, Step, Workload, check
from . import Family

Tensors = tuple[Tensor, ...]


def _loss(form: Form) -> Form:
    return lambda *inputs: form(*inputs).square().sum()


def jvp(form: Form, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    return func.jvp(form, point, direction)[1:]


def hvp(form: Form, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    """Forward mode over reverse mode."""
    return func.jvp(func.grad(_loss(form), (0, 1, 2)), point, direction)[1]


def double_backward(form: Form, point: Tensors, direction: Tensors) -> Sequence[Tensor]:
    """The same product, as a gradient penalty finds it."""
    leaves = [x.detach().requires_grad_() for x in point]
    gradients = torch.autograd.grad(_loss(form)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(gradients, leaves, direction)


# Each derivative, and how many products our kernels take for each score tile.
DERIVATIVES: dict[str, tuple[Callable[..., Sequence[Tensor]], int]] = {
    "jvp": (jvp, 7),
    "hvp": (hvp, 32),
    "double-backward": (double_backward, 32),
}


def _math(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


class _Product:
    """Random q, k and v, and a direction."""

    def __init__(self, case: Case, causal: bool) -> None:
        self.derivative, products = DERIVATIVES[case.mechanism]
        self.point, self.direction = (tuple(Workload.random(case).inputs) for _ in range(2))
        self.causal = causal
        keys = (case.shape.length + 1) / 2 if causal else case.shape.length
        self.flops = softmax.flops_of(case, keys) * products / 2

    def step(self, form: Form) -> Step:
        return partial(
            self.derivative, partial(form, causal=self.causal), self.point, self.direction
        )

    def exact(self, place: tuple[slice, ...]) -> Sequence[Tensor]:
        parts = (tuple(x[place].double() for x in each) for each in (self.point, self.direction))
        return self.derivative(partial(reference.attention, causal=self.causal), *parts)


def trial(case: Case, causal: bool = False) -> Trial:
    product, head = _Product(case, causal), int(torch.randint(case.shape.heads, ()))
    place = slice(1), slice(head, head + 1)
    error = check(partial(product.exact, place), [place] * 3)
    peers = [Peer("math", partial(product.step, _math))]
    peak = limits.arithmetic(case.device, case.dtype)
    return Trial(product.step(attention), peers, error, product.flops, {"peak": peak})


def memory(case: Case) -> Measurement:
    """The memory that a causal call adds to q, k, v and the direction. The error is that of the
    first result in the first rows, which depend on no later token."""
    small = replace(case, shape=replace(case.shape, heads=2, length=256))
    _Product(small, causal=True).step(attention)()  # Loads the code and starts the threads.

    added = memory_meter()
    product = _Product(case, causal=True)
    start = time.perf_counter()
    results = product.step(attention)()
    seconds = time.perf_counter() - start
    own = added() / sum(x.nbytes for x in product.point) - 2
    place = slice(1), slice(1), slice(1024)
    error = check(partial(product.exact, place), [place])(results)
    return Measurement(error, seconds, 1, product.flops, memory=own)


def rows(device: str, rng: Random) -> Iterator[Case]:
    for name in DERIVATIVES if device == "cpu" else ():
        case = Case(name, trial, FP32, Shape(1, 8, 2048, 64))
        yield case.having(str(case.shape))
        yield case.having(f"{case.shape} causal", causal=True)
        long = Shape(1, 1, 32000, 64)
        yield Case(name, memory, FP32, long, label=f"{long} causal", isolated=True)


FAMILIES = [Family("derivatives", rows)]
