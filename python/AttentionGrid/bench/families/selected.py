"""Top-k attention: `selected` beside gathering in PyTorch, and `top_keys` beside `topk`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid import reference

from .. import softmax
from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Check, Form, Workload
from . import memory

# PyTorch takes so many queries at a time, or what it gathers would not stay in cache.
QUERIES_AT_ONCE = 16
CHECKED_ROWS = 64


def _gathered(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, block: int) -> Tensor:
    """For one sequence. The heads of a group are the rows of one query's small problem."""
    kv_heads, width = k.shape[1], k.shape[3]
    starts = torch.arange(kv_heads, device=q.device) * (k.shape[2] // block)
    rows = indices[0] + starts[:, None, None]
    grouped = q[0].unflatten(0, (kv_heads, -1)).transpose(1, 2)
    k, v = (x.reshape(-1, block * width) for x in (k, v))
    pieces = []
    for some, at in zip(*(x.split(QUERIES_AT_ONCE, 1) for x in (grouped, rows)), strict=True):
        keys, values = (
            x.index_select(0, at.flatten()).view(*at.shape[:2], -1, width) for x in (k, v)
        )
        pieces.append(scaled_dot_product_attention(some, keys, values))
    return torch.cat(pieces, 1).transpose(1, 2).flatten(0, 1)[None]


def _looped(work: Workload, form: Form, name: str) -> list[Peer]:
    """Compiling unrolls the loop over the queries, so a long one stays eager."""
    if work.case.shape.q[2] > 4 * QUERIES_AT_ONCE:
        work = replace(work, case=work.case.but(interface="function"))
    return work.peers(form, name)


def workload(case: Case, top_k: int, block: int) -> tuple[Workload, Tensor]:
    """Each query of each KV head selects `top_k` blocks at random. It has one KV head, or H."""
    (_, kv_heads, keys, _), queries = case.shape.kv, case.shape.q[2]
    chances = torch.rand(1, kv_heads, queries, keys // block, device=case.device)
    indices = chances.topk(top_k).indices.sort().values.int()
    chosen = reference.selected_mask(indices, keys // block)
    group = case.shape.heads // kv_heads
    work = Workload.random(case, visible=lambda b, h, i, j: chosen[b, h // group, i, j // block])
    return work, indices


def trial(case: Case, top_k: int, block: int = 1) -> Trial:
    work, indices = workload(case, top_k, block)
    ours = partial(ag.attention, pattern=ag.patterns.selected(indices, block))
    gathered = partial(_gathered, indices=indices, block=block)
    # Training keeps all that it has gathered, which for the blocks of each head is gigabytes.
    is_shared = case.shape.heads > case.shape.kv[1]
    peers = [] if case.train and not is_shared else _looped(work, gathered, "gather")
    if case.swept:

        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            mask = reference.selected_mask(indices, k.shape[2], block)
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

        peers += work.peers(masked, "sdpa")
    return softmax.beside_dense(softmax.trial(work, ours, peers), case)


def _scores(q: Tensor, k: Tensor, weights: Tensor, first: int) -> Tensor:
    """Of queries that stand at the positions from `first` on."""
    products = (q.flatten(1, 2) @ k.mT).relu_().unflatten(1, q.shape[1:3])
    total = (weights[..., None] * products).sum(1)
    rows, keys = (torch.arange(size, device=q.device) for size in total.shape[1:])
    return total.masked_fill_(keys > rows[:, None] + first, -torch.inf)


def indexer_workload(case: Case, top_k: int) -> tuple[Workload, Check]:
    """The error is the share of the best keys' summed scores that the chosen ones lack."""
    (batch, heads, queries, width), keys = case.shape.q, case.shape.length
    work = Workload.random(case, case.shape.q, (batch, keys, width), (batch, heads, queries))
    last = min(CHECKED_ROWS, queries, keys - top_k + 1)  # The earlier rows have empty slots.
    q, k, weights = work.inputs
    q, weights = q[:, :, -last:], weights[:, :, -last:]
    exact = cache(lambda: _scores(q.double(), k.double(), weights.double(), keys - last))

    def error(results: Sequence[Tensor]) -> float:
        best = exact().topk(top_k).values
        lacking = best.sum() - exact().gather(2, results[0][:, -last:].long()).sum()
        return abs(float(lacking / best.abs().sum().clamp(min=1)))

    return work, error


def indexer(case: Case, top_k: int) -> Trial:
    (batch, heads, queries, width), keys = case.shape.q, case.shape.length
    work, error = indexer_workload(case, top_k)

    def plain(at_once: int, q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        pieces = []
        for start in range(0, queries, at_once):
            rows, first = slice(start, start + at_once), start + keys - queries
            seen = k[:, : max(first + at_once, top_k)]
            scores = _scores(q[:, :, rows], seen, weights[:, :, rows], first)
            pieces.append(scores.topk(top_k, sorted=False).indices)
        return torch.cat(pieces, 1)

    peers = _looped(work, partial(plain, QUERIES_AT_ONCE), "pytorch")
    peers += work.peers(partial(plain, queries), "whole") if case.compiled else []
    # A query that sees at most top_k keys needs no scores.
    seen = range(max(keys - queries, top_k) + 1, keys + 1)
    flops = 2.0 * batch * heads * width * sum(seen)
    return work.trial(partial(ag.top_keys, top_k=top_k), peers, error, flops)


def rows(seed: int) -> Cases:
    shared = Case("selected", trial, FP32, Shape(1, 16, 4096, 128, 1, 512)).having(top_k=512)
    blocks = shared.but(shape=Shape(1, 4, 4096, 128)).having(top_k=8, block=64)
    best = Case("top-keys", indexer, FP32, Shape(1, 16, 4096, 128)).having(top_k=512)
    for case in (shared, blocks, best):
        yield from (case, case.but(dtype=BF16), case.on_cuda(case.shape))
    yield from (case.but(train=True) for case in (shared, blocks))
    yield best.but(heads=64, length=8192, queries=512).having(top_k=2048)
    long = best.but(prepare=memory.weighed, heads=2, length=32768, head_dim=64, isolated=True)
    yield long.having(f"forward {long.shape} top-k-64", prepare=partial(indexer, top_k=64))


def draw(sampler: CaseSampler) -> Case:
    """Of one sequence. `top_k` counts blocks, and the queries are all tokens or the last few."""
    selects = sampler.case.mechanism == "selected"
    block = sampler.rng.choice((1, 1, 16, 64)) if selects else 1
    top_k = sampler.size(1, 16) if block > 1 else sampler.size(8, 2048)

    def shape() -> Shape:
        keys = block * sampler.length(top_k, max(16384 // block, top_k))
        queries = sampler.rng.choice((None, 1, sampler.size(1, keys)))
        heads, shared = sampler.size(1, 32), selects and sampler.chance(0.6)
        return Shape(1, heads, keys, sampler.head_dim(), 1 if shared else None, queries)

    case = sampler.fit(shape, lambda s: s.length + 8 * top_k * block * selects, layouts=())
    case = case.having(top_k=top_k, block=block) if block > 1 else case.having(top_k=top_k)
    return case.but(label=case.detail + " decode" * (case.shape.queries == 1))


SWEPT = [
    Swept("selected", trial, draw),
    Swept("top-keys", indexer, draw, train_share=0),
]
