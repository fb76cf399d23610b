"""The families of cases for the ops that have kernels of their own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.ops.buckets import project_to_buckets
from AttentionGrid.ops.routing import route
from AttentionGrid.ops.tokens import gather_tokens

from .case import Case, Draw, at_most_half

N = 150


def landmark(draw: Draw) -> Iterator[Case]:
    pair = ag.fused_landmark_attention, reference.landmark_attention
    regular = {"is_mem": None, "block_size": 50}
    yield Case("regular", *pair, draw.qkv(N, N), regular)
    scattered = {"is_mem": draw.integers(30, N) == 0, "key_mask": draw.flags(2, N)}
    yield Case("scattered", *pair, draw.qkv(70, N, 128), scattered)
    yield Case("top-k step", *pair, draw.qkv(1, N + 9), regular | {"top_k": 2})


def hierarchical(draw: Draw) -> Iterator[Case]:
    pair = ag.hierarchical_attention, reference.hierarchical_attention
    yield Case("padded", *pair, draw.qkv(N, N), {"key_mask": draw.flags(2, N)})
    yield Case("causal", *pair, draw.qkv(N, N), {"causal": True})
    yield Case("step", *pair, draw.qkv(1, N), {"causal": True})


def aft(draw: Draw) -> Iterator[Case]:
    qkv = {name: draw.normal(2, 70, 24) for name in "qkv"}
    local = qkv | {"band": draw.normal(70, 9)}
    yield Case("simple", ag.aft, reference.aft, qkv, {"key_mask": draw.flags(2, 70)})
    yield Case("local", ag.aft, reference.aft, local, {"causal": True})
    yield Case("full", ag.aft, reference.aft, qkv | {"bias": draw.normal(70, 70)})
    image = {name: draw.normal(2, 7, 9, 3 if name == "k" else 24) for name in "qkv"}
    yield Case("conv", ag.aft_conv, reference.aft, image | {"kernel": draw.normal(3, 3, 5)})
    causal = partial(reference.aft, causal=True)
    yield Case("decode", lambda **x: ag.aft_decode(**x)[0], causal, local, trains=False)


def linear(draw: Draw) -> Iterator[Case]:
    pair = ag.linear_attention, reference.linear_attention
    qk = {name: draw.normal(2, 1, 37, 40) for name in "qk"}
    values = {"v": draw.normal(2, 2, 37, 48), "state": draw.normal(2, 2, 40, 48)}
    gates = {"decay": -(draw.normal(2, 2, 37) ** 4), "beta": draw.normal(2, 2, 37).sigmoid()}
    options = {"normalize_qk": True, "return_state": True}
    delta = qk | values | gates
    yield Case("gated delta rule", *pair, delta, options | {"key_mask": draw.flags(2, 37)})
    step = {name: x if name == "state" else x[:, :, :1] for name, x in delta.items()}
    yield Case("step", *pair, step, options)
    channels = qk | {"v": values["v"], "decay": -(draw.normal(2, 2, 37, 40) ** 4)}
    yield Case("packed, by channel", *pair, channels, {"offsets": draw.tensor([0, 20, 20, 37])})
    taps = {"x": draw.normal(2, 37, 70), "weight": draw.normal(70, 4), "bias": draw.normal(70)}
    taps["state"] = draw.normal(2, 3, 70)
    silu = {"activation": "silu", "return_state": True, "key_mask": draw.flags(2, 37)}
    yield Case("convolution", ag.causal_conv1d, reference.causal_conv1d, taps, silu)


def routing(draw: Draw) -> Iterator[Case]:
    scores = {"scores": draw.normal(3, 700)}
    options = {"k": 40, "mask": draw.flags(3, 700)}
    yield Case("soft top-k", ag.soft_top_k, reference.soft_top_k, scores, options)

    def best(scores: Tensor) -> Tensor:
        order = scores.argsort(descending=True, stable=True)
        return reference.soft_top_k(scores, 40).gather(1, order[:, :50])

    yield Case("choice", lambda scores: route(scores, 40, 50).weights[:, 0], best, scores)

    # Small integers make every score exact, and many equal.
    shapes = (2, 3, 40, 16), (2, 700, 16), (2, 3, 40)
    q, k, weights = ((draw.integers(5, *shape) - 2).to(draw.dtype) for shape in shapes)
    found = partial(ag.top_keys, q, k, weights, 50)
    by_sorting = reference.top_keys(q.double(), k.double(), weights.double(), 50)
    yield Case("top keys", lambda: found().float(), by_sorting.float, {}, trains=False)


def tokens(draw: Draw) -> Iterator[Case]:
    """The ops that hash, sort and drop the tokens of [B, N, H, D]."""
    x, ids, keep = draw.normal(2, N, 2, 8), draw.integers(300, 2, N, 2), draw.flags(2, N, 2)

    def by(x: Tensor, keys: Tensor) -> Tensor:
        return x.take_along_dim(keys.argsort(dim=1, stable=True)[..., None], 1)

    def kept(x: Tensor) -> Tensor:
        return gather_tokens(x, ag.pad_index(*ag.compact(x, keep)[1:]))

    def kept_formula(x: Tensor) -> Tensor:
        return by(x * keep[..., None], (~keep).long())[:, : int(keep.sum(1).max())]

    def hashed() -> Tensor:
        return project_to_buckets(x, torch.eye(8), 16).float()

    def placed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))
        out = ag.qk_sparse_attention_kernel(q, k, v, q_idx=ids, k_idx=ids[:, :, :1])
        return out.transpose(1, 2)

    yield Case(
        "sort", lambda x: ag.sort_bucketed_attention(x, ids)[0], lambda x: by(x, ids), {"x": x}
    )
    yield Case("compact", kept, kept_formula, {"x": x})
    yield Case("hash", hashed, torch.cat([x, -x], -1).argmax(-1).float, {}, trains=False)
    formula = partial(reference.attention, mask=ids.mT[..., None] >= ids[:, None, None, :, 0])
    yield Case("positions", placed, formula, draw.qkv(N, N))


def loss(draw: Draw) -> Iterator[Case]:
    pair = ag.linear_cross_entropy, reference.linear_cross_entropy
    head = {"hidden": draw.normal(N, 32), "weight": draw.normal(1003, 32) / 4}
    targets = draw.integers(1003, N).where(draw.flags(N), -100)
    yield Case("mean", *pair, head, {"targets": targets})
    each = {"targets": targets, "reduction": "none"}
    yield Case("each, with a bias", *pair, head | {"bias": draw.normal(1003)}, each)
    shaped = {"label_smoothing": 0.1, "class_weight": draw.normal(1003).abs(), "softcap": 3.0}
    yield Case("smoothed, weighted and capped", *pair, head, {"targets": targets} | shaped)


def rotary(draw: Draw) -> Iterator[Case]:
    pair, x = (ag.rotary_embedding, reference.rotary_embedding), {"x": draw.normal(2, 3, N, 64)}
    yield Case("halves", *pair, x)
    options = {"positions": draw.integers(N, 2, N), "rotary_dim": 40, "interleaved": True}
    yield Case("interleaved", *pair, x, options)
    yield Case("float positions", *pair, x, {"positions": draw.arange(N).float() * 0.37})
    slowed = partial(ag.rotary_embedding, scaling=ag.RotaryScaling("linear", 4))
    yield Case("scaled", slowed, partial(pair[1], positions=draw.arange(N).double() / 4), x)
    angles = draw.arange(N)[:, None] * 10000 ** -(draw.arange(32).double() / 32)
    tables = angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)
    yield Case("tables", partial(ag.rotary_embedding, tables=tables), pair[1], x)


def int8(draw: Draw) -> Iterator[Case]:
    """Rounding may decide a tie either way, so the rows lie where int8 holds them exactly."""
    if draw.dtype is torch.float64:
        return
    codes = (draw.integers(255, 2, 2, 1, N, 72) - 127).to(draw.dtype)
    codes[..., ::4] = 127
    kv = {"k": codes[0] / 64, "v": codes[1] / 64}
    yield Case(
        "round trip",
        lambda k, v: ag.dequantize_kv(*ag.quantize_kv(k, v)),
        lambda k, v: (k, v),
        kv,
        trains=False,
    )
    for queries in (1, 100):
        yield Case(
            f"{queries} queries",
            lambda q, k, v: at_most_half(ag.attention(q, *ag.quantize_kv(k, v), causal=True)),
            lambda q, k, v: at_most_half(reference.attention(q, k, v, causal=True)),
            kv | {"q": draw.normal(2, 2, queries, 72)},
            trains=False,
        )


def merge(draw: Draw) -> Iterator[Case]:
    def of_stacks(merge_lists: Callable[..., Any]) -> Callable[..., Any]:
        return lambda outputs, lses: merge_lists(outputs.unbind(), lses.unbind())

    parts = {"outputs": draw.normal(3, 2, 2, N, 59), "lses": draw.normal(3, 2, 2, N)}
    pair = of_stacks(ag.merge_attention), of_stacks(reference.merge_attention)
    yield Case("three parts", *pair, parts)


FAMILIES = [landmark, aft, linear, routing, tokens, loss, rotary, int8, merge]
