"""The memory and the time of a step on very long sequences. These cases are isolated."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

import AttentionGrid as ag

from .. import softmax
from ..case import FP32, Case, Cases, Shape
from ..compare import Measurement, Trial
from ..processes import memory_meter
from ..timing import Pace, cpu_clock, median_ratio, time_in_turn
from ..workload import Form, Workload, check, step

# A piece of the sequence, and the rows at its end of the sequence that see nothing outside it.
HEAD = (slice(4096), slice(4096))
TAIL = (slice(-8192, None), slice(-4096, None))


def gated_delta(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Its decay is strong enough for the rows of TAIL to owe nothing to what comes before."""
    gate = v.new_full(v.shape[:3], 0.5)
    return ag.linear_attention(q, k, v, decay=-gate / 10, beta=gate, normalize_qk=True)


BRANCHES = ag.patterns.dilated([256, 1024, 4096], [1, 4, 16])
# The call, the piece that is checked, and about how many keys a row reads on average.
LINEAR: dict[str, tuple[Form, tuple[slice, slice], int]] = {
    "window": (partial(ag.attention, pattern=ag.patterns.window(256)), TAIL, 257),
    "dilated": (partial(ag.attention, pattern=BRANCHES, causal=True), TAIL, 169),
    "hierarchical": (partial(ag.hierarchical_attention, causal=True), HEAD, 136),
    "gated-delta": (gated_delta, TAIL, 82),  # As many keys as cost the same.
}


def _causal(case: Case) -> Trial:
    work = Workload.random(case, visible=softmax.causal)
    ours, error = partial(ag.attention, causal=True), softmax.against_reference(work)
    return work.trial(ours, [], error, softmax.flops_of(case, (case.shape.length + 1) / 2))


def weighed(case: Case, prepare: Callable[[Case], Trial] = _causal, held: int = 1) -> Measurement:
    """The memory that one step adds to the `held` sets of inputs that its trial holds."""
    prepare(case.but(batch=1, heads=2, length=256)).ours()  # Loads the code and starts threads.
    added, trial, start = memory_meter(), prepare(case), time.perf_counter()
    results = trial.ours()
    seconds, memory = time.perf_counter() - start, added() / trial.input_bytes - held
    return Measurement(trial.error(results), seconds, 1, trial.work, memory=memory)


def million(case: Case, form: str) -> Measurement:
    """Time and memory per token, beside those of a tenth of the length. The error is that of the
    output and the gradient of q, against our own float64 run on one piece."""
    ours, (piece, rows), keys = LINEAR[form]
    steps, peaks = {}, []
    # The first loads the code and starts the threads. The peak never falls, so the lengths rise.
    for length in (4096, case.shape.length // 10, case.shape.length):
        added, work = memory_meter(), Workload.random(case.but(length=length))
        steps[str(length)] = work.step(ours)
        steps[str(length)]()
        peaks.append(added())
    del steps["4096"]

    *qkv, dout = (x[:, :, piece].double() for x in (*work.inputs, work.dout) if x is not None)
    exact = [x[:, :, rows] for x in step(ours, qkv, dout)()]
    error = check(lambda: exact, [(..., rows, slice(None))] * 2)(work.step(ours)())

    short, long = time_in_turn(steps, Pace(cpu_clock, 0.5, 2, most_rounds=3)).values()
    shares = {
        "tokens/s of 100k": 10 * median_ratio(short, long),
        "tokens/byte of 100k": 10 * peaks[1] / peaks[2],
    }
    flops = softmax.flops_of(case, keys)
    return Measurement(error, statistics.median(long), len(long), flops, shares=shares)


def rows(seed: int) -> Cases:
    yield (case := Case("memory", weighed, FP32, Shape(1, 1, 65536, 64), train=True, isolated=True))
    case = case.but(mechanism="million", prepare=million, length=1024000)
    yield from (case.having(f"{form} {case.detail}", form=form) for form in LINEAR)
