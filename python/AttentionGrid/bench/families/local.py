"""A causal window beside the `local-attention` package."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from AttentionGrid import attention, patterns
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers import sdpa
from AttentionGrid.bench.peers.plain import also_in_fp32
from AttentionGrid.bench.targets import cpu_speedup
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload

WINDOW = 256


def trial(spec: Spec, window: int = WINDOW) -> Trial:
    work = Workload.random(spec, lambda b, h, i, j: (j <= i) & (i - j <= window))

    def package(each: Workload) -> Peer:
        def build() -> Call:
            from local_attention import LocalAttention

            return each.step(
                LocalAttention(window, causal=True, exact_windowsize=True, autopad=True)
            )

        return Peer("local-attention", build)

    peers = also_in_fp32(work, package)
    if spec.shape.length <= 8 * window:
        peers += also_in_fp32(work, sdpa.masked)
    return attention_trial(work, partial(attention, pattern=patterns.window(window)), peers)


def cases(device: str, rng: Random) -> Iterator[Case]:
    drawn = Shape(1, rng.randint(2, 6), WINDOW * rng.randint(12, 24), rng.choice((64, 128)))
    variants = [(torch.float32, Shape(1, 4, 4096, 64)), (torch.bfloat16, drawn)]
    if device == "cuda":
        variants = [(torch.bfloat16, Shape(1, 16, 16384, 128))]
    for dtype, shape in variants:
        for train in (False, True):
            spec = Spec(device, dtype, shape, train)
            yield timed_case("local", spec, trial, [cpu_speedup(2, None, train)])


def draw(dice: Dice) -> Case:
    window = dice.size(8, 512)
    spec = dice.spec(lambda: dice.shape(2 * window), lambda shape: 8 * window)
    targets = [cpu_speedup(2, "local-attention", spec.train)] if spec.shape.length >= 1024 else []
    return dice.case(spec, partial(trial, window=window), targets, f"window-{window}")


SWEPT = [Swept("local", draw, BARE)]
