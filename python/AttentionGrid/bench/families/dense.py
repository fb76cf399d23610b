"""Dense and causal attention over long sequences."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random

import torch

from AttentionGrid import attention
from AttentionGrid.bench import workload
from AttentionGrid.bench.case import Case, Target, Trial
from AttentionGrid.bench.dice import STRIDED, Dice, Swept
from AttentionGrid.bench.peers import compiled, onnx_runtime, sdpa
from AttentionGrid.bench.peers.plain import also_in_fp32, forms
from AttentionGrid.bench.targets import Share, Speedup, cpu_ceiling, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload

MECHANISMS = {"dense": False, "causal": True}


def trial(spec: Spec, causal: bool) -> Trial:
    work = Workload.random(spec, workload.causal if causal else None)
    if spec.device == "cuda":
        peers = [*sdpa.cuda_backends(work, is_causal=causal), compiled.flex(work, on_request=True)]
    else:
        peers = also_in_fp32(work, partial(sdpa.automatic, is_causal=causal))
        if spec.shape.kv_heads and not causal:
            peers += forms(work, sdpa.folded, "folded sdpa")
        if onnx_runtime.serves(spec) and not spec.shape.kv_heads:
            peers.append(onnx_runtime.multi_head_attention(work, causal))
    return attention_trial(work, partial(attention, causal=causal), peers)


def cpu_targets(dtype: torch.dtype, causal: bool, train: bool) -> list[Target]:
    if dtype == torch.bfloat16:
        return [cpu_speedup(2.2 if train else 2.5, "sdpa", train)]
    if dtype == torch.float16:
        return [cpu_speedup(5 if train else 2, "sdpa", train)]
    targets: list[Target] = [Share(cpu_ceiling(train))]
    if not train:
        targets.append(cpu_speedup(1, "onnx", train))
    if causal:
        targets.append(cpu_speedup(1.4, "sdpa", train))
    return targets


def cpu_cases(rng: Random) -> Iterator[Case]:
    # SDPA's 16-bit kernels take seconds on a CPU with no such arithmetic, hence the smaller shapes.
    fixed = {
        torch.float32: Shape(1, 8, 2048, 64),
        torch.bfloat16: Shape(1, 4, 2048, 64),
        torch.float16: Shape(1, 2, 1024, 64),
    }
    for dtype, (mechanism, causal), train in product(fixed, MECHANISMS.items(), (False, True)):
        shapes = [(fixed[dtype], causal == train)]
        if dtype != torch.float16:
            width = rng.choice((64, 80, 96, 128))
            drawn = Shape(1, rng.randint(2, 6), rng.randint(1024, 2560), width)
            shapes.append((drawn, causal and not train))
        for shape, quick in shapes:
            spec = Spec("cpu", dtype, shape, train)
            targets = cpu_targets(dtype, causal, train)
            yield timed_case(mechanism, spec, partial(trial, causal=causal), targets, quick)


def cuda_cases(rng: Random) -> Iterator[Case]:
    targets: list[Target] = [Speedup(0.9, "flash")]
    if on_hopper():
        targets.append(Speedup(1, "cudnn"))
    for (mechanism, causal), train in product(MECHANISMS.items(), (False, True)):
        # 16k tokens and a model width of 2048 in all, as the FlashAttention papers measure.
        shapes = [
            (torch.bfloat16, Shape(16384 // length, 2048 // width, length, width))
            for width, length in product((64, 128, 256), (2048, 8192, 16384))
        ]
        drawn = Shape(rng.randint(1, 3), 24, rng.randint(2048, 12288), rng.choice((64, 128)))
        for dtype, shape in [*shapes, (torch.float16, drawn)]:
            spec = Spec("cuda", dtype, shape, train)
            quick = shape.length == 8192
            yield timed_case(mechanism, spec, partial(trial, causal=causal), targets, quick)


def cases(device: str, rng: Random) -> Iterator[Case]:
    return cuda_cases(rng) if device == "cuda" else cpu_cases(rng)


def draw(dice: Dice) -> Case:
    causal = dice.mechanism == "causal"

    def shape() -> Shape:
        drawn = dice.shape(grouped=True)
        return replace(drawn, queries=dice.size(2, 4096)) if dice.mechanism == "cross" else drawn

    spec = dice.spec(
        shape,
        lambda s: s.length / 2 if causal else s.length,
        layouts=(*STRIDED, *STRIDED, "transposed"),
    )
    long = min(spec.shape.length, spec.shape.queries or 1024) >= 1024
    targets = cpu_targets(spec.dtype, causal, spec.train) if long else []
    if spec.shape.kv_heads or not onnx_runtime.serves(spec):
        targets = [target for target in targets if getattr(target, "peer", None) != "onnx"]
    return dice.case(spec, partial(trial, causal=causal), targets)


SWEPT = [Swept("dense", draw, weight=2), Swept("causal", draw, weight=3), Swept("cross", draw)]
