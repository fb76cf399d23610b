"""Causal patterns that sort, compact or stride the tokens of each head.

Each contender does its own sorting and mask building in every call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import Pattern, attention, patterns

from .. import softmax
from ..case import FP32, Case, Cases, Shape
from ..compare import Trial
from ..peers import sdpa
from ..peers.compiled import flex_with_new_mask, plain_form
from ..peers.plain import padded, put, round_up, take
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Visibility, Workload

# Up to this length a dense mask can be quicker than moving the tokens.
SHORT = 512
BUCKET_SIZE = 1024  # On average.
LONGNET_RATES = (1, 2, 4)


def _trial(
    case: Case, pattern: Callable[[], Pattern], visible: Visibility, plain: Form, flex: Form
) -> Trial:
    work = Workload.random(case, visible=visible)
    peers = work.peers(plain)
    if case.shape.length <= SHORT:
        peers += work.peers(partial(sdpa.with_new_mask, visible=visible), "sdpa")
    if case.device == "cuda":
        peers += [plain_form(work, plain), work.peer("flex", flex)]
    common = softmax.trial(work, lambda q, k, v: attention(q, k, v, pattern(), causal=True), peers)
    return softmax.beside_dense(common, case)


def hashed(case: Case, buckets: int | None = None) -> Trial:
    batch, heads, length, _ = case.shape.q
    buckets = buckets or length // BUCKET_SIZE
    ids = torch.randint(buckets, (batch, heads, length), dtype=torch.int32, device=case.device)

    def same_bucket(ids: Tensor) -> Visibility:
        return lambda b, h, i, j: (ids[b, h, i] == ids[b, h, j]) & (j <= i)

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

    return _trial(case, partial(patterns.buckets, ids, ids), same_bucket(ids), plain, flex)


def _kept_first(keep: Tensor) -> Tensor:
    """The kept positions in order, then dropped ones up to whole tiles of 128."""
    count = round_up(int(keep.sum(2).max()), 128)
    return keep.logical_not().to(torch.uint8).argsort(stable=True)[:, :, :count]


def qk_drop(case: Case) -> Trial:
    """Each head drops half of its queries and half of its keys."""
    length = case.shape.length
    q_keep, k_keep = (torch.rand(case.shape.q[:3], device=case.device) < 0.5 for _ in "qk")
    q_keep[:, :, 0] = k_keep[:, :, 0] = True  # Peers disagree on a row that sees nothing.

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return q_keep[b, h, i] & k_keep[b, h, j] & (j <= i)

    def compacted(attend: Form, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys = _kept_first(q_keep), _kept_first(k_keep)
        q_at, k_at = queries.int(), keys.where(k_keep.gather(2, keys), length).int()
        qkv = take(q, queries), take(k, keys), take(v, keys)
        out = attend(*qkv, lambda b, h, i, j: k_at[b, h, j] <= q_at[b, h, i])
        return put(out * q_keep.gather(2, queries)[..., None], queries, length)

    plain, flex = partial(compacted, sdpa.with_new_mask), partial(compacted, flex_with_new_mask)
    return _trial(case, partial(patterns.keep, q_keep, k_keep), visible, plain, flex)


def _selected(x: Tensor, rate: int) -> Tensor:
    """A view [B, H / r, r, N / r, D] of the tokens whose position equals the head modulo r."""
    return x.unflatten(2, (-1, rate)).unflatten(1, (-1, rate)).diagonal(0, 2, 4).movedim(4, 2)


def _thin(qkv: Sequence[Tensor], rate: int, thinned: int) -> list[Tensor]:
    """Each segment's selected tokens, `thinned` in number, as a sequence of their own."""
    return [_selected(x, rate).reshape(len(x), -1, thinned, x.shape[3]) for x in qkv]


def _spread(part: Tensor, whole: Tensor, rate: int) -> Tensor:
    """The reverse of `_thin`, into `whole`."""
    rows = _selected(whole, rate)
    rows.copy_(part.reshape(rows.shape))
    return whole


