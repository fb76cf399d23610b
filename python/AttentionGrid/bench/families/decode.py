"""A few queries for each head over a long cache, which memory bandwidth limits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from AttentionGrid import attention, dequantize_kv, paged_attention, quantize_kv

from .. import limits, softmax
from ..case import BF16, FP16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..peers import onnx_runtime, sdpa
from ..sampler import BARE, STRIDED, CaseSampler, Swept
from ..workload import Form, Step, Workload, laid_out
from . import Family

MOST_COPIES = 512


def rotate(steps: list[Step]) -> Step:
    turns = cycle(steps)
    return lambda: next(turns)()


def copies(work: Workload) -> list[Workload]:
    """Calls go round copies of the cache, as a model goes round its layers, so none is warm."""
    q, *cache = work.inputs
    count = min(math.ceil(limits.UNCACHED_BYTES / sum(x.nbytes for x in cache)), MOST_COPIES)
    return [work] + [
        replace(work, inputs=[q, *(laid_out(x, work.case.layout) for x in cache)])
        for _ in range(count - 1)
    ]


def paged(work: Workload, page_size: int) -> Step:
    """Our step on a copy of the cache in pages, which lie in a random order."""
    (batch, _, length, _), (_, k, v) = work.case.shape.kv, work.inputs
    table = torch.randperm(batch * -(-length // page_size), device=k.device)

    def pool(x: Tensor) -> Tensor:
        pages = pad(x, (0, 0, 0, -length % page_size)).unflatten(2, (-1, page_size))
        pages = pages.transpose(0, 1).flatten(1, 2)[:, table.argsort()].transpose(0, 1)
        return pages if work.case.layout == "contiguous" else laid_out(pages, work.case.layout)

    pages = (pool(k), pool(v), table.view(batch, -1), table.new_full((batch,), length))
    return work.step(lambda q, k, v: paged_attention(q, *pages, causal=True)[0])


def trial(case: Case, pages: int | None = None, kv_dtype: str = "") -> Trial:
    """Several queries are the last tokens, and causal. The peers read neither pages nor int8."""
    causal, past = case.shape.q[2] > 1, case.shape.length - case.shape.q[2]
    work = Workload.random(case, visible=(lambda b, h, i, j: j <= i + past) if causal else None)

    stored = work
    if kv_dtype:
        q, *rows = (
            work.inputs[0],
            *(laid_out(x, case.layout) for x in quantize_kv(*work.inputs[1:])),
        )
        stored = replace(work, inputs=[q, *rows])
        work = replace(work, inputs=[q, *(x.to(q.dtype) for x in dequantize_kv(*rows))])
    caches, size = copies(work), sum(x.nbytes for x in stored.inputs[1:])
    own = copies(stored) if kv_dtype else caches

    def on_caches(form: Form, caches: list[Workload] = caches) -> Step:
        return rotate([cache.step(form) for cache in caches])

    mask = sdpa.folded_mask(case.shape, case.dtype, case.device)
    forms: dict[str, Form] = {"sdpa": partial(sdpa.folded, mask=mask) if causal else sdpa.folded}
    if case.device == "cuda":
        forms |= sdpa.cuda_backends(enable_gqa=True)
    peers = [Peer(name, partial(on_caches, form)) for name, form in forms.items()]
    if case.device == "cpu" and onnx_runtime.decodes(case):
        peers.append(onnx_runtime.group_query_attention(caches, rotate))

    if pages:
        ours = rotate([paged(cache, pages) for cache in own])
    else:
        ours = on_caches(partial(attention, causal=True) if causal else attention, own)
    peak = limits.bandwidth(case.device)
    return Trial(ours, peers, softmax.against_reference(work), size, {"peak": peak}, "B")


def rows(device: str, rng: Random) -> Iterator[Case]:
    def case(
        dtype: torch.dtype, batch: int, length: int, kv_heads: int = 8, head_dim: int = 128
    ) -> Case:
        return Case("decode", trial, dtype, Shape(batch, 32, length, head_dim, kv_heads, queries=1))

    if device == "cuda":
        yield replace(case(BF16, 64, 4096), quick=True)
        yield replace(case(BF16, 8, 32768), quick=True)
        yield case(BF16, 1, 131072)
        yield case(BF16, 32, 16384, head_dim=64)
        yield case(BF16, 8, 8192, kv_heads=32)
        yield case(FP16, rng.randint(16, 48), rng.randint(8192, 16384))
        return
    for dtype, length in product((FP32, BF16), (4096, 32768)):
        yield replace(case(dtype, 1, length), quick=(dtype is FP32) == (length == 4096))
    yield case(FP16, 1, 8192)
    sizes = rng.randint(1, 3), rng.randint(4096, 16384), rng.choice((4, 8, 16))
    yield case(rng.choice((FP32, BF16)), *sizes)


def drawn_shape(sampler: CaseSampler, queries: int) -> Shape:
    group, kv_heads = sampler.rng.choice((1, 1, 2, 3, 4, 4, 7, 8, 16)), sampler.size(1, 8)
    length, batch = sampler.length(1 if queries == 1 else 512), sampler.size(1, 8)
    return Shape(batch, group * kv_heads, length, sampler.head_dim(), kv_heads, queries)


def drawn_kv_dtype(sampler: CaseSampler, case: Case) -> str:
    fits = case.shape.head_dim % 8 == 0 and case.layout != "transposed"
    return "int8" if fits and sampler.chance(0.35) else ""


def draw(sampler: CaseSampler) -> Case:
    queries = sampler.size(2, 32) if sampler.chance(0.5) else 1
    pages = sampler.rng.choice((16, 64, 256, 384)) if sampler.case.mechanism == "paged" else None
    layouts: Any = ["token-major"] if pages else [*STRIDED, "transposed"]
    case = sampler.fit(
        partial(drawn_shape, sampler, queries), layouts=layouts, most_elements=1 << 23
    )
    return case.having(pages=pages, kv_dtype=drawn_kv_dtype(sampler, case))


SWEPT = [
    Swept("decode", trial, draw, weight=3, train_share=0),
    Swept("paged", trial, draw, BARE, weight=1.2, train_share=0),
]
FAMILIES = [Family("decode", rows, SWEPT)]
