"""Dense and causal attention: long sequences, many short ones, and a call that is all overhead."""

from functools import partial
from itertools import product
from random import Random
from typing import Any

import AttentionGrid as ag

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Cases, Shape
from ..compare import Trial
from ..peers import compiled, onnx_runtime, sdpa
from ..sampler import STRIDED, CaseSampler, Swept
from ..workload import Workload


def trial(case: Case, causal: bool = False, **options: Any) -> Trial:
    """The `narrow` rows have 16-bit products, and stand beside the fp32 kernels too."""
    causal = causal or case.mechanism == "causal"
    work = Workload.random(case, visible=softmax.causal if causal else None)
    ours, peers = partial(ag.attention, causal=causal), sdpa.automatic(work, is_causal=causal)
    if case.device == "cuda":
        peers = [work.peer(*each) for each in sdpa.cuda_backends(is_causal=causal).items()]
        peers.append(compiled.flex(work, on_request=True))
    elif case.mechanism == "narrow":
        wide = work.on(*(x.float() for x in work.inputs))
        peers += [onnx_runtime.multi_head_attention(wide, causal), wide.peer("our fp32", ours)]
    elif case.shape.kv_heads and not causal:
        peers += work.peers(sdpa.folded, "folded sdpa")
    elif onnx_runtime.serves(case) and not case.shape.kv_heads:
        peers.append(onnx_runtime.multi_head_attention(work, causal))
    return softmax.trial(work, partial(ours, **options), peers)


def narrow_window(case: Case, **options: Any) -> Trial:
    work = Workload.random(case, visible=softmax.window(512))
    ours = partial(ag.attention, pattern=ag.patterns.window(512))
    wide = work.on(*(x.float() for x in work.inputs))
    return softmax.trial(work, partial(ours, **options), [wide.peer("our fp32", ours)])


def rows(seed: int) -> Cases:
    rng, kinds = Random(f"{seed} dense"), list(product(("dense", "causal"), (False, True)))
    # SDPA's 16-bit kernels take seconds on a CPU with no such arithmetic, hence the smaller shapes.
    fixed = {FP32: Shape(1, 8, 2048, 64), BF16: Shape(1, 4, 2048, 64), FP16: Shape(1, 2, 1024, 64)}
    for dtype, (mechanism, train) in product(fixed, kinds):
        causal = mechanism == "causal"
        yield Case(mechanism, trial, dtype, fixed[dtype], train, quick=causal == train)
        if dtype is not FP16:
            head_dim = rng.choice((64, 80, 96, 128))
            drawn = Shape(1, rng.randint(2, 6), rng.randint(1024, 2560), head_dim)
            yield Case(mechanism, trial, dtype, drawn, train, quick=causal and not train)

    for mechanism, train in kinds:
        case = Case(mechanism, trial, FP16, train=train, device="cuda")
        # 16k tokens and a model width of 2048 in all, as the FlashAttention papers measure.
        for head_dim, length in product((64, 128, 256), (2048, 8192, 16384)):
            shape = Shape(16384 // length, 2048 // head_dim, length, head_dim)
            yield case.but(dtype=BF16, shape=shape, quick=length == 8192)
        drawn = Shape(rng.randint(1, 3), 24, rng.randint(2048, 12288), rng.choice((64, 128)))
        yield case.but(shape=drawn)

    rng, short = Random(f"{seed} short"), Case("short", trial, FP32, Shape(8, 12, 128, 64))
    yield from (case.but(quick=True) for case in short.both())
    yield from short.but(dtype=BF16).both()
    yield from short.but(batch=rng.randint(4, 16), length=rng.randint(64, 256)).both()
    yield from Case("tiny", trial, FP32, Shape(1, 2, 16, 32), quick=True).both()

    rng = Random(f"{seed} narrow")
    for dtype, causal in product((FP32, FP16, BF16), (False, True)):
        options = {"causal": causal, **({"precision": "high"} if dtype is FP32 else {})}
        drawn = Shape(1, rng.randint(2, 6), rng.randint(1024, 2560), rng.choice((80, 96, 128)))
        for shape in (Shape(1, 4, 2048, 64), drawn):
            yield Case("narrow", trial, dtype, shape, options=options)
    window = Case("narrow", narrow_window, BF16, Shape(1, 4, 8192, 64))
    yield window.having(f"{window.detail} window")
    yield window.but(dtype=FP32).having(f"{window.detail} window high", precision="high")


def draw_long(sampler: CaseSampler) -> Case:
    seen = 0.5 if sampler.case.mechanism == "causal" else 1
    shape = partial(sampler.shape, grouped=True, most_queries=4096)
    case = sampler.fit(shape, lambda s: seen * s.length, layouts=(*STRIDED, *STRIDED, "transposed"))
    return case.having(precision="high") if case.dtype is FP32 and sampler.chance(0.3) else case


def draw_short(sampler: CaseSampler) -> Case:
    size = sampler.size
    return sampler.fit(lambda: Shape(size(4, 32), size(8, 16), size(64, 256), sampler.head_dim()))


SWEPT = [
    Swept("dense", trial, draw_long, weight=2),
    Swept("causal", trial, draw_long, weight=3),
    Swept("cross", trial, draw_long),
    Swept("short", trial, draw_short),
]
