"""The Attention Free Transformer beside its forms in plain PyTorch."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from AttentionGrid import aft, aft_conv

from .. import limits
from ..case import FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..peers import aft as plain
from ..processes import memory_meter
from ..sampler import BARE, MOST_ELEMENTS, CaseSampler, Swept
from ..workload import Check, Form, Step, Workload, check, step

# The reference covers the weights of a few queries among this many first tokens.
CHECKED_TOKENS = 4096


@dataclass(frozen=True)
class Aft:
    form: str  # "simple", "local", "full" or "conv".
    shape: tuple[int, ...]  # [B, T, C] or [B, Y, X, C].
    causal: bool = False
    size: int = 0  # The window s, or the size of a kernel.
    heads: int = 0

    def fill(self, case: Case) -> Case:
        batch, *tokens, channels = self.shape
        windowed = self.form == "local"
        label = f"{case.mode} B{batch} T{'x'.join(map(str, tokens))} C{channels}"
        label += f" H{self.heads} k{self.size}" if self.heads else f" s{self.size}" * windowed
        case = case.but(mechanism=f"aft-{self.form}", shape=Shape(batch, 1, prod(tokens), channels))
        return case.having(label + " causal" * self.causal, spec=self)

    @property
    def weights(self) -> tuple[int, ...] | None:
        length = self.shape[1]
        return {
            "local": (length, 2 * self.size - 1),
            "full": (length, length),
            "conv": (self.heads, *[self.size] * (len(self.shape) - 2)),
        }.get(self.form)

    @property
    def dense(self) -> bool:
        """Whether the formula with a T x T matrix is a peer."""
        return self.form == "full" or (self.form == "local" and self.shape[1] <= 4096)

    def flops(self, train: bool) -> float:
        """Two multiply-adds for each channel of each pair that has a weight; six in training."""
        taps = prod(self.weights[1:]) if self.weights else 1
        pairs = prod(self.shape) * ((taps + 1) / 2 if self.causal else taps)
        return pairs * (12.0 if train else 4.0)

    def workload(self, case: Case) -> Workload:
        keys = (*self.shape[:-1], self.heads or self.shape[-1])
        return Workload.random(case, self.shape, keys, self.shape, *filter(None, [self.weights]))

    def ours(self, q: Tensor, k: Tensor, v: Tensor, w: Any = None) -> Tensor:
        if self.form == "conv":
            return aft_conv(q, k, v, w)
        return aft(q, k, v, causal=self.causal, **{"band" if self.form == "local" else "bias": w})

    def dense_rows(self, w: Tensor, length: int, rows: Tensor | None = None) -> Tensor:
        """[len(w), length] from a band or a bias, or from these `rows` of it."""
        j = torch.arange(length, device=w.device)
        offsets = j - (j if rows is None else rows)[:, None]
        if self.form == "local":
            w = pad(w, (1, 1)).gather(1, (offsets + self.size).clamp(0, 2 * self.size))
        return w.masked_fill(offsets > 0, -torch.inf) if self.causal else w

    def formula(self, *inputs: Tensor) -> Tensor:
        if self.form == "full":
            q, k, v = (x.transpose(0, 1).contiguous() for x in inputs[:3])
            return plain.dense(q, k, v, self.dense_rows(inputs[3], len(q))).transpose(0, 1)
        if self.form == "conv":
            return plain.conv(*inputs)
        form: Form = plain.local if self.form == "local" else plain.simple
        return form(*inputs, self.causal)


def _dense_peer(spec: Aft, work: Workload) -> Step:
    """The dense formula gets its best layout, [T, B, C], and a T x T matrix that is ready."""
    qkv = [x.transpose(0, 1).contiguous() for x in work.inputs[:3]]
    dout = None if work.dout is None else work.dout.transpose(0, 1).contiguous()
    w = spec.dense_rows(work.inputs[3], spec.shape[1])
    call = replace(work, inputs=[*qkv, w], dout=dout).step(plain.dense)
    return lambda: [x.transpose(0, 1) for x in call()[:4]]


def _check(spec: Aft, work: Workload) -> Check:
    """All of the first head or channel, and the weights' gradient for it or for a few rows."""
    channels = (..., slice(spec.shape[-1] // spec.heads if spec.heads else 1))
    places = [channels, (..., slice(1)), channels]
    if spec.form in ("simple", "conv"):
        return work.against(spec.formula, [*places, slice(1)])
    w, dout = work.inputs[3], work.dout
    tokens = work.against(lambda *qkv: spec.formula(*qkv, w.double()), places)
    if dout is None:
        return tokens
    length = min(spec.shape[1], CHECKED_TOKENS) if spec.causal else spec.shape[1]
    rows = torch.randint(length, (16,), device=w.device)

    def exact() -> list[Tensor]:
        q, k, v, d = (x[:, :length].transpose(0, 1).double() for x in (*work.inputs[:3], dout))
        attend, some = partial(plain.dense, q[rows].contiguous(), k, v), w[rows].double()
        train = step(lambda x: attend(spec.dense_rows(x, length, rows)), [some], d[rows])
        return [train()[1]]

    weights = check(exact, [rows])
    return lambda results: max(tokens(results), weights(results[4:]))


def trial(case: Case, spec: Aft) -> Trial:
    work = spec.workload(case)
    ours = work.step(spec.ours)
    wide = replace(work, in_fp32=case.dtype.itemsize == 2)  # Sums are far off in 16 bits.
    banded = partial(wide.step, spec.formula)
    peers = [Peer("pytorch", partial(_dense_peer, spec, wide) if spec.dense else banded)]
    if spec.form == "local" and spec.dense:  # This loses unless the band is narrow.
        peers.append(Peer("banded", banded, on_request=True))

    def beyond_results(call: Step, weight_bytes: int) -> int:
        added = memory_meter("cuda")
        call()
        return added() - 4 * work.inputs[0].nbytes - weight_bytes

    def figures(_: object) -> dict[str, Any]:
        if case.device == "cpu" or spec.form != "local":
            return {}
        theirs = beyond_results(peers[0].build(), 4 * spec.shape[1] ** 2)
        return {"memory_ratios": {"pytorch": theirs / beyond_results(ours, work.inputs[3].nbytes)}}

    peak = {"peak": limits.arithmetic(case.device, FP32)}
    return Trial(ours, peers, _check(spec, work), spec.flops(case.train), peak, figures=figures)


def long(case: Case, spec: Aft) -> Trial:
    """The memory of a step, and its rate beside that on 64k tokens."""
    short = replace(spec, shape=(1, 1 << 16, spec.shape[2]))
    limit = limits.Limit(short.workload(case).step(short.ours), short.flops(case.train))
    limit.call()
    work = spec.workload(case)
    ours, added = work.step(spec.ours), memory_meter()
    ours()
    memory = {"memory": added() / (3 * work.inputs[0].nbytes)}
    flops = spec.flops(case.train)
    return Trial(ours, [], _check(spec, work), flops, {"T=64k": limit}, figures=lambda _: memory)


def rows(seed: int) -> Cases:
    rng, case = Random(f"{seed} aft"), Case("aft", trial, FP32, train=True)
    cuda = case.but(device="cuda")
    for batch, causal in ((4, False), (4, True), (1, True)):
        yield Aft("local", (batch, 4096, 256), causal, 32).fill(cuda.but(quick=causal))
    for causal in (False, True):
        yield Aft("local", (32, 256, 128), causal, 32).fill(case.but(quick=causal))
        yield Aft("local", (4, 256, 256), causal, 32).fill(case)
        yield Aft("local", (4, 4096, 256), causal, 32).fill(case)
        yield Aft("simple", (4, rng.randrange(1000, 4097), 256), causal).fill(case)
        yield Aft("full", (4, rng.randrange(768, 1281), 256), causal).fill(case)
    yield Aft("conv", (4, 2048, 256), size=31, heads=32).fill(case)
    yield Aft("conv", (16, 14, 14, 384), size=11, heads=384).fill(case)
    yield Aft("conv", (4, 56, 56, 128), size=7, heads=16).fill(case)
    yield Aft("local", (1, 1 << 20, 32), True, 32).fill(case.but(prepare=long, isolated=True))


def _drawn(sampler: CaseSampler, form: str) -> Aft:
    batch, channels = sampler.size(1, 32), sampler.size(8, 512)
    tokens: tuple[int, ...] = (sampler.length(),)
    causal = sampler.chance(0.5)
    if form != "conv":
        window = sampler.size(2, 64) if form == "local" else 0
        return Aft(form, (batch, *tokens, channels), causal, window)
    heads = sampler.rng.choice([h for h in range(1, channels + 1) if channels % h == 0])
    size = 2 * sampler.size(1, 16) + 1
    if sampler.chance(0.5):
        tokens, size = (sampler.size(4, 96), sampler.size(4, 96)), 2 * sampler.size(1, 6) + 1
    return Aft(form, (batch, *tokens, channels), size=size, heads=heads)


def draw(form: str, sampler: CaseSampler) -> Case:
    """The peers of 16-bit cases work in fp32, so they cost no more."""
    in_fp32 = replace(sampler, case=sampler.case.but(dtype=FP32))
    while True:
        spec = _drawn(sampler, form)
        elements, length = prod(spec.shape), spec.shape[1]
        taps = spec.size ** (len(spec.shape) - 2) / 4 if form == "conv" else 1
        operations = 100 * elements * taps
        if spec.dense:
            operations += (4 * elements + 200 * length) * length
        if form == "local":
            operations += 300 * elements * spec.size
        if elements <= MOST_ELEMENTS and in_fp32.fits(operations):
            return spec.fill(sampler.case)


SWEPT = [
    Swept(f"aft-{form}", trial, partial(draw, form), BARE, weight=0.8, train_share=0.7)
    for form in ("local", "simple", "full", "conv")
]
