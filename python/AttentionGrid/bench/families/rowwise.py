"""Rotary embedding and the causal convolution, whose limit is a copy of their input."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

import AttentionGrid as ag
from AttentionGrid import reference

from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Trial
from ..layer import tokens
from ..limits import Limit
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Workload
from . import linear


def _trial(work: Workload, ours: Form, plain: Form, formula: Form) -> Trial:
    """The copy goes into memory that exists, or it would mostly wait for the system's pages."""
    (x,) = work.inputs
    copy = Limit(partial(x.clone().copy_, x), 2 * x.nbytes)
    peers, error = work.peers(plain), work.against(formula)
    return Trial(work.step(ours), peers, error, copy.work, {"peak": copy}, "B")


def rotary(case: Case) -> Trial:
    """The peer gets its cosines and sines ready made."""
    work = Workload.random(case.but(layout="token-major"), case.shape.q)
    (x,), (_, _, length, head_dim) = work.inputs, case.shape.q
    steps = 10000.0 ** -(torch.arange(0, head_dim, 2, device=x.device).double() / head_dim)
    angles = torch.arange(length, device=x.device)[:, None] * steps.repeat(2)
    cos, sin = angles.cos().to(x), angles.sin().to(x)

    def plain(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return _trial(work, ag.rotary_embedding, plain, reference.rotary_embedding)


def convolution(case: Case) -> Trial:
    weight = torch.randn(case.shape.d_model, 4, device=case.device) / 2

    def plain(x: Tensor) -> Tensor:
        taps = weight.to(x.dtype)[:, None]
        return silu(torch.conv1d(x.mT, taps, padding=3, groups=len(taps))[..., :-3]).mT

    ours = partial(ag.causal_conv1d, weight=weight, activation="silu")
    return _trial(tokens(case), ours, plain, plain)


def rows(seed: int) -> Cases:
    yield Case("conv1d", convolution, FP32, Shape(1, 48, 2048, 128))
    for dtype in (FP32, BF16):
        yield Case("rotary", rotary, dtype, Shape(2, 8, 2048, 64))
        yield Case("rotary", rotary, dtype, Shape(2, 32, 8192, 128), device="cuda")


def draw_rotary(sampler: CaseSampler) -> Case:
    case = sampler.fit(sampler.shape, lambda shape: 1, layouts=())
    return case.but(head_dim=case.shape.head_dim + case.shape.head_dim % 2)


SWEPT = [
    Swept("rotary", rotary, draw_rotary, BARE, weight=0.5, train_share=0),
    Swept("conv1d", convolution, linear.draw),
]
