"""Windows, packed documents, global tokens, block layouts and neighbourhoods.

`span` sets about how many keys a row sees: a 32nd of them on the CPU and a 16th on the GPU.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from random import Random

import torch
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid import patterns

from .. import softmax
from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Trial
from ..limits import Limit
from ..peers import compiled, sdpa
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Visibility, Workload

MECHANISMS = ("window", "documents", "global", "blocks")
BLOCK = 128
LONGEST_MASKED = 1 << 14

# Up to this length FlexAttention has too few blocks to skip, and is not worth compiling.
SHORT = 512
FLEX_SHARE = 0.1


def _pattern(case: Case, span: int) -> tuple[ag.Pattern, Visibility]:
    length, device = case.shape.length, case.device
    if case.mechanism == "documents":
        sizes = torch.randint(span // 2, 3 * span, (2 * length // span + 1,))
        ids = torch.repeat_interleave(sizes)[:length].to(device, torch.int32)
        pattern = patterns.documents(ids[None]) & patterns.causal()
        return pattern, lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)
    if case.mechanism == "global":
        chosen, radius = (torch.randperm(length) < max(span // 16, 1)).to(device), span // 2
        pattern = patterns.window(radius, radius) | patterns.global_tokens(chosen[None])
        return pattern, lambda b, h, i, j: ((i - j).abs() <= radius) | chosen[i] | chosen[j]
    if case.mechanism == "blocks":
        block = min(BLOCK, span)
        layout = (torch.rand([-(-length // block)] * 2).argsort() < span // block).to(device)
        return patterns.blocks(layout, block), lambda b, h, i, j: layout[i // block, j // block]
    return patterns.window(span), softmax.window(span)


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
    pattern, visible = _pattern(case, span)
    work = Workload.random(case, visible=visible)
    masks = on_cpu and (case.train or length <= SHORT)  # FlexAttention cannot train on the CPU.
    peers = sdpa.masked(work) if masks else [compiled.flex(work)]
    if case.mechanism == "documents" and on_cpu and not case.compiled:
        peers += work.peers(_one_by_one(visible, length), on_request=True)
    return softmax.trial(work, partial(ag.attention, pattern=pattern), peers)


def local(case: Case, window: int = 256) -> Trial:
    """A causal window beside the `local-attention` package."""
    work = Workload.random(case, visible=softmax.window(window))

    def package(_: torch.dtype) -> Form:
        from local_attention import LocalAttention

        return LocalAttention(window, causal=True, exact_windowsize=True, autopad=True)

    peers = work.built_peers(package, "local-attention")
    if case.shape.length <= 8 * window:
        peers += sdpa.masked(work)
    return softmax.trial(work, partial(ag.attention, pattern=patterns.window(window)), peers)


def neighborhood(case: Case, kernel: int) -> Trial:
    """On a square image. The fixed rows stand beside our own N by N mask too."""
    side = math.isqrt(case.shape.length)

    def near(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        start = (i - kernel // 2).clamp(0, side - kernel)
        return (start <= j) & (j < start + kernel)

    def masked(_: torch.dtype) -> Form:
        mask = softmax.mask(work.visible, *work.inputs[:2])
        return partial(ag.attention, pattern=patterns.from_mask(mask))

    work = Workload.random(
        case, visible=lambda b, h, i, j: near(i // side, j // side) & near(i % side, j % side)
    )
    ours = partial(ag.attention, pattern=patterns.neighborhood((side, side), kernel))
    alone = work.trial(ours, [], softmax.against_reference(work), softmax.flops_of(case, kernel**2))
    if case.shape.length > LONGEST_MASKED:
        small = neighborhood(case.but(length=LONGEST_MASKED), kernel)
        return replace(alone, limits={**alone.limits, "128x128": Limit(small.ours, small.work)})
    flex = [compiled.flex(work)] * (case.device == "cuda" or not case.train)
    peers = sdpa.masked(work) if case.swept else work.built_peers(masked, "ours from_mask") + flex
    return replace(alone, peers=peers)


def rows(seed: int) -> Cases:
    rng = Random(f"{seed} structured")
    for mechanism in MECHANISMS:
        drawn = Shape(1, rng.randint(2, 6), BLOCK * rng.randint(48, 80), rng.choice((64, 128)))
        yield (case := Case(mechanism, trial, FP32, Shape(1, 8, 8192, 64)))
        yield case.but(dtype=BF16, shape=drawn)
        yield case.but(train=True, quick=mechanism == "window", heads=2)
        yield from case.on_cuda(Shape(1, 32, 16384, 128)).both()

    rng = Random(f"{seed} local")
    drawn = Shape(1, rng.randint(2, 6), 256 * rng.randint(12, 24), rng.choice((64, 128)))
    yield from Case("local", local, FP32, Shape(1, 4, 4096, 64)).everywhere(drawn)

    image = Case("neighborhood", neighborhood, FP32, Shape(4, 4, 56 * 56, 32)).having(kernel=7)
    for case in (*image.both(), image.but(shape=Shape(1, 2, 512 * 512, 32), train=True)):
        yield from (case, case.on_cuda(case.shape))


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
    return case.but(quick=False).having(span=span)


def draw_local(sampler: CaseSampler) -> Case:
    size = sampler.size(8, 512)
    return sampler.fit(lambda: sampler.shape(2 * size), lambda shape: 8 * size).having(window=size)


def draw_image(sampler: CaseSampler) -> Case:
    kernel = sampler.rng.choice((3, 5, 7, 7, 9, 13))
    fit = sampler.fit_layer if sampler.case.interface == "layer" else sampler.fit
    case = fit(lambda: replace(sampler.shape(), length=sampler.size(kernel, 96) ** 2))
    return case.having(kernel=kernel)


SWEPT = [
    *(Swept(mechanism, trial, draw) for mechanism in MECHANISMS),
    Swept("local", local, draw_local, BARE),
    Swept("neighborhood", neighborhood, draw_image),
]
