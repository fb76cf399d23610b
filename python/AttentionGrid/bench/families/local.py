"""A causal window beside the `local-attention` package."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from AttentionGrid import attention, patterns
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.targets import cpu_speedup
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload

WINDOW = 256


def trial(spec: Spec) -> Trial:
    work = Workload.random(spec, lambda b, h, i, j: (j <= i) & (i - j <= WINDOW))

    def package() -> Call:
        from local_attention import LocalAttention

        return work.step(LocalAttention(WINDOW, causal=True, exact_windowsize=True))

    ours = partial(attention, pattern=patterns.window(WINDOW))
    return attention_trial(work, ours, [Peer("local-attention", package)])


def cases(device: str, rng: Random) -> Iterator[Case]:
    drawn = Shape(1, rng.randint(2, 6), WINDOW * rng.randint(12, 24), rng.choice((64, 128)))
    variants = [(torch.float32, Shape(1, 4, 4096, 64)), (torch.bfloat16, drawn)]
    if device == "cuda":
        variants = [(torch.bfloat16, Shape(1, 16, 16384, 128))]
    for dtype, shape in variants:
        for train in (False, True):
            spec = Spec(device, dtype, shape, train)
            yield timed_case("local", spec, trial, [cpu_speedup(2, None, train)])
