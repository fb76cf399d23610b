"""Decoding from caches of other forms: int8, other layouts, pages, and latent rows."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from AttentionGrid import attention, dequantize_kv, quantize_kv, reference

from .. import limits, softmax
from ..case import BF16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Check, Form, Step, Workload
from . import Family
from .decode import copies, paged, rotate

ROTARY_DIM = 64  # The columns of a latent row that are no part of its value.


def _cold(work: Workload, form: Form = attention) -> Step:
    return rotate([cache.step(form) for cache in copies(work)])


def _reading(work: Workload, ours: Step, peers: list[Peer], error: Check) -> Trial:
    size = sum(x.nbytes for x in work.inputs[1:])
    return Trial(ours, peers, error, size, {"peak": limits.bandwidth("cpu")}, "B")


def int8(case: Case) -> Trial:
    """Our own 16-bit kernel reads the numbers that the rows stand for."""
    q, k, v = (work := Workload.random(case)).inputs
    rows = replace(work, inputs=[q, *quantize_kv(k, v)])
    wide = replace(work, inputs=[q, *(x.to(q.dtype) for x in dequantize_kv(*rows.inputs[1:]))])
    peer = Peer("our bf16", lambda: _cold(wide))
    return _reading(rows, _cold(rows), [peer], softmax.against_reference(wide))


def layout(case: Case, pages: int | None = None) -> Trial:
    work = Workload.random(case)
    plain = Workload(replace(case, layout="contiguous"), [x.contiguous() for x in work.inputs])
    ours = rotate([paged(cache, pages) for cache in copies(work)]) if pages else _cold(work)
    peer = Peer("our contiguous", lambda: _cold(plain))
    return _reading(work, ours, [peer], softmax.against_reference(work))


def _absorbed(q: Tensor, k: Tensor) -> Tensor:
    weights = torch.softmax((q.transpose(1, 2) * k.shape[3] ** -0.5) @ k.mT, 3)
    return (weights @ k[..., :-ROTARY_DIM]).transpose(1, 2)


def latent(case: Case) -> Trial:
    """The values are the first columns of the keys."""
    work = Workload.random(case, case.shape.q, case.shape.kv)
    ours = _cold(work, lambda q, k: attention(q, k, k[..., :-ROTARY_DIM]))
    error = work.against(
        lambda q, k: reference.attention(q.transpose(1, 2), k, k[..., :-ROTARY_DIM]).transpose(1, 2)
    )
    shape = case.shape
    flops = 2.0 * shape.batch * shape.heads * shape.length * (2 * shape.head_dim - ROTARY_DIM)
    peak = limits.arithmetic(case.device, case.dtype)
    return Trial(
        ours, [Peer("pytorch", lambda: _cold(work, _absorbed))], error, flops, {"peak": peak}
    )


def rows(device: str, rng: Random) -> Iterator[Case]:
    if device == "cuda":
        return
    shape = Shape(1, 32, 16384, 128, 8, queries=1)
    yield Case("int8", int8, BF16, shape)
    yield Case("int8", int8, BF16, Shape(4, 9, 8000, 64, 3, queries=1))
    usual = Case("layout", layout, BF16, shape)
    token_major = replace(usual, layout="token-major")
    yield from (token_major, usual.having(pages=16), token_major.having(pages=16))
    yield replace(usual, layout="transposed")
    for dtype, heads in ((FP32, 16), (BF16, 16), (FP32, 128), (BF16, 128)):
        yield Case("latent-decode", latent, dtype, Shape(1, heads, 8192, 576, 1, queries=1))


def draw_latent(sampler: CaseSampler) -> Case:
    def shape() -> Shape:
        width = sampler.rng.choice((64, 128, 256, 512, 512)) + ROTARY_DIM
        return Shape(sampler.size(1, 8), sampler.size(4, 128), sampler.length(), width, 1, 1)

    return sampler.fit(shape, layouts=(), most_elements=1 << 23)


FAMILIES = [Family("caches", rows, [Swept("latent-decode", latent, draw_latent, train_share=0)])]
