"""One query for each head over a long cache, which memory bandwidth limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from random import Random

import torch

from AttentionGrid import attention
from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Case, Peer, Target, Trial
from AttentionGrid.bench.peers import onnx_runtime, sdpa
from AttentionGrid.bench.reference import Reference
from AttentionGrid.bench.targets import Share, cpu_speedup, on_hopper
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Step, Workload


def rotate(steps: list[Step]) -> Step:
    turns = cycle(steps)
    return lambda: next(turns)()


def trial(spec: Spec) -> Trial:
    # Calls go round copies of the cache, as a model goes round its layers, so none is read warm.
    work = Workload.random(spec)
    size = work.k.nbytes + work.v.nbytes
    copies = math.ceil(limits.UNCACHED_BYTES / size) - 1
    caches = [work, *(replace(work, k=work.k.clone(), v=work.v.clone()) for _ in range(copies))]

    def on_caches(attend: Attend) -> Step:
        return rotate([cache.step(attend) for cache in caches])

    peers = [Peer("sdpa", partial(on_caches, sdpa.folded))]
    if spec.device == "cuda":
        peers += [
            Peer(name, partial(on_caches, sdpa.on_backend(backend, enable_gqa=True)))
            for name, backend in sdpa.CUDA_BACKENDS.items()
        ]
    elif spec.dtype in onnx_runtime.DTYPES:
        peers.append(onnx_runtime.group_query_attention(caches, rotate))
    peak = limits.bandwidth(spec.device)
    return Trial(on_caches(attention), peers, Reference(work).error, size, {"peak": peak}, "B")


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
        targets = [Share(0.7), cpu_speedup(2, None, train=False)]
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
