"""Dense and causal attention: long sequences, many short ones, and a call that is all overhead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from typing import Any

import AttentionGrid as ag

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..peers import compiled, onnx_runtime, sdpa
from ..sampler import STRIDED, CaseSampler, Swept
from ..workload import Workload
from . import Family


def trial(case: Case, precision: Any = None) -> Trial:
    causal = case.mechanism == "causal"
    work = Workload.random(case, visible=softmax.causal if causal else None)
    if case.device == "cuda":
        forms = sdpa.cuda_backends(is_causal=causal)
        peers = [Peer(name, partial(work.step, form)) for name, form in forms.items()]
        peers.append(compiled.flex(work, on_request=True))
    else:
        peers = sdpa.automatic(work, is_causal=causal)
        if case.shape.kv_heads and not causal:
            peers += work.peers(sdpa.folded, "folded sdpa")
        if onnx_runtime.serves(case) and not case.shape.kv_heads:
            peers.append(onnx_runtime.multi_head_attention(work, causal))
    return softmax.trial(work, partial(ag.attention, causal=causal, precision=precision), peers)


def long_rows(device: str, rng: Random) -> Iterator[Case]:
    kinds = list(product(("dense", "causal"), (False, True)))
    if device == "cuda":
        for mechanism, train in kinds:
            # 16k tokens and a model width of 2048 in all, as the FlashAttention papers measure.
            shapes = [
                (BF16, Shape(16384 // length, 2048 // head_dim, length, head_dim))
                for head_dim, length in product((64, 128, 256), (2048, 8192, 16384))
            ]
            drawn = Shape(rng.randint(1, 3), 24, rng.randint(2048, 12288), rng.choice((64, 128)))
            for dtype, shape in [*shapes, (FP16, drawn)]:
                yield Case(mechanism, trial, dtype, shape, train, quick=shape.length == 8192)
        return
    # SDPA's 16-bit kernels take seconds on a CPU with no such arithmetic, hence the smaller shapes.
    fixed = {FP32: Shape(1, 8, 2048, 64), BF16: Shape(1, 4, 2048, 64), FP16: Shape(1, 2, 1024, 64)}
    for dtype, (mechanism, train) in product(fixed, kinds):
        causal = mechanism == "causal"
        yield Case(mechanism, trial, dtype, fixed[dtype], train, quick=causal == train)
        if dtype is not FP16:
            head_dim = rng.choice((64, 80, 96, 128))
            drawn = Shape(1, rng.randint(2, 6), rng.randint(1024, 2560), head_dim)
            yield Case(mechanism, trial, dtype, drawn, train, quick=causal and not train)


def short_rows(device: str, rng: Random) -> Iterator[Case]:
    if device == "cpu":
        fixed = Shape(8, 12, 128, 64)
        drawn = Shape(rng.randint(4, 16), 12, rng.randint(64, 256), 64)
        for train in (False, True):
            yield Case("short", trial, FP32, fixed, train, quick=True)
        yield from Case("short", trial, BF16, fixed).both()
        yield from Case("short", trial, FP32, drawn).both()
        yield from Case("tiny", trial, FP32, Shape(1, 2, 16, 32), quick=True).both()


def draw_long(sampler: CaseSampler) -> Case:
    mechanism = sampler.case.mechanism

    def shape() -> Shape:
        drawn = sampler.shape(grouped=True)
        return replace(drawn, queries=sampler.size(2, 4096)) if mechanism == "cross" else drawn

    seen = 0.5 if mechanism == "causal" else 1
    case = sampler.fit(shape, lambda s: seen * s.length, layouts=(*STRIDED, *STRIDED, "transposed"))
    return case.having(precision="high") if case.dtype is FP32 and sampler.chance(0.3) else case


def draw_short(sampler: CaseSampler) -> Case:
    size = sampler.size
    return sampler.fit(lambda: Shape(size(4, 32), size(8, 16), size(64, 256), sampler.head_dim()))


WEIGHTS = {"dense": 2, "causal": 3, "cross": 1}
FAMILIES = [
    Family("dense", long_rows, [Swept(m, trial, draw_long, weight=w) for m, w in WEIGHTS.items()]),
    Family("short", short_rows, [Swept("short", trial, draw_short)]),
]
