"""Training steps of the Attention Free Transformer, in fp32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from random import Random
from typing import Literal

import torch

from AttentionGrid.bench import limits
from AttentionGrid.bench.aft_workload import AftSpec, AftWorkload
from AttentionGrid.bench.case import Call, Case, Limit, Measurement, Settings, Target, Trial
from AttentionGrid.bench.dice import BARE, MOST_ELEMENTS, Dice, Swept
from AttentionGrid.bench.families.memory import in_new_process, resident_bytes
from AttentionGrid.bench.race import race
from AttentionGrid.bench.targets import MemoryUnder, Share, Speedup, cpu_speedup
from AttentionGrid.bench.timing import Pace

LONG = AftSpec("local", (1, 1 << 20, 32), causal=True, size=32)
SHORT = "T=64k"


@dataclass(frozen=True)
class LessMemory:
    """Beyond its results, the peer needs `factor` times the memory that we do."""

    factor: float

    def describe(self, measurement: Measurement) -> str:
        return f"{self.factor:g}x less memory ({measurement.shares.get('memory', 0):.1f})"

    def met(self, measurement: Measurement) -> bool | None:
        ratio = measurement.shares.get("memory")
        return None if ratio is None else ratio >= self.factor


def _cuda_bytes(step: Call, results: int) -> int:
    """The most that a step holds besides its results."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before - results


def measure(spec: AftSpec, device: str, settings: Settings) -> Measurement:
    work = AftWorkload(spec, device)
    peak = {"peak": limits.arithmetic(device, torch.float32)}
    trial = Trial(work.ours(), work.peers(), work.error, spec.flops(), peak)
    result = race(trial, Pace.of(device, settings.quick), settings)
    if device == "cuda" and spec.form == "local":
        tokens, matrix = 4 * work.dout.nbytes, 4 * spec.shape[1] ** 2
        ours = _cuda_bytes(trial.ours, tokens + work.inputs[3].nbytes)
        result.shares["memory"] = _cuda_bytes(work.peer(), tokens + matrix) / ours
    return result


def _measure_long(settings: Settings) -> Measurement:
    torch.manual_seed(settings.seed)
    spec = replace(LONG, shape=(1, 1 << 16, LONG.shape[2]))
    short = AftWorkload(spec, "cpu").ours()
    short()
    work = AftWorkload(LONG, "cpu")
    before = resident_bytes("VmRSS")
    work.ours()()
    added = resident_bytes("VmHWM") - before
    trial = Trial(work.ours(), [], work.error, LONG.flops(), {SHORT: Limit(short, spec.flops())})
    result = race(trial, Pace.of("cpu", settings.quick), settings)
    return replace(result, memory=added / (3 * work.dout.nbytes))


def cases(device: str, rng: Random) -> Iterator[Case]:
    def case(spec: AftSpec, *targets: Target, quick: bool = False) -> Case:
        run = partial(measure, spec, device)
        return Case(f"aft-{spec.form}", torch.float32, str(spec), run, targets, quick)

    def local(batch: int, length: int, channels: int, causal: bool) -> AftSpec:
        return AftSpec("local", (batch, length, channels), causal, size=32)

    def faster(factor: float) -> Target:
        return cpu_speedup(factor, "pytorch", train=True)

    if device == "cuda":
        for batch, causal in ((4, False), (4, True), (1, True)):
            spec = local(batch, 4096, 256, causal)
            yield case(spec, Speedup(3, "pytorch"), LessMemory(10), quick=causal)
        return

    for causal in (False, True):
        yield case(local(32, 256, 128, causal), faster(4), quick=causal)
        yield case(local(4, 256, 256, causal), faster(4))
        yield case(local(4, 4096, 256, causal), faster(40))
        yield case(AftSpec("simple", (4, rng.randrange(1000, 4097), 256), causal), faster(4))
        yield case(AftSpec("full", (4, rng.randrange(768, 1281), 256), causal), faster(1.3))
    yield case(AftSpec("conv", (4, 2048, 256), size=31, heads=32), faster(4))
    yield case(AftSpec("conv", (16, 14, 14, 384), size=11, heads=384), faster(4))
    yield case(AftSpec("conv", (4, 56, 56, 128), size=7, heads=16), faster(4))
    yield Case(
        "aft-local",
        torch.float32,
        str(LONG),
        partial(in_new_process, _measure_long),
        [Share(0.5, SHORT), MemoryUnder(3)],
    )


def _drawn_spec(dice: Dice) -> AftSpec:
    batch, channels = dice.size(1, 32), dice.size(8, 512)
    tokens: tuple[int, ...] = (dice.length(),)
    causal = dice.chance(0.5)
    if dice.mechanism == "aft-conv":
        heads = dice.rng.choice([h for h in range(1, channels + 1) if channels % h == 0])
        size = 2 * dice.size(1, 16) + 1
        if dice.chance(0.5):
            tokens, size = (dice.size(4, 96), dice.size(4, 96)), 2 * dice.size(1, 6) + 1
        return AftSpec("conv", (batch, *tokens, channels), size=size, heads=heads)
    if dice.mechanism == "aft-local":
        return AftSpec("local", (batch, *tokens, channels), causal, dice.size(2, 64))
    form: Literal["full", "simple"] = "full" if dice.mechanism == "aft-full" else "simple"
    return AftSpec(form, (batch, *tokens, channels), causal)


def _drawn_targets(spec: AftSpec) -> list[Target]:
    length = prod(spec.shape[1:-1])
    if (
        not spec.train
        or length < 256
        or (spec.form == "local" and (spec.size > 32 or not spec.dense))
    ):
        return []
    factor = {"full": 1.3, "local": 40 if length >= 4096 else 4}.get(spec.form, 4)
    return [cpu_speedup(factor, "pytorch", train=True)]


def draw(dice: Dice) -> Case:
    """The peers of 16-bit cases work in fp32, so they cost no more."""
    while True:
        spec = replace(_drawn_spec(dice), dtype=dice.dtype, train=dice.train)
        elements, length = prod(spec.shape), spec.shape[1]
        operations = (
            100 * elements * (spec.size ** (len(spec.shape) - 2) / 4 if spec.form == "conv" else 1)
        )
        if spec.dense:
            operations += (4 * elements + 200 * length) * length
        if spec.form == "local":
            operations += 300 * elements * spec.size
        if elements <= MOST_ELEMENTS and replace(dice, dtype=torch.float32).fits(operations):
            run = partial(measure, spec, "cpu")
            return Case(
                dice.mechanism, dice.dtype, str(spec), run, _drawn_targets(spec), quick=True
            )


SWEPT = [
    Swept(f"aft-{form}", draw, BARE, weight=0.8, train_share=0.7)
    for form in ("local", "simple", "full", "conv")
]
