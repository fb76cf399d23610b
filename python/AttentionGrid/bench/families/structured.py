"""Windows, packed documents, global tokens and block layouts.

`span` sets about how many keys a row sees: a 32nd of them on the CPU and a 16th on the GPU.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from random import Random

import torch
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention, patterns
from AttentionGrid.bench.case import Case, Target, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.peers import compiled, sdpa
from AttentionGrid.bench.peers.plain import also_in_fp32, forms
from AttentionGrid.bench.targets import Speedup, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Visibility, Workload
from AttentionGrid.patterns import Pattern

BLOCK = 128

# Up to this length FlexAttention has too few blocks to skip, and is not worth compiling.
SHORT = 512
FLEX_SHARE = 0.1

FORWARD_TARGET = cpu_speedup(2.5, "flex", train=False)
TRAIN_TARGET = cpu_speedup(10, "sdpa", train=True)


def window(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    return patterns.window(span), lambda b, h, i, j: (j <= i) & (i - j <= span)


def documents(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    sizes = torch.randint(span // 2, 3 * span, (2 * length // span + 1,))
    ids = torch.repeat_interleave(sizes)[:length].to(device, torch.int32)
    pattern = patterns.documents(ids[None]) & patterns.causal()
    return pattern, lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)


def global_tokens(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    chosen = (torch.randperm(length) < max(span // 16, 1)).to(device)
    radius = span // 2
    pattern = patterns.window(radius, radius) | patterns.global_tokens(chosen[None])
    return pattern, lambda b, h, i, j: ((i - j).abs() <= radius) | chosen[i] | chosen[j]


def blocks(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    block = min(BLOCK, span)
    count = -(-length // block)
    layout = (torch.rand(count, count).argsort() < span // block).to(device)
    return patterns.blocks(layout, block), lambda b, h, i, j: layout[i // block, j // block]


MECHANISMS = {"window": window, "documents": documents, "global": global_tokens, "blocks": blocks}


def _one_by_one(visible: Visibility, length: int) -> Attend:
    """SDPA on each document. One begins at a token that does not see the token before it."""
    i = torch.arange(1, length)
    starts = [0, *i[~visible(i, i, i, i - 1)].tolist(), length]
    sizes = [end - start for start, end in pairwise(starts)]
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return lambda *qkv: torch.cat(list(map(attend, *(x.split(sizes, 2) for x in qkv))), 2)


def trial(mechanism: str, spec: Spec, span: int | None = None) -> Trial:
    length = spec.shape.length
    span = span or length // (16 if spec.device == "cuda" else 32)
    pattern, visible = MECHANISMS[mechanism](length, span, spec.device)
    work = Workload.random(spec, visible)
    # FlexAttention has no backward pass on the CPU.
    if spec.device == "cpu" and (spec.train or length <= SHORT):
        peers = also_in_fp32(work, sdpa.masked)
    else:
        peers = [compiled.flex(work)]
    if mechanism == "documents" and spec.device == "cpu" and not spec.compiled:
        peers += [
            replace(peer, on_request=True) for peer in forms(work, _one_by_one(visible, length))
        ]
    return attention_trial(work, partial(attention, pattern=pattern), peers)


def _rows(device: str, rng: Random) -> list[tuple[Spec, Target]]:
    if device == "cuda":
        target = Speedup(2 if on_hopper() else 1.1, "flex")
        shape = Shape(1, 32, 16384, 128)
        return [(Spec(device, torch.bfloat16, shape, train), target) for train in (False, True)]
    drawn = Shape(1, rng.randint(2, 6), BLOCK * rng.randint(48, 80), rng.choice((64, 128)))
    return [
        (Spec(device, torch.float32, Shape(1, 8, 8192, 64)), FORWARD_TARGET),
        (Spec(device, torch.bfloat16, drawn), FORWARD_TARGET),
        (Spec(device, torch.float32, Shape(1, 2, 8192, 64), train=True), TRAIN_TARGET),
    ]


def cases(device: str, rng: Random) -> Iterator[Case]:
    for mechanism in MECHANISMS:
        for spec, target in _rows(device, rng):
            quick = device == "cpu" and spec.train and mechanism == "window"
            yield timed_case(mechanism, spec, partial(trial, mechanism), [target], quick)


def draw(dice: Dice) -> Case:
    """A long forward pass must be set beside FlexAttention, so few are drawn."""
    span = 2 * dice.size(4, 256)
    if flex := not dice.train and dice.interface != "compiled" and dice.chance(FLEX_SHARE):
        # Its CPU kernels take neither odd widths nor a mask that is made for 64k by 64k pairs.
        spec = dice.spec(
            lambda: replace(dice.shape(1024, 8192), width=dice.rng.choice((32, 64, 128))),
            lambda shape: 4 * span + BLOCK,
        )
    else:
        spec = dice.spec(lambda: dice.shape(most=8192 if dice.train else SHORT, grouped=True))
    sparse = spec.train and span <= spec.shape.length / 20
    targets = [FORWARD_TARGET] if flex else [TRAIN_TARGET] if sparse else []
    case = dice.case(spec, partial(trial, dice.mechanism, span=span), targets, f"span-{span}")
    return replace(case, quick=not flex)


SWEPT = [Swept(mechanism, draw) for mechanism in MECHANISMS]
