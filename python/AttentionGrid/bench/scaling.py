"""`attentiongrid bench --plot`: the time and memory of a training step against its length."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from AttentionGrid import attention

from . import softmax
from .case import FP32, Case, Shape
from .families.aft import Aft
from .families.memory import LINEAR
from .peers import sdpa
from .processes import in_new_process, memory_meter
from .timing import Call, cpu_clock
from .workload import Form, Visibility, Workload

HEADS, HEAD_DIM = 2, 64
LENGTHS = tuple(1 << power for power in range(10, 18))
FORMATS = (".png", ".svg", ".pdf")

# A curve ends with its first step that takes longer than this.
LONGEST_SECONDS = 0.8


class Point(NamedTuple):
    length: int
    seconds: float
    peak_bytes: int  # With the inputs.


def _work(length: int, visible: Visibility | None = None) -> Workload:
    case = Case("plot", _curve, FP32, Shape(1, HEADS, length, HEAD_DIM), train=True)
    return Workload.random(case, visible=visible)


def _aft(length: int) -> Call:
    spec = Aft("local", (1, length, HEADS * HEAD_DIM), True, 32)
    return spec.workload(_work(1).case).step(spec.ours)


FORMS: dict[str, Form] = {"causal": partial(attention, causal=True)} | {
    name: x[0] for name, x in LINEAR.items()
}
STEPS: dict[str, Callable[..., Call]] = {
    "SDPA, window mask": lambda length: sdpa.masked(_work(length, softmax.window(256)))[0].build(),
    "SDPA, causal": lambda length: sdpa.automatic(_work(length), is_causal=True)[0].build(),
    **{name: lambda length, form=form: _work(length).step(form) for name, form in FORMS.items()},
    "AFT-local": _aft,
}


def _curve(name: str, lengths: Sequence[int]) -> list[Point]:
    """The peak never falls, so the lengths rise."""
    STEPS[name](64)()  # Loads the code and starts the threads.
    added = memory_meter()
    points: list[Point] = []
    for length in lengths:
        step = STEPS[name](length)
        times = [cpu_clock(step, 1)]
        peak = added()
        while len(times) < 9 and sum(times) < LONGEST_SECONDS / 2:
            times.append(cpu_clock(step, 1))
        del step
        points.append(Point(length, min(times), peak))
        if min(times) > LONGEST_SECONDS:
            break
    return points


def measure(name: str) -> list[Point]:
    return in_new_process(_curve, name, LENGTHS)


def check_destination(path: Path) -> None:
    """Raises for what would otherwise fail only after all the measuring."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"--plot: got {str(path)!r}; expected a name that ends in {', '.join(FORMATS)}"
        )
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot: got {str(path)!r}; expected a file in a folder that exists")
    if sys.platform != "linux":
        raise ValueError("--plot needs Linux, to read the peak memory")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; the `plots` extra installs it")


def draw(curves: dict[str, list[Point]], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 3.8), dpi=100, layout="constrained")
    time, memory = figure.subplots(1, 2)
    peers = iter(("0.6", "0.15"))
    for name, points in curves.items():
        style = {"linestyle": "--", "color": next(peers)} if name.startswith("SDPA") else {}
        lengths, seconds, peaks = zip(*points, strict=True)
        time.plot(lengths, [x * 1e3 for x in seconds], marker=".", label=name, **style)
        memory.plot(lengths, [x / 2**20 for x in peaks], marker=".", **style)
    for axes, label in ((time, "Time, ms"), (memory, "Peak memory with the inputs, MiB")):
        axes.set(xscale="log", yscale="log", xlabel="Tokens", ylabel=label)
        axes.set_xticks(LENGTHS, [f"{length // 1024}k" for length in LENGTHS])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    title = f"Forward and backward, fp32, {HEADS} heads of width {HEAD_DIM} ({hardware})"
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path)
