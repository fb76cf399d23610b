"""Rotary embedding beside the usual PyTorch form, which gets its cosines and sines ready made."""

from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from AttentionGrid import reference, rotary_embedding

from ..case import BF16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..limits import Limit
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Workload
from . import Family


def trial(case: Case) -> Trial:
    work = Workload.random(replace(case, layout="token-major"), case.shape.q)
    (x,), (_, _, length, head_dim) = work.inputs, case.shape.q
    steps = 10000.0 ** -(torch.arange(0, head_dim, 2, device=x.device).double() / head_dim)
    angles = torch.arange(length, device=x.device)[:, None] * steps.repeat(2)
    cos, sin = angles.cos().to(x), angles.sin().to(x)

    def plain(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    peers, copy = [Peer("pytorch", partial(work.step, plain))], Limit(x.clone, 2 * x.nbytes)
    error = work.against(reference.rotary_embedding)
    return Trial(work.step(rotary_embedding), peers, error, copy.work, {"peak": copy}, "B")


def rows(device: str, rng: Random) -> list[Case]:
    shape = Shape(2, 32, 8192, 128) if device == "cuda" else Shape(2, 8, 2048, 64)
    return [Case("rotary", trial, dtype, shape) for dtype in (FP32, BF16)]


def draw(sampler: CaseSampler) -> Case:
    def shape() -> Shape:
        drawn = sampler.shape()
        return replace(drawn, head_dim=drawn.head_dim + drawn.head_dim % 2)

    return sampler.fit(shape, lambda shape: 1, layouts=())


FAMILIES = [Family("rotary", rows, [Swept("rotary", trial, draw, BARE, weight=0.5, train_share=0)])]
