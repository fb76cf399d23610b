"""Causal attention in which each head drops half of its queries and half of its keys."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor

from AttentionGrid import attention, patterns
from AttentionGrid.bench import reordered
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers import sdpa
from AttentionGrid.bench.peers.compiled import flex_with_new_mask
from AttentionGrid.bench.reordered import put, take
from AttentionGrid.bench.workload import Spec, Workload


def kept_first(keep: Tensor) -> Tensor:
    """The kept positions in order, then dropped ones up to whole tiles of 128."""
    count = -(-int(keep.sum(2).max()) // 128) * 128
    return keep.logical_not().to(torch.uint8).argsort(stable=True)[:, :, :count]


def trial(spec: Spec) -> Trial:
    batch, heads, length = spec.shape.batch, spec.shape.heads, spec.shape.length
    q_keep, k_keep = (torch.rand(batch, heads, length, device=spec.device) < 0.5 for _ in "qk")
    q_keep[:, :, 0] = k_keep[:, :, 0] = True  # Peers disagree on a row that sees nothing.

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return q_keep[b, h, i] & k_keep[b, h, j] & (j <= i)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, patterns.keep(q_keep, k_keep), causal=True)

    def compacted(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys = kept_first(q_keep), kept_first(k_keep)
        q_at, k_at = queries.int(), keys.where(k_keep.gather(2, keys), length).int()
        qkv = take(q, queries), take(k, keys), take(v, keys)
        out = attend(*qkv, lambda b, h, i, j: k_at[b, h, j] <= q_at[b, h, i])
        return put(out * q_keep.gather(2, queries)[..., None], queries, length)

    plain, flex = partial(compacted, sdpa.with_new_mask), partial(compacted, flex_with_new_mask)
    return reordered.trial(spec, Workload.random(spec, visible), ours, plain, flex)


def cases(device: str, rng: Random) -> Iterator[Case]:
    return reordered.cases("qk-drop", trial, device, rng)


def draw(dice: Dice) -> Case:
    spec = dice.spec(dice.shape, lambda shape: shape.length / 2)
    return dice.case(spec, trial, reordered.cpu_targets(spec, spec.shape.length / 4))


SWEPT = [Swept("qk-drop", draw, BARE)]
