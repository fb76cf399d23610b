"""The families of cases for `attention`. Lengths pass the edges of tiles of 64 and 128."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import AttentionGrid as ag
from AttentionGrid import patterns, reference

from .case import Case, Draw, at_most_half

N = 150


def _case(name: str, inputs: dict[str, Tensor], **options: Any) -> Case:
    return Case(name, ag.attention, reference.attention, inputs, options)


def _under(name: str, pattern: ag.Pattern, mask: Tensor, inputs: dict[str, Tensor]) -> Case:
    function = partial(ag.attention, pattern=pattern)
    return Case(name, function, partial(reference.attention, mask=mask), inputs)


def _alike(q_ids: Tensor, k_ids: Tensor) -> Tensor:
    return q_ids[..., None] == k_ids[..., None, :]


def dense(draw: Draw) -> Iterator[Case]:
    for head_dim in (59, 64, 128, 256, 320):
        yield _case(f"head_dim {head_dim}", draw.qkv(70, N, head_dim, batch=1))
    yield _case("causal", draw.qkv(300, 300, batch=1), causal=True, return_lse=True)


def sparse(draw: Draw) -> Iterator[Case]:
    qkv, j = draw.qkv(N, N), draw.arange(N)
    i, heads = j[:, None], draw.arange(2).view(2, 1, 1)

    is_global = ~draw.flags(2, N)
    pattern = patterns.window(20, 9) | patterns.global_tokens(is_global)
    mask = (i - 20 <= j) & (j <= i + 9) | is_global[:, None, i] | is_global[:, None, None]
    yield _under("window and global", pattern, mask, qkv)
    to_dense = partial(pattern.to_dense, N, N, 1, device=draw.device)
    yield Case("to_dense", lambda: to_dense().float(), mask.float, {}, trains=False)

    ids = draw.integers(3, 2, 1, N).sort().values
    pattern = patterns.documents(ids[:, 0]) & patterns.causal()
    yield _under("documents", pattern, _alike(ids, ids) & (j <= i), qkv)

    q_ids, k_ids = draw.integers(3, 2, 2, 2, N)
    pattern = patterns.buckets(q_ids, k_ids) & patterns.causal()
    yield _under("buckets", pattern, _alike(q_ids, k_ids) & (j <= i), qkv)

    q_keep, k_keep = draw.flags(2, 2, 2, N)
    yield _under("keep", patterns.keep(q_keep, k_keep), q_keep[:, :, i] & k_keep[:, :, None], qkv)

    strided = (i // 128 == j // 128) & (i % 2 == heads) & (j % 2 == heads)
    counts = (i // 32 == j // 32).long() + strided
    yield _under("dilated", patterns.dilated([32, 128], [1, 2]), counts, qkv)

    layout = draw.flags(2, 2, 5, 5)
    yield _under("blocks", patterns.blocks(layout, 32), layout[:, :, i // 32, j // 32], qkv)

    for size, count in ((1, 9), (32, 2)):
        indices = draw.integers(N // size, 2, 1, N, count)
        mask = reference.selected_mask(indices, N, size)
        yield _under(f"selected by {size}", patterns.selected(indices, size), mask, qkv)

    mask = reference.neighborhood_mask((10, 15), 5).to(draw.device)
    yield _under("neighborhood", patterns.neighborhood((10, 15), 5), mask, qkv)


def options(draw: Draw) -> Iterator[Case]:
    qkv = draw.qkv(70, N)
    yield _case("mask and lengths", qkv, mask=draw.flags(70, N), kv_lengths=draw.tensor([N, 99]))
    yield _case("bias", qkv | {"bias": draw.normal(2, 70, N)})
    yield _case("relative bias", qkv | {"relative_bias": draw.normal(2, 41)})
    yield _case("softcap and ALiBi", qkv, softcap=3.0, alibi_slopes=draw.tensor([0.25, 0.01]))
    yield _case("sinks", qkv | {"sinks": draw.normal(2)}, causal=True)

    def drop(q: Tensor, k: Tensor, v: Tensor) -> Any:
        torch.manual_seed(1)
        return ag.attention(q, k, v, dropout=0.5)

    # With V the identity, the output shows which weights are kept.
    identity = torch.eye(N).to(qkv["v"]).expand(2, 1, N, N)
    kept = drop(0 * qkv["q"], qkv["k"], identity) != 0
    yield Case("dropout", drop, partial(reference.attention, gains=2 * kept), qkv)
    qk = {"q": qkv["q"], "k": qkv["k"]}
    yield Case("weights", ag.attention_weights, lambda q, k: reference.weights(q, k)[0], qk)


def _expanding(attend: Callable[..., Any], axis: int, names: str) -> Callable[..., Any]:
    """`attend` with a stride of 0 on `axis` of the named inputs and of the output's gradient."""

    def expand(x: Tensor) -> Tensor:
        return x.narrow(axis, 0, 1).expand_as(x)

    def call(**qkv: Tensor) -> Any:
        out = attend(**qkv | {name: expand(qkv[name]) for name in names}, causal=True)
        if out.requires_grad:
            out.register_hook(expand)
        return out

    return call


