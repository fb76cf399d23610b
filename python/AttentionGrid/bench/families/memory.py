"""The memory that a training step on 64k causal tokens adds to q, k and v."""

import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import torch

from AttentionGrid import attention
from AttentionGrid.bench import workload
from AttentionGrid.bench.case import Case, Measurement, Settings
from AttentionGrid.bench.reference import Reference
from AttentionGrid.bench.targets import MemoryUnder
from AttentionGrid.bench.workload import Shape, Spec, Workload

Result = TypeVar("Result")


def resident_bytes(field: str) -> int:
    """From Linux's own account: getrusage would report the parent's peak in a child."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Whose peak memory owes nothing to earlier rows."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def _train_once(spec: Spec, seed: int) -> Measurement:
    torch.manual_seed(seed)
    attend = partial(attention, causal=True)
    # A small step first loads the code and starts the threads.
    Workload.random(replace(spec, shape=Shape(1, 2, 256, spec.shape.width))).step(attend)()

    before = resident_bytes("VmRSS")
    work = Workload.random(spec, workload.causal)
    reference = Reference(work)
    start = time.perf_counter()
    result = work.step(attend)()
    seconds = time.perf_counter() - start
    inputs = sum(tensor.nbytes for tensor in work.inputs)
    added = resident_bytes("VmHWM") - before - inputs
    error = reference.error(result)
    return Measurement(error, seconds, rounds=1, work=work.flops(), memory=added / inputs)


def measure(spec: Spec, settings: Settings) -> Measurement:
    return in_new_process(_train_once, spec, settings.seed)


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device == "cpu":
        spec = Spec(device, torch.float32, Shape(1, 1, 65536, 64), train=True)
        yield Case("memory", spec.dtype, str(spec), partial(measure, spec), [MemoryUnder(3)])
