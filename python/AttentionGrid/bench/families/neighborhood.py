"""Neighbourhood attention on square images, beside FlexAttention and our own N by N mask."""

import math
from collections.abc import Iterator
from functools import partial
from random import Random

from torch import Tensor

from AttentionGrid import attention, patterns

from .. import softmax
from ..case import BF16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..peers import compiled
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

    peers = []
    if case.shape.length <= LONGEST_MASKED:
        peers.append(Peer("ours from_mask", masked))
        # FlexAttention has no backward pass on the CPU.
        peers += [compiled.flex(work)] * (case.device == "cuda" or not case.train)
    ours = partial(attention, pattern=patterns.neighborhood((side, side), kernel))
    return work.trial(
        ours, peers, softmax.against_reference(work), softmax.flops_of(case, kernel**2)
    )


def rows(device: str, rng: Random) -> Iterator[Case]:
    case = partial(Case, "neighborhood", trial, FP32 if device == "cpu" else BF16)
    yield from case(Shape(4, 4, 56 * 56, 32)).having(kernel=7).both()
    yield case(Shape(1, 2, 512 * 512, 32), train=True).having(kernel=7)


FAMILIES = [Family("neighborhood", rows)]