def dilated(case: Case, segment: int | None = None, rate: int = 4) -> Trial:
    """One branch."""
    size = segment or case.shape.length // 2

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        together = (i // size == j // size) & (j <= i)
        return together & (i % rate == h % rate) & (j % rate == h % rate)

    def plain(*qkv: Tensor) -> Tensor:
        q, k, v = _thin(qkv, rate, size // rate)
        out = scaled_dot_product_attention(q, k, v, is_causal=True)
        return _spread(out, out.new_zeros(qkv[0].shape), rate)

    whole = padded(plain, round_up(case.shape.length, size))
    flex = partial(flex_with_new_mask, visible=visible)
    return _trial(case, partial(patterns.dilated, size, rate), visible, whole, flex)


def _by_products(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    later = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    logits = q * q.shape[3] ** -0.5 @ k.mT + later
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


def _fused(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """The kernels behind SDPA return a log-sum-exp, but give it no gradient."""
    aten = torch.ops.aten
    if q.is_cuda:
        return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[:2]
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)


def longnet_form(length: int, thinned: int, fused: bool = False) -> Form:
    branch = _fused if fused else _by_products

    def mixed(*qkv: Tensor) -> Tensor:
        size, outs, lses = qkv[0].shape, [], []
        for rate in LONGNET_RATES:
            out, lse = branch(*_thin(qkv, rate, thinned))
            outs.append(_spread(out, out.new_zeros(size), rate))
            lses.append(_spread(lse, lse.new_full((*size[:3], 1), -torch.inf), rate))
        shares = torch.stack(lses).softmax(0).to(qkv[0].dtype)
        total = outs[0] * shares[0]
        for out, share in zip(outs[1:], shares[1:], strict=True):
            total = total.addcmul(out, share)
        return total

    return padded(mixed, round_up(length, thinned * LONGNET_RATES[-1]))


def longnet(case: Case, thinned: int = 512) -> Trial:
    """Three branches under one softmax. A head takes `thinned` tokens from a segment."""
    work, form = Workload.random(case), partial(longnet_form, case.shape.length, thinned)
    pattern = patterns.dilated([thinned * rate for rate in LONGNET_RATES], LONGNET_RATES)
    ours = partial(attention, pattern=pattern, causal=True)
    flops = softmax.flops_of(case, sum((thinned + 1) / 2 / rate for rate in LONGNET_RATES))
    return work.trial(ours, work.peers(form(fused=not case.train)), work.against(form()), flops)


def rows_of(mechanism: str, prepare: Callable[..., Trial], rng: Random) -> list[Case]:
    """Lengths are multiples of 1,024 and head counts multiples of 4."""
    drawn = Shape(1, 4, 1024 * rng.randint(4, 6), rng.choice((64, 128)))
    return Case(mechanism, prepare, FP32, Shape(1, 4, 4096, 64), quick=True).everywhere(drawn)


def rows(seed: int) -> Cases:
    for mechanism, prepare in (("hash", hashed), ("qk-drop", qk_drop), ("dilated", dilated)):
        yield from rows_of(mechanism, prepare, Random(f"{seed} {mechanism.replace('-', '_')}"))
    yield from Case("longnet", longnet, FP32, Shape(1, 4, 4096, 64)).everywhere()


def draw_hashed(sampler: CaseSampler) -> Case:
    buckets = sampler.size(2, 64)
    case = sampler.fit(sampler.shape, lambda shape: shape.length / buckets + 4 * buckets)
    return case.having(buckets=buckets)


def draw_dilated(sampler: CaseSampler) -> Case:
    rate, thinned = sampler.rng.choice((2, 3, 4, 8)), sampler.size(8, 1024)
    case = sampler.fit(lambda: sampler.shape(rate * thinned), lambda _: thinned / rate, rate)
    return case.having(segment=rate * thinned, rate=rate)


def draw_longnet(sampler: CaseSampler) -> Case:
    rate, thinned = LONGNET_RATES[-1], sampler.size(8, 512)
    case = sampler.fit(lambda: sampler.shape(rate * thinned), lambda _: 8 * thinned + 500, rate)
    return case.having(thinned=thinned)


SWEPT = [
    Swept("hash", hashed, draw_hashed, BARE),
    Swept("qk-drop", qk_drop, lambda it: it.fit(it.shape, lambda shape: shape.length / 2), BARE),
    Swept("dilated", dilated, draw_dilated, BARE),
    Swept("longnet", longnet, draw_longnet, BARE, weight=0.7),
]
