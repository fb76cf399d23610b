"""Top-k attention: `selected` beside gathering in PyTorch, and `top_keys` beside `topk`."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid import reference

from .. import softmax
from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Trial
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Workload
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


def trial(case: Case, top_k: int, block: int = 1) -> Trial:
    """Each query of each KV head selects `top_k` blocks at random."""
    (_, kv_heads, keys, _), queries = case.shape.kv, case.shape.q[2]
    chances = torch.rand(1, kv_heads, queries, keys // block, device=case.device)
    indices = chances.topk(top_k).indices.sort().values.int()
    chosen = reference.selected_mask(indices, keys // block)
    group = case.shape.heads // kv_heads
    work = Workload.random(case, visible=lambda b, h, i, j: chosen[b, h // group, i, j // block])
    for_each_head = indices.repeat_interleave(group if kv_heads > 1 else 1, 1)
    ours = partial(ag.attention, pattern=ag.patterns.selected(for_each_head, block))
    gathered = partial(_gathered, indices=indices, block=block)
    # Training keeps all that it has gathered, which for the blocks of each head is gigabytes.
    peers = [] if case.train and group == 1 else work.peers(gathered, "gather")
    if case.swept:

        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            mask = reference.selected_mask(for_each_head, keys, block)
            return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

        peers += work.peers(masked, "sdpa")
    return softmax.beside_dense(softmax.trial(work, ours, peers), case)


def indexer(case: Case, top_k: int) -> Trial:
    """The error is the share of the best keys' summed scores that the chosen ones lack."""
    (batch, heads, queries, width), keys = case.shape.q, case.shape.length
    work = Workload.random(case, case.shape.q, (batch, keys, width), (batch, heads, queries))
    q, k, weights = work.inputs
    future = torch.arange(keys, device=case.device) - (keys - queries)

    def scores(q: Tensor, k: Tensor, weights: Tensor, rows: Tensor) -> Tensor:
        products = (q[:, :, rows].flatten(1, 2) @ k.mT).relu_().unflatten(1, (heads, -1))
        total = (weights[:, :, rows, None] * products).sum(1)
        return total.masked_fill_(future[: k.shape[1]] > rows[:, None], -torch.inf)

    def plain(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        pieces = []
        for rows in torch.arange(queries, device=case.device).split(QUERIES_AT_ONCE):
            reach = max(int(rows[-1]) + keys - queries + 1, top_k)
            pieces.append(scores(q, k[:, :reach], weights, rows).topk(top_k, sorted=False).indices)
        return torch.cat(pieces, 1)

    last = torch.arange(queries, device=case.device)[-CHECKED_ROWS:]
    last = last[last + keys - queries >= top_k - 1]  # The earlier rows have empty slots.
    exact = cache(lambda: scores(q.double(), k.double(), weights.double(), last))

    def error(results: Sequence[Tensor]) -> float:
        best = exact().topk(top_k).values
        lacking = best.sum() - exact().gather(2, results[0][:, last].long()).sum()
        return abs(float(lacking / best.abs().sum().clamp(min=1)))

    # A query that sees at most top_k keys needs no scores.
    seen = range(max(keys - queries, top_k) + 1, keys + 1)
    flops = 2.0 * batch * heads * width * sum(seen)
    return work.trial(partial(ag.top_keys, top_k=top_k), work.peers(plain), error, flops)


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
    Swept("selected", trial, draw, BARE),
    Swept("top-keys", indexer, draw, BARE, train_share=0),
]
