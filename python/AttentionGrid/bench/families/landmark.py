"""Landmark attention with regular blocks, over all of them or over each query's best few."""

import math
from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from AttentionGrid import fused_landmark_attention

from .. import softmax
from ..case import FP32, Case, Cases, Shape
from ..compare import Trial
from ..peers import compiled
from ..peers.plain import padded, round_up, take
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Workload
from . import reordered

BLOCK = 64
TOP_K = 4


def _outer_softmax(q: Tensor, gates: Tensor, own_k: Tensor, own_v: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the past blocks, and the output of the own ones, which end with `q`."""
    rows = min(q.shape[2], BLOCK)
    later = torch.ones(BLOCK, BLOCK - 1, dtype=torch.bool, device=q.device).triu(1)[-rows:]
    own = (q.unflatten(2, (-1, rows)) @ own_k.mT).masked_fill(later, -math.inf).flatten(2, 3)
    past, own = torch.cat([gates, own], -1).softmax(-1).split([gates.shape[-1], BLOCK - 1], -1)
    return past, (own.unflatten(2, (-1, rows)) @ own_v).flatten(2, 3)


def _future(q: Tensor, blocks: int) -> Tensor:
    """Which blocks are not past for the queries `q`, which end where the blocks do."""
    own = torch.arange(blocks * BLOCK - q.shape[2], blocks * BLOCK, device=q.device) // BLOCK
    return torch.arange(blocks, device=q.device) >= own[:, None]


def _best_blocks(q: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the numbers of each query's chosen blocks."""
    wide, blocks = torch.promote_types(q.dtype, torch.float32), landmarks.shape[2]
    gates = (q.to(wide) @ landmarks.to(wide).mT).masked_fill(_future(q, blocks), -math.inf)
    earlier_wins = torch.arange(blocks, device=q.device) * 2.0**-19
    chosen = (gates - earlier_wins).topk(min(TOP_K, blocks)).indices
    return gates.gather(3, chosen).to(q.dtype), chosen


def plain(q: Tensor, k: Tensor, v: Tensor, run: int, best_only: bool = False) -> Tensor:
    """In runs of queries, which skip the later keys and keep their scores in cache."""
    k, v = k.unflatten(2, (-1, BLOCK)), v.unflatten(2, (-1, BLOCK))
    landmarks, k, v = (x.contiguous() for x in (k[:, :, :, -1], k[:, :, :, :-1], v[:, :, :, :-1]))
    outputs = []
    # Longest first, so that each run's memory fits where the last one's was.
    for index, rows in reversed(list(enumerate((q * q.shape[3] ** -0.5).split(run, 2)))):
        first, end = index * run // BLOCK, (index * run + rows.shape[2]) // BLOCK
        gates = (rows @ landmarks[:, :, :end].mT).masked_fill(_future(rows, end), -math.inf)
        if best_only:
            best, chosen = _best_blocks(rows, landmarks[:, :, :end])
            gates = torch.full_like(gates, -math.inf).scatter(3, chosen, best)
        past, own = _outer_softmax(rows, gates, k[:, :, first:end], v[:, :, first:end])
        inner = (rows @ k[:, :, :end].flatten(2, 3).mT).unflatten(3, (end, -1)).softmax(-1)
        outputs.append(own + (inner * past[..., None]).flatten(3) @ v[:, :, :end].flatten(2, 3))
    return torch.cat(outputs[::-1], 2)


def plain_retrieval(q: Tensor, k: Tensor, v: Tensor, run: int) -> Tensor:
    """Gathers the chosen blocks of each query."""
    k, v = k.unflatten(2, (-1, BLOCK)), v.unflatten(2, (-1, BLOCK))
    landmarks = k[:, :, :, -1]
    before = k.shape[2] * BLOCK - q.shape[2]
    outputs = []
    for index, rows in enumerate((q * q.shape[3] ** -0.5).split(run, 2)):
        start = before + index * run
        first, end = start // BLOCK, (start + rows.shape[2]) // BLOCK
        gates, chosen = _best_blocks(rows, landmarks[:, :, :end])
        past, own = _outer_softmax(rows, gates, k[:, :, first:end, :-1], v[:, :, first:end, :-1])
        keys, values = (
            take(x.flatten(3), chosen.flatten(2)).view(*rows.shape[:3], -1, x.shape[4])
            for x in (k, v)
        )
        logits = (rows[..., None, :] @ keys.mT).view(*chosen.shape, BLOCK)
        weights = torch.nn.functional.pad(logits[..., :-1].softmax(-1) * past[..., None], (0, 1))
        outputs.append(own + (weights.flatten(3)[..., None, :] @ values)[..., 0, :])
    return torch.cat(outputs, 2)


def trial(case: Case, retrieves: bool = False) -> Trial:
    """To retrieve, q and k are multiples of 1/8, so that no rounding changes the best blocks."""
    work, length = Workload.random(case, visible=softmax.causal), case.shape.length
    run = length // 4 if case.device == "cuda" else BLOCK
    form: Form = padded(partial(plain, run=run, best_only=retrieves), round_up(length, BLOCK))
    if retrieves:
        q, k, v = work.inputs
        work = work.on((q * 8).round() / 8, (k * 8).round() / 8, v)
        # At the length of the prefill row, masking all blocks is quicker than gathering the best.
        form = partial(plain_retrieval, run=run) if case.shape.queries else form
    peers = work.peers(form, on_request=False)
    if case.device == "cuda":
        peers.append(compiled.plain_form(work, form))
    ours = partial(fused_landmark_attention, is_mem=None, top_k=TOP_K if retrieves else None)
    flops = softmax.flops_of(case, (TOP_K + 0.5) * BLOCK) if retrieves else softmax.flops(work)
    common = work.trial(ours, peers, work.one_head_against(form), flops)
    return common if retrieves else softmax.beside_dense(common, case)


def rows(seed: int) -> Cases:
    yield from reordered.rows_of("landmark", trial, Random(f"{seed} landmark"))
    shapes = {"prefill": Shape(1, 4, 4096, 64), "decode": Shape(1, 8, 32768, 64, queries=1)}
    for phase, shape in shapes.items():
        case = Case("landmark", trial, FP32, shape, options={"retrieves": True})
        case = case.but(label=f"top-{TOP_K} {phase} {shape}")
        yield from (case, case.on_cuda(shape))


def draw(sampler: CaseSampler) -> Case:
    if sampler.case.train or sampler.chance(0.5):
        return sampler.fit(sampler.shape, lambda shape: 2 * shape.length + BLOCK)

    def shape() -> Shape:
        drawn = sampler.shape(BLOCK)
        queries = 1 if sampler.chance(0.5) else None
        return replace(drawn, length=round_up(drawn.length, BLOCK), queries=queries)

    case = sampler.fit(shape, lambda shape: 2 * shape.length)
    phase = "decode" if case.shape.queries else "prefill"
    return case.having(f"{case.detail} top-{TOP_K} {phase}", retrieves=True)


SWEPT = [Swept("landmark", trial, draw, BARE, train_share=0.4)]
