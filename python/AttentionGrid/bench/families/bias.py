"""Training with a learned bias for every head and pair."""

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from AttentionGrid import attention
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.peers import sdpa
from AttentionGrid.bench.peers.plain import also_in_fp32
from AttentionGrid.bench.targets import cpu_speedup
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return attention(q, k, v, bias=bias)


def trial(spec: Spec) -> Trial:
    work = Workload.random(spec, bias=True)
    return attention_trial(work, attend, also_in_fp32(work, sdpa.automatic))


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu":
        return
    drawn = Shape(1, rng.randint(2, 4), rng.randint(2048, 2560), 64)
    for shape in (Shape(1, 8, 2048, 64), drawn):
        spec = Spec(device, torch.float32, shape, train=True)
        targets = [cpu_speedup(1.5, "sdpa", train=True)]
        yield timed_case("bias", spec, trial, targets, quick=shape is drawn)


def draw(dice: Dice) -> Case:
    spec = dice.spec(dice.shape, lambda shape: 2 * shape.length)
    applies = spec.train and spec.shape.length >= 2048
    return dice.case(spec, trial, [cpu_speedup(1.5, "sdpa", train=True)] if applies else [])


SWEPT = [Swept("bias", draw)]
