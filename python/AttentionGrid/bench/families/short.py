"""Many short sequences, and a call so small that only its overhead counts."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random

import torch

from AttentionGrid.bench.case import Case
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.families import dense
from AttentionGrid.bench.targets import Speedup, cpu_speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Shape, Spec


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu":
        return
    trial = partial(dense.trial, causal=False)
    fixed = Shape(8, 12, 128, 64)
    drawn = Shape(rng.randint(4, 16), 12, rng.randint(64, 256), 64)
    variants = ((torch.float32, fixed), (torch.bfloat16, fixed), (torch.float32, drawn))
    for (dtype, shape), train in product(variants, (False, True)):
        targets = [cpu_speedup(2, "sdpa", train)]
        quick = dtype == torch.float32 and shape is fixed
        yield timed_case("short", Spec(device, dtype, shape, train), trial, targets, quick)

    for train in (False, True):
        spec = Spec(device, torch.float32, Shape(1, 2, 16, 32), train)
        yield timed_case("tiny", spec, trial, [Speedup(1, "sdpa")], quick=not train)


def draw(dice: Dice) -> Case:
    spec = dice.spec(
        lambda: Shape(dice.size(4, 32), dice.size(8, 16), dice.size(64, 256), dice.width())
    )
    many = spec.shape.batch * spec.shape.heads >= 48
    targets = [cpu_speedup(2, "sdpa", spec.train)] if many else []
    return dice.case(spec, partial(dense.trial, causal=False), targets)


SWEPT = [Swept("short", draw)]
