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

from AttentionGrid import Pattern, attention, patterns

from .. import softmax
from ..case import BF16, FP32, GPU_SHAPE, Case, Shape
from ..compare import Trial
from ..peers import compiled, sdpa
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Visibility, Workload
from . import Family

BLOCK = 128

# Up to this length FlexAttention has too few blocks to skip, and is not worth compiling.
SHORT = 512
FLEX_SHARE = 0.1


def window(length: int, span: int, device: str) -> tuple[Pattern, Visibility]:
    return patterns.window(span), softmax.window(span)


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


def _one_by_one(visible: Visibility, length: int) -> Form:
    """SDPA on each document. One begins at a token that does not see the token before it."""
    i = torch.arange(1, length)
    starts = [0, *i[~visible(i, i, i, i - 1)].tolist(), length]
    sizes = [end - start for start, end in pairwise(starts)]
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return lambda *qkv: torch.cat(list(map(attend, *(x.split(sizes, 2) for x in qkv))), 2)


def trial(case: Case, span: int | None = None) -> Trial:
    length, on_cpu = case.shape.length, case.device == "cpu"
    span = span or length // (32 if on_cpu else 16)
    pattern, visible = MECHANISMS[case.mechanism](length, span, case.device)
    work = Workload.random(case, visible=visible)
    # FlexAttention has no backward pass on the CPU.
    peers = (
        sdpa.masked(work) if on_cpu and (case.train or length <= SHORT) else [compiled.flex(work)]
    )
    if case.mechanism == "documents" and on_cpu and not case.compiled:
        peers += work.peers(_one_by_one(visible, length), on_request=True)
    return softmax.trial(work, partial(attention, pattern=pattern), peers)


def local(case: Case, window: int = 256) -> Trial:
    """A causal window beside the `local-attention` package."""
    work = Workload.random(case, visible=softmax.window(window))

    def package(_: torch.dtype) -> Form:
        from local_attention import LocalAttention

        return LocalAttention(window, causal=True, exact_windowsize=True, autopad=True)

    peers = work.built_peers(package, "local-attention")
    if case.shape.length <= 8 * window:
        peers += sdpa.masked(work)
    return softmax.trial(work, partial(attention, pattern=patterns.window(window)), peers)


def rows(device: str, rng: Random) -> Iterator[Case]:
    for mechanism in MECHANISMS:
        case = partial(Case, mechanism, trial)
        if device == "cuda":
            yield from case(BF16, Shape(1, 32, 16384, 128)).both()
            continue
        drawn = Shape(1, rng.randint(2, 6), BLOCK * rng.randint(48, 80), rng.choice((64, 128)))
        yield case(FP32, Shape(1, 8, 8192, 64))
        yield case(BF16, drawn)
        yield case(FP32, Shape(1, 2, 8192, 64), train=True, quick=mechanism == "window")


def local_rows(device: str, rng: Random) -> Iterator[Case]:
    drawn = Shape(1, rng.randint(2, 6), 256 * rng.randint(12, 24), rng.choice((64, 128)))
    on_cpu = [(FP32, Shape(1, 4, 4096, 64)), (BF16, drawn)]
    for dtype, shape in on_cpu if device == "cpu" else [(BF16, GPU_SHAPE)]:
        yield from Case("local", local, dtype, shape).both()


def draw(sampler: CaseSampler) -> Case:
    """A long forward pass must be set beside FlexAttention, so few are drawn."""
    span, train = 2 * sampler.size(4, 256), sampler.case.train
    if train or sampler.case.compiled or not sampler.chance(FLEX_SHARE):
        case = sampler.fit(lambda: sampler.shape(most=8192 if train else SHORT, grouped=True))
        return case.having(span=span)
    # Its CPU kernels take neither odd widths nor a mask that is made for 64k by 64k pairs.
    case = sampler.fit(
        lambda: replace(sampler.shape(1024, 8192), head_dim=sampler.rng.choice((32, 64, 128))),
        lambda shape: 4 * span + BLOCK,
    )
    return replace(case, quick=False).having(span=span)


def draw_local(sampler: CaseSampler) -> Case:
    size = sampler.size(8, 512)
    return sampler.fit(lambda: sampler.shape(2 * size), lambda shape: 8 * size).having(window=size)


FAMILIES = [
    Family("structured", rows, [Swept(mechanism, trial, draw) for mechanism in MECHANISMS]),
    Family("local", local_rows, [Swept("local", local, draw_local, BARE)]),
]
