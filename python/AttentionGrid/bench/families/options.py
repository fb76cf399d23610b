"""Dense attention with a learned bias, with dropout and under a boolean mask."""

from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid import reference

from .. import softmax
from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..layer import key_mask
from ..peers import sdpa
from ..processes import threads
from ..sampler import BARE, LONGEST, CaseSampler, Swept
from ..timing import Within
from ..workload import Visibility, Workload

DROPOUT = 0.1
WIDEST_VALUE = 512
MASKS = ("padding", "causal-padding", "random")


def bias(case: Case) -> Trial:
    """A learned bias for every head and pair."""
    work, size = Workload.random(case), (*case.shape.q[:3], case.shape.length)
    learned = torch.randn(size, dtype=case.dtype, device=case.device)
    work = work.on(*work.inputs, learned)
    peers = sdpa.automatic(work)
    return softmax.trial(work, lambda q, k, v, bias: ag.attention(q, k, v, bias=bias), peers)


def shared_bias(case: Case) -> Trial:
    """All sequences add to the gradient of one bias. It also stands beside itself on one thread."""

    def attend(library: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return library.attention(q, k, v, bias=bias)

    shape = case.shape
    work = Workload.random(case, shape.q, shape.kv, shape.kv, (shape.length, shape.length))
    ours, error = partial(attend, ag), work.against(partial(attend, reference))
    alone = Peer("ours on one thread", lambda: Within(work.step(ours), partial(threads, 1)))
    return work.trial(ours, [*sdpa.automatic(work), alone], error, softmax.flops(work))


def dropout(case: Case) -> Trial:
    work, length = Workload.random(case, visible=softmax.causal), case.shape.length
    state = torch.get_rng_state()

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        torch.set_rng_state(state)  # The same mask on every call, so that it can be checked.
        return ag.attention(q, k, v, causal=True, dropout=DROPOUT)

    def gains(b: int, h: int) -> Tensor:
        """The mask depends on indices alone, so columns of the identity as values reveal it."""
        zeros = torch.zeros(b + 1, h + 1, length, 1)
        outputs = [
            ours(zeros, zeros, columns.expand(b + 1, h + 1, -1, -1))[b, h]
            for columns in torch.eye(length).split(WIDEST_VALUE, dim=1)
        ]
        return (torch.cat(outputs, dim=1) != 0).double() / (1 - DROPOUT)

    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        torch.set_rng_state(state)  # At the same cost, which a tiny call would feel.
        return scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT, is_causal=True)

    return softmax.trial(work, ours, work.peers(theirs, "sdpa", checked=False), gains)


def visibility(case: Case, kind: str) -> Visibility | None:
    if kind not in MASKS:
        return softmax.causal if kind == "causal" else None
    length, last = case.shape.length, key_mask(case).sum(1) - 1
    if kind == "padding":
        return lambda b, h, i, j: j <= last[b]
    if kind == "causal-padding":
        return lambda b, h, i, j: (j <= last[b]) & (j <= i)
    pairs = (torch.rand(length, length) < 0.5).fill_diagonal_(True)
    return lambda b, h, i, j: pairs[i, j]


def masked(case: Case, kind: str) -> Trial:
    """Our SDPA drop-in reads its boolean mask in every call. The peer's is already additive."""
    work = Workload.random(case, visible=visibility(case, kind))
    mask = softmax.mask(work.visible, *work.inputs[:2])
    ours = partial(ag.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    return softmax.trial(work, ours, sdpa.masked(work))


def rows(seed: int) -> Cases:
    for prepare in (bias, dropout):
        rng = Random(f"{seed} {prepare.__name__}")
        yield (case := Case(prepare.__name__, prepare, FP32, Shape(1, 8, 2048, 64), train=True))
        yield case.but(heads=rng.randint(2, 4), length=rng.randint(2048, 2560), quick=True)
    yield case.but(dtype=BF16, heads=4)
    yield Case("shared-bias", shared_bias, FP32, Shape(16, 8, 256, 64), train=True)


def draw(sampler: CaseSampler, most: int = LONGEST) -> Case:
    return sampler.fit(lambda: sampler.shape(most=most), lambda shape: 2 * shape.length)


def draw_masked(sampler: CaseSampler) -> Case:
    kind = sampler.rng.choice(MASKS)
    return sampler.fit(lambda: sampler.shape(most=4096, grouped=True)).having(kind=kind)


SWEPT = [
    Swept("bias", bias, draw),
    Swept("dropout", dropout, partial(draw, most=2560), BARE, weight=0.7, train_share=1),
    Swept("mask", masked, draw_masked, weight=1.5),
]
