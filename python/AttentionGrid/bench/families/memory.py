"""The memory and the time of a training step on very long sequences. These cases are isolated."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

from torch import Tensor

from AttentionGrid import attention, hierarchical_attention, linear_attention, patterns

from .. import softmax
from ..case import FP32, Case, Shape
from ..compare import Measurement
from ..processes import memory_meter
from ..timing import Pace, cpu_clock, median_ratio, time_in_turn
from ..workload import Form, Workload, check, step
from . import Family

# A piece of the sequence, and the rows at its end of the sequence that see nothing outside it.
HEAD = (slice(4096), slice(4096))
TAIL = (slice(-8192, None), slice(-4096, None))


def gated_delta(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Its decay is strong enough for the rows of TAIL to owe nothing to what comes before."""
    gate = v.new_full(v.shape[:3], 0.5)
    return linear_attention(q, k, v, decay=-gate / 10, beta=gate, normalize_qk=True)


BRANCHES = patterns.dilated([256, 1024, 4096], [1, 4, 16])
# The call, the piece that is checked, and about how many keys a row reads on average.
LINEAR: dict[str, tuple[Form, tuple[slice, slice], int]] = {
    "window": (partial(attention, pattern=patterns.window(256)), TAIL, 257),
    "dilated": (partial(attention, pattern=BRANCHES, causal=True), TAIL, 169),
    "hierarchical": (partial(hierarchical_attention, causal=True), HEAD, 136),
    "gated-delta": (gated_delta, TAIL, 82),  # As many keys as cost the same.
}


def _workload(case: Case, length: int) -> Workload:
    return Workload.random(replace(case, shape=replace(case.shape, length=length)))


def causal(case: Case) -> Measurement:
    """The memory that one step adds to q, k and v."""
    ours = partial(attention, causal=True)
    small = replace(case.shape, batch=1, heads=2, length=256)
    Workload.random(replace(case, shape=small)).step(ours)()  # Loads the code and starts threads.

    added = memory_meter()
    work = Workload.random(case, visible=softmax.causal)
    error = softmax.against_reference(work)
    start = time.perf_counter()
    results = work.step(ours)()
    seconds = time.perf_counter() - start
    memory = added() / sum(x.nbytes for x in work.inputs) - 1
    return Measurement(error(results), seconds, 1, softmax.flops(work), memory=memory)


def million(case: Case, form: str) -> Measurement:
    """Time and memory per token, beside those of a tenth of the length. The error is that of the
    output and the gradient of q, against our own float64 run on one piece."""
    ours, (piece, rows), keys = LINEAR[form]
    _workload(case, 4096).step(ours)()  # Loads the code and starts the threads.

    steps, peaks = {}, []
    for length in (case.shape.length // 10, case.shape.length):  # The lower peak goes first.
        added = memory_meter()
        work = _workload(case, length)
        steps[str(length)] = work.step(ours)
        steps[str(length)]()
        peaks.append(added())

    *qkv, dout = (x[:, :, piece].double() for x in (*work.inputs, work.dout) if x is not None)
    exact = [x[:, :, rows] for x in step(ours, qkv, dout)()]
    error = check(lambda: exact, [(..., rows, slice(None))] * 2)(work.step(ours)())

    short, long = time_in_turn(steps, Pace(cpu_clock, 0.5, 2, most_rounds=3)).values()
    shares = {
        "tokens/s of 100k": 10 * median_ratio(short, long),
        "tokens/byte of 100k": 10 * peaks[0] / peaks[1],
    }
    flops = softmax.flops_of(case, keys)
    return Measurement(error, statistics.median(long), len(long), flops, shares=shares)


def rows(device: str, rng: Random) -> Iterator[Case]:
    if device == "cpu":
        case = Case("memory", causal, FP32, Shape(1, 1, 65536, 64), train=True, isolated=True)
        yield case
        case = replace(case, mechanism="million", prepare=million, shape=Shape(1, 1, 1024000, 64))
        yield from (case.having(f"{form} {case.detail}", form=form) for form in LINEAR)


FAMILIES = [Family("memory", rows)]