def strides(draw: Draw) -> Iterator[Case]:
    qkv = draw.qkv(N, N, heads=4)
    stored = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in qkv.items()}
    yield _case("[B, N, H, D]", stored, causal=True)
    for axis, names in ((0, "kv"), (1, "kv"), (2, "q"), (2, "kv"), (3, "kv")):
        pair = _expanding(ag.attention, axis, names), _expanding(reference.attention, axis, names)
        # Where all keys are equal, the gradients of q and k are 0, and only rounding is left.
        trains = (axis, names) != (2, "kv")
        yield Case(f"stride 0 on axis {axis} of {names}", *pair, qkv, trains=trains)


def large(draw: Draw) -> Iterator[Case]:
    """On a GPU, 2,048 tiles of 128 queries in a call, and then rows of 17 tiles."""
    batch, length = (128, 2100) if draw.device == "cuda" else (1, 600)
    for head_dim in (64, 128):
        qkv = draw.qkv(130, 130, head_dim, batch, 8)
        yield _case(f"items of head_dim {head_dim}", qkv, causal=True)
    ids, qkv = draw.integers(2, 2, batch, 8, 130), draw.qkv(130, 130, 64, batch, 8)
    yield _under("gathered items", patterns.buckets(*ids), _alike(*ids), qkv)
    yield _case("long rows", draw.qkv(length, length, batch=1), causal=True)
    if draw.device == "cpu" and draw.dtype is torch.float32:
        high = partial(ag.attention, precision="high")
        pair = [lambda f=f, **x: at_most_half(f(**x)) for f in (high, reference.attention)]
        yield Case("high precision", pair[0], pair[1], draw.qkv(600, 600, batch=1), trains=False)


def decode(draw: Draw) -> Iterator[Case]:
    for queries, head_dim in ((1, 64), (1, 128), (4, 64)):
        qkv = draw.qkv(queries, 1100, head_dim, heads=4)
        lengths = draw.tensor([1100, 301])
        yield _case(f"{queries} of head_dim {head_dim}", qkv, causal=True, kv_lengths=lengths)
    pair = [lambda q, k, f=f: f(q, k, k[..., :64]) for f in (ag.attention, reference.attention)]
    latents = {"q": draw.normal(2, 8, 1, 96), "k": draw.normal(2, 1, 1100, 96)}
    yield Case("values within the keys", pair[0], pair[1], latents, trains=False)


def paged(draw: Draw) -> Iterator[Case]:
    table, lengths = torch.randperm(20).view(2, 10).to(draw.device), draw.tensor([160, 160])

    def in_pages(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        options |= {"new_k": k[:, :, -q.shape[2] :], "new_v": v[:, :, -q.shape[2] :]}
        pools = [x.new_empty(20, 1, 16, 64) for x in (k, v)]
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table] = x.view(2, 10, 1, 16, 64)
            pool[table[:, -1], :, -1] = torch.nan  # The call must write the last token.
        return ag.paged_attention(q, pools[0], pools[1], table, lengths, **options)

    formula = partial(reference.attention, return_lse=True)
    for name, queries in (("step", 1), ("prompt", 70)):
        yield Case(name, in_pages, formula, draw.qkv(queries, 160), {"causal": True}, trains=False)
