"""Causal attention within hash buckets."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention, patterns
from AttentionGrid.bench import reordered
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers.compiled import flex_with_new_mask
from AttentionGrid.bench.reordered import put, take
from AttentionGrid.bench.workload import Spec, Visibility, Workload

BUCKET_SIZE = 1024  # On average.


def same_bucket(ids: Tensor) -> Visibility:
    return lambda b, h, i, j: (ids[b, h, i] == ids[b, h, j]) & (j <= i)


def trial(spec: Spec, buckets: int | None = None) -> Trial:
    batch, heads, length = spec.shape.batch, spec.shape.heads, spec.shape.length
    buckets = buckets or length // BUCKET_SIZE
    ids = torch.randint(buckets, (batch, heads, length), dtype=torch.int32, device=spec.device)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, patterns.buckets(ids, ids), causal=True)

    def plain(*qkv: Tensor) -> Tensor:
        """Each bucket as a causal sequence of its own, padded at the end to the largest."""
        members = ids[:, :, None] == torch.arange(buckets, device=ids.device)[:, None]
        rank = members.cumsum(3).gather(2, ids[:, :, None].long()).squeeze(2) - 1
        size = int(rank.max()) + 1
        slots = ids * size + rank
        q, k, v = (put(x, slots, buckets * size).view(batch, -1, size, x.shape[3]) for x in qkv)
        out = scaled_dot_product_attention(q, k, v, is_causal=True)
        return take(out.reshape(batch, heads, buckets * size, -1), slots)

    def flex(*qkv: Tensor) -> Tensor:
        sorted_ids, order = ids.sort(stable=True)
        q, k, v = (take(x, order) for x in qkv)
        return put(flex_with_new_mask(q, k, v, same_bucket(sorted_ids)), order, length)

    return reordered.trial(spec, Workload.random(spec, same_bucket(ids)), ours, plain, flex)


def cases(device: str, rng: Random) -> Iterator[Case]:
    return reordered.cases("hash", trial, device, rng)


def draw(dice: Dice) -> Case:
    buckets = dice.size(2, 64)
    spec = dice.spec(dice.shape, lambda shape: shape.length / buckets + 4 * buckets)
    targets = reordered.cpu_targets(spec, spec.shape.length / buckets / 2)
    return dice.case(spec, partial(trial, buckets=buckets), targets, f"buckets-{buckets}")


SWEPT = [Swept("hash", draw, BARE)]
