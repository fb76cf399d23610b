"""One query for each head over a long cache, which memory bandwidth limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import pad

from AttentionGrid import attention, paged_attention
from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Case, Peer, Target, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers import onnx_runtime, sdpa
from AttentionGrid.bench.reference import Reference
from AttentionGrid.bench.targets import Share, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Step, Workload, laid_out

MOST_COPIES = 512
CPU_TARGETS = (Share(0.7), cpu_speedup(2, None, train=False))


def rotate(steps: list[Step]) -> Step:
    turns = cycle(steps)
    return lambda: next(turns)()


def _paged(work: Workload, page_size: int) -> Step:
    """Our step on a copy of the cache in pages, which lie in a random order."""
    batch, _, length, _ = work.k.shape
    table = torch.randperm(batch * -(-length // page_size), device=work.k.device)

    def pool(x: Tensor) -> Tensor:
        pages = pad(x, (0, 0, 0, -length % page_size)).unflatten(2, (-1, page_size))
        return pages.transpose(0, 1).flatten(1, 2)[:, table.argsort()].transpose(0, 1)

    pages = (pool(work.k), pool(work.v), table.view(batch, -1), table.new_full((batch,), length))
    return work.step(lambda q, k, v: paged_attention(q, *pages, causal=True)[0])


def trial(spec: Spec, page_size: int | None = None) -> Trial:
    """Several queries are the last tokens, and causal. The peers never have to read pages."""
    shape, queries = spec.shape, spec.shape.queries or 1
    past = shape.length - queries
    work = Workload.random(spec, (lambda b, h, i, j: j <= i + past) if queries > 1 else None)

    # Calls go round copies of the cache, as a model goes round its layers, so none is read warm.
    size = work.k.nbytes + work.v.nbytes
    copies = min(math.ceil(limits.UNCACHED_BYTES / size), MOST_COPIES) - 1
    caches = [work] + [
        replace(work, k=laid_out(work.k, spec.layout), v=laid_out(work.v, spec.layout))
        for _ in range(copies)
    ]

    def on_caches(attend: Attend) -> Step:
        return rotate([cache.step(attend) for cache in caches])

    folded: Attend = sdpa.folded
    if queries > 1:
        mask = work.mask()[0, 0].repeat(shape.heads // work.k.shape[1], 1)
        folded = partial(folded, mask=sdpa.additive(mask, spec.dtype))
    peers = [Peer("sdpa", partial(on_caches, folded))]
    if spec.device == "cuda":
        peers += [
            Peer(name, partial(on_caches, sdpa.on_backend(backend, enable_gqa=True)))
            for name, backend in sdpa.CUDA_BACKENDS.items()
        ]
    elif onnx_runtime.decodes(spec):
        peers.append(onnx_runtime.group_query_attention(caches, rotate))

    if page_size:
        ours = rotate([_paged(cache, page_size) for cache in caches])
    else:
        ours = on_caches(partial(attention, causal=True) if queries > 1 else attention)
    peak = limits.bandwidth(spec.device)
    return Trial(ours, peers, Reference(work).error, size, {"peak": peak}, "B")


def _shape(batch: int, length: int, kv_heads: int = 8, width: int = 128) -> Shape:
    return Shape(batch, 32, length, width, kv_heads, queries=1)


def cases(device: str, rng: Random) -> Iterator[Case]:
    targets: list[Target]
    if device == "cuda":
        targets = [Share(0.88 if on_hopper() else 0.8)]
        rows = [
            (torch.bfloat16, _shape(64, 4096), True),
            (torch.bfloat16, _shape(8, 32768), True),
            (torch.bfloat16, _shape(1, 131072), False),
            (torch.bfloat16, _shape(32, 16384, width=64), False),
            (torch.bfloat16, _shape(8, 8192, kv_heads=32), False),
            (torch.float16, _shape(rng.randint(16, 48), rng.randint(8192, 16384)), False),
        ]
    else:
        targets = list(CPU_TARGETS)
        drawn = _shape(rng.randint(1, 3), rng.randint(4096, 16384), rng.choice((4, 8, 16)))
        rows = [
            (torch.float32, _shape(1, 4096), True),
            (torch.float32, _shape(1, 32768), False),
            (torch.bfloat16, _shape(1, 4096), False),
            (torch.bfloat16, _shape(1, 32768), True),
            (torch.float16, _shape(1, 8192), False),
            (rng.choice((torch.float32, torch.bfloat16)), drawn, False),
        ]
    for dtype, shape, quick in rows:
        yield timed_case("decode", Spec(device, dtype, shape), trial, targets, quick)


def drawn_shape(dice: Dice, queries: int) -> Shape:
    group, kv_heads = dice.rng.choice((1, 1, 2, 3, 4, 4, 7, 8, 16)), dice.size(1, 8)
    length = dice.length(1 if queries == 1 else 512)
    return Shape(dice.size(1, 8), group * kv_heads, length, dice.width(), kv_heads, queries)


def draw(dice: Dice) -> Case:
    queries = dice.size(2, 32) if dice.chance(0.5) else 1
    page_size = dice.rng.choice((16, 64, 256, 384)) if dice.mechanism == "paged" else None
    spec = dice.spec(partial(drawn_shape, dice, queries), most_elements=1 << 23)
    if page_size:
        spec = replace(spec, layout="contiguous")
    targets = CPU_TARGETS if queries == 1 and spec.shape.length >= 4096 else ()
    words = f"pages-{page_size}" if page_size else ""
    return dice.case(spec, partial(trial, page_size=page_size), targets, words)


SWEPT = [
    Swept("decode", draw, weight=3, train_share=0),
    Swept("paged", draw, BARE, weight=0.7, train_share=0),
]
