"""For the sweep: boolean masks, through our `scaled_dot_product_attention` and PyTorch's."""

from functools import partial

import torch

from AttentionGrid import scaled_dot_product_attention
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.peers import sdpa
from AttentionGrid.bench.peers.plain import also_in_fp32
from AttentionGrid.bench.trials import attention_trial
from AttentionGrid.bench.workload import Spec, Visibility, Workload


def _visibility(spec: Spec, kind: str) -> Visibility:
    batch, length = spec.shape.batch, spec.shape.length
    last = torch.randint(length // 2, length, (batch,))
    if kind == "padding":
        return lambda b, h, i, j: j <= last[b]
    if kind == "causal-padding":
        return lambda b, h, i, j: (j <= last[b]) & (j <= i)
    pairs = (torch.rand(length, length) < 0.5).fill_diagonal_(True)
    return lambda b, h, i, j: pairs[i, j]


def trial(spec: Spec, kind: str) -> Trial:
    """The peer's mask is already additive, and ours is read in every call."""
    work = Workload.random(spec, _visibility(spec, kind))
    ours = partial(scaled_dot_product_attention, attn_mask=work.mask(), enable_gqa=True)
    return attention_trial(work, ours, also_in_fp32(work, sdpa.masked))


def draw(dice: Dice) -> Case:
    kind = dice.rng.choice(("padding", "causal-padding", "random"))
    spec = dice.spec(lambda: dice.shape(most=4096, grouped=True))
    return dice.case(spec, partial(trial, kind=kind), words=kind)


SWEPT = [Swept("mask", draw, weight=1.5)]
