"""Causal training with dropout."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention
from AttentionGrid.bench import workload
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers.plain import forms
from AttentionGrid.bench.targets import cpu_speedup
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload

RATE = 0.1
WIDEST_VALUE = 512


def trial(spec: Spec) -> Trial:
    work = Workload.random(spec, workload.causal)
    length = spec.shape.length
    state = torch.get_rng_state()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        torch.set_rng_state(state)  # The same mask on every call, so that it can be checked.
        return attention(q, k, v, causal=True, dropout=RATE)

    def factors(b: int, h: int) -> Tensor:
        """The mask depends on indices alone, so columns of the identity as values reveal it."""
        zeros = torch.zeros(b + 1, h + 1, length, 1)
        outputs = [
            attend(zeros, zeros, columns.expand(b + 1, h + 1, -1, -1))[b, h]
            for columns in torch.eye(length).split(WIDEST_VALUE, dim=1)
        ]
        return (torch.cat(outputs, dim=1) != 0).double() / (1 - RATE)

    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        torch.set_rng_state(state)  # At the same cost, which a tiny call would feel.
        return scaled_dot_product_attention(q, k, v, dropout_p=RATE, is_causal=True)

    peers = [replace(peer, checked=False) for peer in forms(work, theirs, "sdpa")]
    return attention_trial(work, attend, peers, factors)


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu":
        return
    drawn = Shape(1, rng.randint(2, 4), rng.randint(2048, 2560), 64)
    for dtype, shape in (
        (torch.float32, Shape(1, 8, 2048, 64)),
        (torch.float32, drawn),
        (torch.bfloat16, Shape(1, 4, 2048, 64)),
    ):
        spec = Spec(device, dtype, shape, train=True)
        targets = [cpu_speedup(4, "sdpa", train=True)]
        yield timed_case("dropout", spec, trial, targets, quick=shape is drawn)


def draw(dice: Dice) -> Case:
    spec = dice.spec(lambda: dice.shape(most=2560), lambda shape: 2 * shape.length)
    long = spec.shape.length >= 2048
    return dice.case(spec, trial, [cpu_speedup(4, "sdpa", train=True)] if long else [])


SWEPT = [Swept("dropout", draw, BARE, weight=0.7, train_share=1)]
