"""A training step on a million tokens, per token, beside one on a tenth of them."""

import statistics
from collections.abc import Iterator
from functools import partial
from random import Random

import torch

from AttentionGrid import attention, hierarchical_attention, patterns
from AttentionGrid.bench.case import Case, Measurement, Settings
from AttentionGrid.bench.families.memory import in_new_process, resident_bytes
from AttentionGrid.bench.reference import worst_error
from AttentionGrid.bench.targets import Share
from AttentionGrid.bench.timing import Pace, cpu_clock, median_ratio, time_in_turn
from AttentionGrid.bench.workload import Attend, Shape, Spec, Workload

SHORT, LONG = 25 * 4096, 250 * 4096
TIME, MEMORY = "tokens/s of 100k", "tokens/byte of 100k"

# A piece of the sequence, and the rows of it that see nothing outside it.
HEAD = (slice(4096), slice(None))
TAIL = (slice(-8192, None), slice(4096, None))

BRANCHES = patterns.dilated([256, 1024, 4096], [1, 4, 16])
# The call, the piece that is checked, and about how many keys a row reads on average.
MECHANISMS: dict[str, tuple[Attend, tuple[slice, slice], int]] = {
    "window": (partial(attention, pattern=patterns.window(256)), TAIL, 257),
    "dilated": (partial(attention, pattern=BRANCHES, causal=True), TAIL, 169),
    "hierarchical": (partial(hierarchical_attention, causal=True), HEAD, 136),
}


def _spec(length: int) -> Spec:
    return Spec("cpu", torch.float32, Shape(1, 1, length, 64), train=True)


def _error(mechanism: str, work: Workload, result: tuple[torch.Tensor, ...]) -> float:
    """Of the output and the gradient of q, against a float64 run on one piece."""
    attend, (piece, rows), _ = MECHANISMS[mechanism]
    assert work.dout is not None
    q, k, v = (x.detach()[:, :, piece].double().requires_grad_() for x in work.inputs)
    exact = Workload(q, k, v, work.dout[:, :, piece].double()).step(attend)()
    pairs = zip(result[:2], exact[:2], strict=True)
    return worst_error(result, ((x[:, :, piece][:, :, rows], y[:, :, rows]) for x, y in pairs))


def _train(mechanism: str, seed: int) -> Measurement:
    torch.manual_seed(seed)
    attend, _, keys = MECHANISMS[mechanism]
    Workload.random(_spec(4096)).step(attend)()  # Loads the code and starts the threads.

    # The peak never falls, so the short sequence goes first.
    steps, memory = {}, {}
    for length in (SHORT, LONG):
        before = resident_bytes("VmRSS")
        work = Workload.random(_spec(length))
        steps[length] = work.step(attend)
        result = steps[length]()
        memory[length] = (resident_bytes("VmHWM") - before) / length
        error = _error(mechanism, work, result)
        del result

    calls = {str(length): step for length, step in steps.items()}
    short, long = time_in_turn(calls, Pace(cpu_clock, 0.5, 2, most_rounds=3)).values()
    shares = {TIME: median_ratio(short, long) * LONG / SHORT, MEMORY: memory[SHORT] / memory[LONG]}
    flops = 3.5 * 4 * work.q.numel() * keys
    return Measurement(error, statistics.median(long), len(long), flops, shares=shares)


def measure(mechanism: str, settings: Settings) -> Measurement:
    return in_new_process(_train, mechanism, settings.seed)


def cases(device: str, rng: Random) -> Iterator[Case]:
    targets = [Share(1 / 1.5, TIME), Share(1 / 1.5, MEMORY)]
    for mechanism in MECHANISMS if device == "cpu" else ():
        detail = f"{mechanism} {_spec(LONG)}"
        yield Case("million", torch.float32, detail, partial(measure, mechanism), targets)
