"""A few queries for each head over a long cache: in any layout, in pages, in int8 or of latents."""

import math
from functools import partial
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import AttentionGrid as ag
from AttentionGrid import reference

from .. import limits, softmax
from ..case import BF16, FP16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..peers import onnx_runtime, sdpa
from ..sampler import BARE, STRIDED, CaseSampler, Swept
from ..timing import InTurns
from ..workload import Form, Step, Workload, laid_out

USUAL = Shape(1, 32, 16384, 128, 8, queries=1)
MOST_COPIES = 512
ROTARY_DIM = 64  # The columns of a latent row that are no part of its value.


def copies(work: Workload) -> list[Workload]:
    """Calls go round copies of the cache, as a model goes round its layers, so none is warm."""
    q, *cache = work.inputs
    count = min(math.ceil(limits.UNCACHED_BYTES / sum(x.nbytes for x in cache)), MOST_COPIES)
    others = ([laid_out(x, work.case.layout) for x in cache] for _ in range(count - 1))
    return [work, *(work.on(q, *each) for each in others)]


def _cold(caches: list[Workload], form: Form) -> Step:
    return InTurns(cache.step(form) for cache in caches)


def _paged(work: Workload, page_size: int) -> Step:
    """Our step on a copy of the cache in pages, which lie in a random order."""
    (batch, _, length, _), (_, k, v) = work.case.shape.kv, work.inputs
    table = torch.randperm(batch * -(-length // page_size), device=k.device)

    def pool(x: Tensor) -> Tensor:
        pages = pad(x, (0, 0, 0, -length % page_size)).unflatten(2, (-1, page_size))
        pages = pages.transpose(0, 1).flatten(1, 2)[:, table.argsort()].transpose(0, 1)
        return pages if work.case.layout == "contiguous" else laid_out(pages, work.case.layout)

    pages = (pool(k), pool(v), table.view(batch, -1), table.new_full((batch,), length))
    return work.step(lambda q, k, v: ag.paged_attention(q, *pages, causal=True)[0])


def trial(case: Case, pages: int | None = None, kv_dtype: str = "") -> Trial:
    """Several queries are the last tokens, and causal. The peers read neither pages nor int8.

    The `int8` and `layout` rows stand beside our own step on a contiguous 16-bit cache.
    """
    causal, past = case.shape.q[2] > 1, case.shape.length - case.shape.q[2]
    visible = (lambda b, h, i, j: j <= i + past) if causal else None
    stored = work = Workload.random(case, visible=visible)
    q, k, v = work.inputs
    if kv_dtype or case.mechanism == "int8":
        k, v = (laid_out(x, case.layout) for x in ag.quantize_kv(k, v))
        stored = work.on(q, k, v)
        work = work.on(q, *(x.to(q.dtype) for x in ag.dequantize_kv(k, v)))
    attend: Form = partial(ag.attention, causal=True) if causal else ag.attention
    own = copies(stored)
    ours = InTurns(_paged(cache, pages) for cache in own) if pages else _cold(own, attend)

    if name := {"int8": "our bf16", "layout": "our contiguous"}.get(case.mechanism):
        plain = Workload(case.but(layout="contiguous"), [x.contiguous() for x in work.inputs])
        peers = [Peer(name, lambda: _cold(copies(plain), attend))]
        if case.mechanism == "int8":
            peers.append(onnx_runtime.group_query_attention(copies(onnx_runtime.in_int8(work))))
    else:
        caches = own if stored is work else copies(work)
        forms = sdpa.cuda_backends(enable_gqa=True) if case.device == "cuda" else {}
        mask = sdpa.folded_mask(case.shape, case.dtype, case.device)
        forms["sdpa"] = partial(sdpa.folded, mask=mask) if causal else sdpa.folded
        peers = [Peer(name, partial(_cold, caches, form)) for name, form in forms.items()]
        if onnx_runtime.decodes(case):
            peers.append(onnx_runtime.group_query_attention(caches))
    size, bounds = k.nbytes + v.nbytes, {"peak": limits.bandwidth(case.device)}
    if case.mechanism == "decode" and case.device == "cpu" and not case.swept:
        loop, flops = limits.arithmetic("cpu", FP32)  # As the bytes that so much work would read.
        bounds["arithmetic"] = limits.Limit(loop, flops * size / softmax.flops(work))
    saved = {"bf16": 2 * work.inputs[1].nbytes / size} if case.mechanism == "int8" else {}
    error = softmax.against_reference(work)
    return Trial(ours, peers, error, size, bounds, "B", figures=lambda _: {"memory_ratios": saved})


def over_latents(attend: Form, q: Any, k: Any) -> Any:
    """The values are the first columns of the keys."""
    return attend(q, k, k[..., :-ROTARY_DIM])


def over_rows(attend: Form, q: Any, k: Any) -> Any:
    """The same, with the heads as the rows of a product."""
    return over_latents(attend, q.swapaxes(1, 2), k).swapaxes(1, 2)


def latent(case: Case) -> Trial:
    def absorbed(rows: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.softmax((rows * k.shape[3] ** -0.5) @ k.mT, 3) @ v

    work, shape = Workload.random(case, case.shape.q, case.shape.kv), case.shape
    caches = copies(work)
    ours = _cold(caches, partial(over_latents, ag.attention))
    flops = 2.0 * shape.batch * shape.heads * shape.length * (2 * shape.head_dim - ROTARY_DIM)
    peer = Peer("pytorch", partial(_cold, caches, partial(over_rows, absorbed)))
    error = work.against(partial(over_rows, reference.attention))
    return Trial(ours, [peer], error, flops, {"peak": limits.arithmetic("cpu", case.dtype)})


def rows(seed: int) -> Cases:
    rng, case = Random(f"{seed} decode"), Case("decode", trial, BF16, USUAL)
    for dtype, length in product((FP32, BF16), (4096, 32768)):
        yield case.but(dtype=dtype, length=length, quick=(dtype is FP32) == (length == 4096))
    yield case.but(dtype=FP16, length=8192)
    yield from (case.but(kv_heads=4), case.but(kv_heads=2, length=32768))
    drawn = case.but(batch=rng.randint(1, 3), length=rng.randint(4096, 16384))
    yield drawn.but(kv_heads=rng.choice((4, 8, 16)), dtype=rng.choice((FP32, BF16)))

    int8, layout = case.but(mechanism="int8"), case.but(mechanism="layout")
    yield from (int8, int8.but(shape=Shape(4, 9, 8000, 64, 3, queries=1)))
    token_major = layout.but(layout="token-major")
    yield from (token_major, layout.having(pages=16), token_major.having(pages=16))
    yield layout.but(layout="transposed")
    for heads, dtype in product((16, 128), (FP32, BF16)):
        yield Case("latent-decode", latent, dtype, Shape(1, heads, 8192, 576, 1, queries=1))

    case = case.but(device="cuda")
    yield case.but(batch=64, length=4096, quick=True)
    yield case.but(batch=8, length=32768, quick=True)
    yield case.but(length=131072)
    yield case.but(batch=32, head_dim=64)
    yield case.but(batch=8, length=8192, kv_heads=32)
    yield case.but(dtype=FP16, batch=rng.randint(16, 48), length=rng.randint(8192, 16384))


def draw(sampler: CaseSampler) -> Case:
    queries = sampler.size(2, 32) if sampler.chance(0.5) else 1
    pages = sampler.rng.choice((16, 64, 256, 384)) if sampler.case.mechanism == "paged" else None
    layouts: Any = ["token-major"] if pages else [*STRIDED, "transposed"]
    case = sampler.fit(partial(sampler.cache, queries), layouts=layouts, most_elements=1 << 23)
    return case.having(pages=pages, kv_dtype=sampler.kv_dtype(case))


def draw_latent(sampler: CaseSampler) -> Case:
    def shape() -> Shape:
        width = sampler.rng.choice((64, 128, 256, 512, 512)) + ROTARY_DIM
        return Shape(sampler.size(1, 8), sampler.size(4, 128), sampler.length(), width, 1, 1)

    return sampler.fit(shape, layouts=(), most_elements=1 << 23)


SWEPT = [
    Swept("decode", trial, draw, weight=3, train_share=0),
    Swept("paged", trial, draw, BARE, weight=1.2, train_share=0),
    Swept("latent-decode", latent, draw_latent, train_share=0),
]
