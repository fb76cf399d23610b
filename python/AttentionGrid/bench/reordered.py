"""What the families share whose patterns sort, compact or stride the tokens of each head."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random

import torch
from torch import Tensor

from AttentionGrid import attention
from AttentionGrid.bench.case import Case, Limit, Peer, Target, Trial
from AttentionGrid.bench.peers import compiled, sdpa
from AttentionGrid.bench.peers.plain import forms
from AttentionGrid.bench.targets import Share, Speedup, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Workload

# Up to this length a dense mask can be quicker than moving the tokens.
SHORT = 512


def _flat(index: Tensor, length: int) -> Tensor:
    """Positions [B, H, M] within heads of `length` tokens, as rows of all heads in a run."""
    batch, heads, _ = index.shape
    starts = torch.arange(batch * heads, device=index.device).view(batch, heads, 1) * length
    return (index + starts).flatten()


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[b, h, index[b, h]], by whole rows, which is far faster than `gather`."""
    rows = x.flatten(0, 2).index_select(0, _flat(index, x.shape[2]))
    return rows.view(*index.shape, -1)


def put(x: Tensor, index: Tensor, length: int) -> Tensor:
    """The reverse of `take`: heads of `length` tokens, with zeros where no index points."""
    batch, heads, _, width = x.shape
    rows = x.new_zeros(batch * heads * length, width)
    return rows.index_copy_(0, _flat(index, length), x.flatten(0, 2)).view(batch, heads, -1, width)


def trial(spec: Spec, work: Workload, ours: Attend, plain: Attend, flex: Attend) -> Trial:
    """Each contender does its own sorting and mask building in every call."""
    peers = forms(work, plain)
    if spec.shape.length <= SHORT and work.visible is not None:
        peers += forms(work, partial(sdpa.with_new_mask, visible=work.visible), "sdpa")
    if spec.device == "cuda":
        peers += [compiled.plain_form(work, plain), Peer("flex", partial(work.step, flex))]
        return attention_trial(work, ours, peers)
    return beside_dense(attention_trial(work, ours, peers), spec)


def beside_dense(common: Trial, spec: Spec) -> Trial:
    """Adds the rate of our dense attention as a limit."""
    shape = replace(spec.shape, length=1024)
    if spec.light_check:
        shape = replace(shape, batch=1, heads=min(shape.batch * shape.heads, 2))
    dense = Workload.random(replace(spec, shape=shape, compiled=False))
    dense_rate = Limit(dense.step(attention), dense.flops())
    return replace(common, limits={**common.limits, "dense": dense_rate})


def cpu_targets(spec: Spec, keys_seen: float) -> list[Target]:
    """For sequences of 1,024 tokens or more, whose rows see `keys_seen` keys on average."""
    if spec.shape.length < 1024:
        return []
    faster = cpu_speedup(2, None, spec.train)
    return [faster, Share(0.6, "dense")] if keys_seen >= 256 else [faster]


def cases(
    mechanism: str, prepare: Callable[[Spec], Trial], device: str, rng: Random
) -> Iterator[Case]:
    """Lengths are multiples of 1,024 and head counts multiples of 4."""
    if device == "cuda":
        variants = [(torch.bfloat16, Shape(1, 16, 16384, 128))]
    else:
        drawn = Shape(1, 4, 1024 * rng.randint(4, 6), rng.choice((64, 128)))
        variants = [(torch.float32, Shape(1, 4, 4096, 64)), (torch.bfloat16, drawn)]
    for (dtype, shape), train in product(variants, (False, True)):
        spec = Spec(device, dtype, shape, train)
        targets = cpu_targets(spec, keys_seen=256)
        if device == "cuda":
            targets = [Speedup(3 if on_hopper() else 2)]
        quick = dtype == torch.float32 and not train
        yield timed_case(mechanism, spec, prepare, targets, quick)
