"""Windows, packed documents, global tokens and block layouts.

`span` sets about how many keys a row sees: a 32nd of them on the CPU and a 16th on the GPU.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from AttentionGrid import attention, patterns
from AttentionGrid.bench.case import Case, Target, Trial
from AttentionGrid.bench.peers import compiled, sdpa
from AttentionGrid.bench.targets import Speedup, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Visibility, Workload
from AttentionGrid.patterns import Pattern

BLOCK = 128


def window(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    return patterns.window(span), lambda b, h, i, j: (j <= i) & (i - j <= span)


def documents(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    sizes = torch.randint(span // 2, 3 * span, (2 * length // span + 1,))
    ids = torch.repeat_interleave(sizes)[:length].to(device, torch.int32)
    pattern = patterns.documents(ids[None]) & patterns.causal()
    return pattern, lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)


def global_tokens(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    chosen = (torch.randperm(length) < span // 16).to(device)
    radius = span // 2
    pattern = patterns.window(radius, radius) | patterns.global_tokens(chosen[None])
    return pattern, lambda b, h, i, j: ((i - j).abs() <= radius) | chosen[i] | chosen[j]


def blocks(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    count = length // BLOCK
    layout = (torch.rand(count, count).argsort() < span // BLOCK).to(device)
    return patterns.blocks(layout, BLOCK), lambda b, h, i, j: layout[i // BLOCK, j // BLOCK]


MECHANISMS = {"window": window, "documents": documents, "global": global_tokens, "blocks": blocks}


def trial(mechanism: str, spec: Spec) -> Trial:
    length = spec.shape.length
    span = length // (16 if spec.device == "cuda" else 32)
    pattern, visible = MECHANISMS[mechanism](length, span, spec.device)
    work = Workload.random(spec, visible)
    # FlexAttention has no backward pass on the CPU.
    peer = sdpa.masked(work) if spec.device == "cpu" and spec.train else compiled.flex(work)
    return attention_trial(work, partial(attention, pattern=pattern), [peer])


def _rows(device: str, rng: Random) -> list[tuple[Spec, Target]]:
    if device == "cuda":
        target = Speedup(2 if on_hopper() else 1.1, "flex")
        shape = Shape(1, 32, 16384, 128)
        return [(Spec(device, torch.bfloat16, shape, train), target) for train in (False, True)]
    drawn = Shape(1, rng.randint(2, 6), BLOCK * rng.randint(48, 80), rng.choice((64, 128)))
    forward, train = cpu_speedup(2.5, "flex", train=False), cpu_speedup(10, "sdpa", train=True)
    return [
        (Spec(device, torch.float32, Shape(1, 8, 8192, 64)), forward),
        (Spec(device, torch.bfloat16, drawn), forward),
        (Spec(device, torch.float32, Shape(1, 2, 8192, 64), train=True), train),
    ]


def cases(device: str, rng: Random) -> Iterator[Case]:
    for mechanism in MECHANISMS:
        for spec, target in _rows(device, rng):
            quick = device == "cpu" and spec.train and mechanism == "window"
            yield timed_case(mechanism, spec, partial(trial, mechanism), [target], quick)
