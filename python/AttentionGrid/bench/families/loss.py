"""`linear_cross_entropy` beside the plain formula and PyTorch's own chunked form.

The shape's length is the number of tokens, and its head width that of the model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from AttentionGrid import linear_cross_entropy, reference

from ..case import BF16, FP16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..processes import in_new_process, memory_meter
from ..sampler import CaseSampler, Swept
from ..workload import Form, Step, Workload

CHECKED_ROWS = 256


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight), targets)


def _exact(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The reference, a few rows at a time."""
    total = partial(reference.linear_cross_entropy, reduction="sum")
    chunks = zip(hidden.split(CHECKED_ROWS), targets.split(CHECKED_ROWS), strict=True)
    sums = [checkpoint(total, rows, weight, wanted, use_reentrant=False) for rows, wanted in chunks]
    return torch.stack(sums).sum() / len(hidden)


def _workload(case: Case, classes: int) -> tuple[Workload, Callable[[Form], Form]]:
    """The hidden states and the weight, and a function that gives a loss its targets."""
    rows, d_model = case.shape.length, case.shape.d_model
    sizes = (rows, d_model), (classes, d_model)
    hidden, weight = Workload.random(case.but(train=False), *sizes).inputs
    targets = torch.randint(classes, (rows,), device=case.device)
    # float16 trains under a loss scale.
    dout = hidden.new_tensor(rows if case.dtype is FP16 else 1) if case.train else None
    work = Workload(case, [hidden, weight.mul_(d_model**-0.5)], dout)
    return work, lambda loss: lambda hidden, weight: loss(hidden, weight, targets)


def _memory_ratio(case: Case, classes: int) -> float:
    """Of what a step adds at its peak, gradients included. Ours, the lower, goes first."""
    # The first starts the code and the threads.
    for each, size in ((case.but(length=64), 256), (case, classes)):
        work, with_targets = _workload(each, size)
        added, peaks = memory_meter(case.device), []
        for loss in (linear_cross_entropy, _eager):
            work.step(with_targets(loss))()
            peaks.append(added())
    return peaks[1] / peaks[0]


def weighs_memory(case: Case) -> bool:
    """Memory counts where the logits outweigh the weight, whose gradient everyone holds."""
    length, classes = case.shape.length, case.options["classes"]
    return not case.swept and length >= 4 * case.shape.d_model and length * classes >= 1 << 24


def trial(case: Case, classes: int) -> Trial:
    work, with_targets = _workload(case, classes)
    rows, d_model = work.inputs[0].shape

    def chunked() -> Step:
        # Its default chunks are far smaller, and slower.
        size = 8192 if case.device == "cuda" else 1024
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        return work.step(with_targets(partial(functional.linear_cross_entropy, options=options)))

    def figures(_: object) -> dict[str, Any]:
        if not weighs_memory(case):
            return {}
        return {"memory_ratios": {"eager": in_new_process(_memory_ratio, case, classes)}}

    peers = [work.peer("eager", with_targets(_eager))]
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        peers.append(Peer("chunked", chunked))
    flops = (6 if case.train else 2) * rows * classes * d_model
    ours, error = with_targets(linear_cross_entropy), work.against(with_targets(_exact))
    return replace(work.trial(ours, peers, error, flops), figures=figures)


def rows(seed: int) -> Cases:
    def row(dtype: torch.dtype, length: int, d_model: int, classes: int, **fields: Any) -> Case:
        case = Case("loss", trial, dtype, Shape(1, 1, length, d_model), train=True).but(**fields)
        return case.having(f"{case.mode} N{length} C{d_model} V{classes}", classes=classes)

    rng = Random(f"{seed} loss")
    for sizes in ((32, 64, 256), (4096, 128, 256), (512, 768, 50257), (4096, 128, 32000)):
        yield row(FP32, *sizes)
    yield row(FP32, 4096, 768, 16000)
    yield row(FP32, 4096, 256, 32000, train=False)
    yield row(BF16, 2048, 64, 8192)
    yield row(FP32, rng.randint(100, 3000), 256, rng.randint(1000, 20000))
    yield row(BF16, 16384, 768, 50257, device="cuda")
    yield row(BF16, 32768, 2048, 128256, device="cuda")


def draw(sampler: CaseSampler) -> Case:
    # Eager's products on 16-bit numbers can be fifty times slower than on fp32.
    slowdown = 10 if sampler.case.dtype.itemsize == 2 else 1
    while True:
        length, d_model = sampler.length(most=16384), sampler.size(16, 2048)
        classes = sampler.length(2, 1 << 17)
        if sampler.fits(2 * slowdown * max(length, 64) * (d_model + 64) * classes):
            case = sampler.case.but(shape=Shape(1, 1, length, d_model))
            return case.having(f"{case.detail} V{classes}", classes=classes)


SWEPT = [Swept("loss", trial, draw, ["function"], 0.5, train_share=0.8)]
