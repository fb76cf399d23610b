"""Neighbourhood attention on square images, beside FlexAttention and our own N by N mask."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random

from torch import Tensor

from AttentionGrid import attention, patterns

from .. import softmax
from ..case import BF16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..limits import Limit
from ..peers import compiled, sdpa
from ..sampler import CaseSampler, Swept
from ..workload import Step, Workload
from . import Family

LONGEST_MASKED = 1 << 14


def trial(case: Case, kernel: int) -> Trial:
    side = math.isqrt(case.shape.length)

    def near(i: Tensor, j: Tensor) -> Tensor:
        start = (i - kernel // 2).clamp(0, side - kernel)
        return (start <= j) & (j < start + kernel)

    work = Workload.random(
        case, visible=lambda b, h, i, j: near(i // side, j // side) & near(i % side, j % side)
    )

    def masked() -> Step:
        mask = softmax.mask(work.visible, *work.inputs[:2])
        return work.step(partial(attention, pattern=patterns.from_mask(mask)))

    ours = partial(attention, pattern=patterns.neighborhood((side, side), kernel))
    flops = softmax.flops_of(case, kernel**2)
    alone = work.trial(ours, [], softmax.against_reference(work), flops)
    if case.shape.length > LONGEST_MASKED:
        small = trial(replace(case, shape=replace(case.shape, length=LONGEST_MASKED)), kernel)
        return replace(alone, limits={**alone.limits, "128x128": Limit(small.ours, small.work)})
    if case.swept:
        return replace(alone, peers=sdpa.masked(work))
    # FlexAttention has no backward pass on the CPU.
    flex = [compiled.flex(work)] * (case.device == "cuda" or not case.train)
    return replace(alone, peers=[Peer("ours from_mask", masked), *flex])


def rows(device: str, rng: Random) -> Iterator[Case]:
    case = partial(Case, "neighborhood", trial, FP32 if device == "cpu" else BF16)
    yield from case(Shape(4, 4, 56 * 56, 32)).having(kernel=7).both()
    yield case(Shape(1, 2, 512 * 512, 32), train=True).having(kernel=7)


def draw(sampler: CaseSampler, fit: Callable[..., Case] = CaseSampler.fit) -> Case:
    kernel = sampler.rng.choice((3, 5, 7, 7, 9, 13))
    case = fit(sampler, lambda: replace(sampler.shape(), length=sampler.size(kernel, 96) ** 2))
    return case.having(kernel=kernel)


FAMILIES = [Family("neighborhood", rows, [Swept("neighborhood", trial, draw)])]
