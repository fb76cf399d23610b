"""Rotary embedding beside the usual PyTorch form, which gets its cosines and sines ready made."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from AttentionGrid import rotary_embedding
from AttentionGrid.bench.case import Case, Limit, Peer, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers.plain import round_up
from AttentionGrid.bench.targets import Speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Shape, Spec


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def trial(spec: Spec) -> Trial:
    s = spec.shape
    x = torch.randn(s.batch, s.length, s.heads, s.width, dtype=spec.dtype, device=spec.device)
    x = x.transpose(1, 2)
    steps = 10000.0 ** -(torch.arange(0, s.width, 2, device=spec.device).double() / s.width)
    angles = torch.arange(s.length, device=spec.device)[:, None] * steps.repeat(2)
    exact = _turned(x.double(), angles.cos(), angles.sin())
    cos, sin = angles.cos().to(spec.dtype), angles.sin().to(spec.dtype)
    return Trial(
        ours=lambda: rotary_embedding(x),
        peers=[Peer("pytorch", lambda: lambda: _turned(x, cos, sin))],
        error=lambda result: float((result - exact).norm() / exact.norm()),
        work=2 * x.nbytes,
        limits={"peak": Limit(x.clone, 2 * x.nbytes)},
        unit="B",
    )


def cases(device: str, rng: Random) -> Iterator[Case]:
    shape = Shape(2, 32, 8192, 128) if device == "cuda" else Shape(2, 8, 2048, 64)
    for dtype in (torch.float32, torch.bfloat16):
        yield timed_case("rotary", Spec(device, dtype, shape), trial, [Speedup(2)])


def draw(dice: Dice) -> Case:
    def shape() -> Shape:
        drawn = dice.shape()
        return replace(drawn, width=round_up(drawn.width, 2))

    return dice.case(dice.spec(shape, lambda shape: 1, layouts=()), trial)


SWEPT = [Swept("rotary", draw, BARE, weight=0.5, train_share=0)]
