"""`linear_cross_entropy` beside the plain formula and PyTorch's own chunked form."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

from AttentionGrid import linear_cross_entropy
from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Call, Case, Measurement, Peer, Settings, Target, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.families.memory import resident_bytes
from AttentionGrid.bench.race import race
from AttentionGrid.bench.reference import worst_error
from AttentionGrid.bench.targets import Speedup
from AttentionGrid.bench.timing import Pace
from AttentionGrid.bench.workload import Shape, Spec, Step

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
CHECKED_ROWS = 256


@dataclass
class WithMemory(Measurement):
    """The bytes that one step adds at its peak, gradients included."""

    our_bytes: int = 0
    eager_bytes: int = 0


@dataclass(frozen=True)
class MemoryShare:
    """At most `fraction` of the peak memory of the plain formula."""

    fraction: float

    def _share(self, measurement: Measurement) -> float | None:
        if isinstance(measurement, WithMemory):
            return measurement.our_bytes / measurement.eager_bytes
        return None

    def describe(self, measurement: Measurement) -> str:
        share = self._share(measurement)
        return f"{self.fraction:.0%} eager's memory" + ("" if share is None else f" ({share:.0%})")

    def met(self, measurement: Measurement) -> bool | None:
        share = self._share(measurement)
        return None if share is None else share <= self.fraction


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight), targets)


def _inputs(spec: Spec, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens of the batch, each as wide as all heads together."""
    s = spec.shape
    rows, width = s.batch * s.length, s.heads * s.width
    hidden = torch.randn(rows, width, dtype=spec.dtype, device=spec.device)
    weight = torch.randn(classes, width, dtype=spec.dtype, device=spec.device).mul_(width**-0.5)
    targets = torch.randint(classes, (rows,), device=spec.device)
    return hidden.requires_grad_(spec.train), weight.requires_grad_(spec.train), targets


def _step(loss_of: Loss, hidden: Tensor, weight: Tensor, targets: Tensor) -> Step:
    if not hidden.requires_grad:
        return lambda: (loss_of(hidden, weight, targets),)
    # float16 trains under a loss scale.
    scale = len(targets) if hidden.dtype is torch.float16 else 1

    def train() -> tuple[Tensor, ...]:
        loss = loss_of(hidden, weight, targets)
        return loss.detach(), *torch.autograd.grad(
            loss, (hidden, weight), torch.full_like(loss, scale)
        )

    return train


def _exact(hidden: Tensor, weight: Tensor, targets: Tensor) -> list[Tensor]:
    """The formula in float64, a few rows at a time."""
    h, w = (x.detach().double().requires_grad_(x.requires_grad) for x in (hidden, weight))
    scale = len(targets) if hidden.dtype is torch.float16 else 1
    total = h.new_zeros(())
    for start in range(0, len(targets), CHECKED_ROWS):
        rows = slice(start, start + CHECKED_ROWS)
        loss = _eager(h[rows], w, targets[rows]) * len(targets[rows]) / len(targets)
        total += loss.detach()
        if loss.requires_grad:
            (loss * scale).backward()
    return [total, *(x.grad for x in (h, w) if x.grad is not None)]


def trial(spec: Spec, classes: int = 1000) -> Trial:
    inputs = hidden, weight, _ = _inputs(spec, classes)
    exact = _exact(*inputs)

    def chunked() -> Call:
        # Its default chunks are far smaller, and slower.
        rows = 8192 if hidden.is_cuda else 1024
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        return _step(partial(functional.linear_cross_entropy, options=options), *inputs)

    peers = [Peer("eager", lambda: _step(_eager, *inputs))]
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        peers.append(Peer("chunked", chunked))
    return Trial(
        ours=_step(linear_cross_entropy, *inputs),
        peers=peers,
        error=lambda result: worst_error(result, zip(result, exact, strict=True)),
        work=(6 if spec.train else 2) * len(hidden) * weight.numel(),
        limits={"peak": limits.arithmetic(spec.device, spec.dtype)},
    )


def _added_bytes(spec: Spec, classes: int) -> list[int]:
    """Ours goes first, since the peak of a process never falls."""
    losses = (linear_cross_entropy, _eager)
    for loss in losses:  # Loads the code and starts the threads.
        _step(loss, *_inputs(replace(spec, shape=replace(spec.shape, length=64)), 256))()
    inputs = _inputs(spec, classes)
    on_gpu = spec.device == "cuda"
    before = torch.cuda.memory_allocated() if on_gpu else resident_bytes("VmRSS")
    peaks = []
    for loss in losses:
        _step(loss, *inputs)()
        peaks.append(torch.cuda.max_memory_allocated() if on_gpu else resident_bytes("VmHWM"))
    return [peak - before for peak in peaks]


def measure(spec: Spec, classes: int, with_memory: bool, settings: Settings) -> Measurement:
    timed = race(trial(spec, classes), Pace.of(spec.device, settings.quick), settings)
    if not with_memory:
        return timed
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        ours, eager = child.submit(_added_bytes, spec, classes).result()
    return WithMemory(**vars(timed), our_bytes=ours, eager_bytes=eager)


def _case(
    device: str, dtype: torch.dtype, rows: int, width: int, classes: int, train: bool = True
) -> Case:
    """Memory is a target where the logits outweigh the weight, whose gradient everyone holds."""
    spec = Spec(device, dtype, Shape(1, 1, rows, width), train)
    with_memory = rows >= 4 * width and rows * classes >= 1 << 24
    targets: list[Target] = [Speedup(1), *[MemoryShare(0.25)] * with_memory]
    detail = f"{'train' if train else 'forward'} N{rows} C{width} V{classes}"
    return Case("loss", dtype, detail, partial(measure, spec, classes, with_memory), targets)


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device == "cuda":
        yield _case(device, torch.bfloat16, 16384, 768, 50257)
        yield _case(device, torch.bfloat16, 32768, 2048, 128256)
        return
    yield _case(device, torch.float32, 32, 64, 256)
    yield _case(device, torch.float32, 4096, 128, 256)
    yield _case(device, torch.float32, 512, 768, 50257)
    yield _case(device, torch.float32, 4096, 128, 32000)
    yield _case(device, torch.float32, 4096, 768, 16000)
    yield _case(device, torch.float32, 4096, 256, 32000, train=False)
    yield _case(device, torch.bfloat16, 2048, 64, 8192)
    yield _case(device, torch.float32, rng.randint(100, 3000), 256, rng.randint(1000, 20000))


def draw(dice: Dice) -> Case:
    # Eager's products on 16-bit numbers can be fifty times slower than on fp32.
    slowdown = 10 if dice.dtype.itemsize == 2 else 1
    while True:
        rows, width, classes = dice.length(most=16384), dice.size(16, 2048), dice.length(2, 1 << 17)
        if dice.fits(2 * slowdown * max(rows, 64) * (width + 64) * classes):
            break
    spec = Spec("cpu", dice.dtype, Shape(1, 1, rows, width), dice.train)
    return dice.case(spec, partial(trial, classes=classes), words=f"V{classes}")


SWEPT = [Swept("loss", draw, ("function",), weight=0.5, train_share=0.8)]
