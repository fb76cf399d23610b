"""Whole layers, with their checks, masks and caches, beside the same weights in plain PyTorch."""

import math
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid.layers.plain import alibi_slopes
from AttentionGrid.reference import dense_band, neighborhood_mask

from ..case import Case, Shape
from ..compare import Peer, Trial
from ..layer import Run, against_float64, layer_step, layer_trial, projected, tokens
from ..peers import aft, sdpa
from ..sampler import CaseSampler, Swept
from ..workload import Form
from . import Family, decode, hierarchical, neighborhood, reordered

WINDOW = 32


def _layer(kind: Callable[..., Any], case: Case, **options: Any) -> Any:
    return kind(case.shape.d_model, case.shape.heads, num_kv_heads=case.shape.kv_heads, **options)


def _sdpa(bias: Tensor | None = None, causal: bool = False) -> Form:
    """With a bias that is ready in the dtype of the call."""
    ready = cache(lambda dtype: None if bias is None else bias.to(dtype))
    return lambda q, k, v: scaled_dot_product_attention(
        q, k, v, ready(q.dtype), is_causal=causal, enable_gqa=True
    )


def _offsets(case: Case) -> Tensor:
    """i - j."""
    i = torch.arange(case.shape.length)
    return i[:, None] - i


def key_mask(case: Case) -> Tensor:
    batch, length = case.shape.batch, case.shape.length
    return torch.arange(length) <= torch.randint(length // 2, length, (batch, 1))


def dense(case: Case) -> Trial:
    causal = case.mechanism == "causal"
    return layer_trial(case, _layer(ag.SelfAttention, case, causal=causal), _sdpa(causal=causal))


def padding(case: Case) -> Trial:
    mask = key_mask(case)

    def around(form: Form) -> Run:
        return lambda layer, x: projected(form)(layer, x) * mask[..., None]

    form = _sdpa(sdpa.additive(mask[:, None, None]))
    return layer_trial(case, _layer(ag.SelfAttention, case), form, lambda f, x: f(x, mask), around)


def alibi(case: Case) -> Trial:
    layer, offsets = _layer(ag.SelfAttention, case, causal=True), _offsets(case)
    layer.use_alibi()
    bias = -alibi_slopes(case.shape.heads)[None, :, None, None] * offsets
    return layer_trial(case, layer, _sdpa(bias.masked_fill(offsets < 0, -torch.inf)))


def window(case: Case) -> Trial:
    bias = sdpa.additive(_offsets(case).abs() <= WINDOW)
    return layer_trial(case, _layer(ag.LocalAttention, case, window_size=WINDOW), _sdpa(bias))


def global_tokens(case: Case) -> Trial:
    chosen = torch.rand(case.shape.length) < 0.02
    visible = (_offsets(case).abs() <= WINDOW) | chosen | chosen[:, None]
    ours = partial(ag.GlobalAttention.__call__, global_mask=chosen.expand(case.shape.batch, -1))
    layer = _layer(ag.GlobalAttention, case, window_size=WINDOW)
    return layer_trial(case, layer, _sdpa(sdpa.additive(visible)), ours)


def cross(case: Case) -> Trial:
    (context,) = tokens(replace(case, shape=replace(case.shape, queries=None))).inputs
    layer, around = _layer(ag.CrossAttention, case), partial(projected, context=context)
    return layer_trial(case, layer, _sdpa(), lambda f, x: f(x, context), around)


def dilated(case: Case) -> Trial:
    rates = reordered.LONGNET_RATES
    layer = _layer(ag.DilatedAttention, case, dilation_rate=rates, segment_size=WINDOW, causal=True)
    return layer_trial(case, layer, reordered.longnet_form(case.shape.length, WINDOW))


def pooled(case: Case) -> Trial:
    layer = _layer(ag.HierarchicalAttention, case, block_size=hierarchical.BLOCK, causal=True)
    return layer_trial(case, layer, hierarchical.form(case.shape.length, causal=True))


def latent(case: Case) -> Trial:
    """Without rotary channels, which the `youtu-layer` cases have."""
    layer = ag.LatentAttention(case.shape.d_model, case.shape.heads, 64, 0, causal=True)

    def around(form: Form) -> Run:
        return lambda layer, x: projected(form, layer.kv_norm(layer.kv_down(x)))(layer, x)

    return layer_trial(case, layer, _sdpa(causal=True), around=around)


def image(case: Case, kernel: int) -> Trial:
    shape, side = case.shape, math.isqrt(case.shape.length)
    layer = ag.NeighborhoodAttention2d(shape.d_model, shape.heads, kernel)
    form = _sdpa(sdpa.additive(neighborhood_mask((side, side), kernel)))

    def ours(layer: Any, x: Tensor) -> Tensor:
        return layer(x.unflatten(1, (side, side))).flatten(1, 2)

    return layer_trial(
        case, layer, form, ours, lambda f: lambda it, x: projected(f)(it.attention, x)
    )


def attention_free(case: Case) -> Trial:
    """AFT-local as labml calls it: time first, with a causal mask."""
    shape, mask = case.shape, (_offsets(case) >= 0)[:, :, None]
    layer = ag.AFTLocal(shape.d_model, shape.length, WINDOW)
    band = nn.init.normal_(layer.band).detach().to(case.dtype).float()
    w = dense_band(band, shape.length).where(mask[..., 0], -torch.inf).requires_grad_(case.train)

    def ours(layer: Any, x: Tensor) -> Tensor:
        x = x.view(shape.length, shape.batch, -1)
        return layer(query=x, key=x, value=x, mask=mask).view(shape.batch, shape.length, -1)

    def around(form: Form) -> Run:
        def run(layer: Any, x: Tensor) -> Tensor:
            rows = x.view(shape.length, shape.batch, -1)
            mixed = form(layer.query(rows), layer.key(rows), layer.value(rows))
            return layer.output(mixed).view_as(x)

        return run

    return layer_trial(case, layer, lambda q, k, v: aft.dense(q, k, v, w.to(q)), ours, around)


def multihead(case: Case, masks: str, with_weights: bool) -> Trial:
    """Beside `nn.MultiheadAttention`, which has a fused path of its own for inference."""
    work = tokens(case)
    theirs = nn.MultiheadAttention(case.shape.d_model, case.shape.heads, batch_first=True)
    options: dict[str, Any] = {
        "unmasked": {},
        "padded": {"key_padding_mask": ~key_mask(case)},
        "masked": {"attn_mask": _offsets(case) < 0},
        "causal": {"attn_mask": _offsets(case) < 0, "is_causal": True},
    }

    def run(layer: Any, x: Tensor) -> Tensor:
        return layer(x, x, x, need_weights=with_weights, **options[masks])[0]

    ours = layer_step(ag.swap_attention(deepcopy(theirs)), work, run)
    peer = Peer("pytorch", partial(layer_step, theirs, work, run))
    return Trial(ours, [peer], against_float64(theirs, work, run))


def cached(case: Case, kv_dtype: str = "") -> Trial:
    """New tokens after a cache that is full but for them. The peer writes into fixed buffers."""
    shape, layer = case.shape, _layer(ag.SelfAttention, case, causal=True)
    buffers, past = torch.randn(2, *shape.kv, dtype=case.dtype), shape.length - shape.q[2]
    k, v = buffers[:, :, :, :past]
    stored: Any = {"kv_dtype": torch.int8} if kv_dtype else {}
    if case.mechanism == "paged":
        filled = ag.PagedKVCache(shape.batch * (shape.length // 16 + 1), page_size=256, **stored)
        filled.attend(k, k, v, pattern=ag.patterns.window(0))
    else:
        filled = layer.new_cache(shape.length, **stored)
        filled.append(k, v)
    ready = cache(lambda dtype: (buffers.to(dtype).unbind(), sdpa.folded_mask(shape, dtype)))

    def form(q: Tensor, new_k: Tensor, new_v: Tensor) -> Tensor:
        (keys, values), mask = ready(q.dtype)
        keys[:, :, past:], values[:, :, past:] = new_k, new_v
        return sdpa.folded(q, keys, values, mask)

    # A shallow copy shares the storage, and leaves the length of the original as it is.
    trial = layer_trial(case, layer, form, lambda f, x: f(x, cache=copy(filled)))
    return replace(trial, peers=trial.peers[:1])  # The other would keep its cache in fp32.


def fit(sampler: CaseSampler, draw: Callable[[], Shape], heads_by: int = 1) -> Case:
    """The whole layer runs in float64 too, and PyTorch's 16-bit projections can be far slower."""
    slowdown = 4 if sampler.case.dtype.itemsize > 2 else 24

    def keys(shape: Shape) -> float:
        projected = shape.length / shape.q[2] if sampler.case.mechanism == "cross" else 1
        return 4 * shape.length + slowdown * projected * shape.d_model

    return sampler.fit(draw, keys, heads_by, layouts=())


def draw(sampler: CaseSampler) -> Case:
    mechanism = sampler.case.mechanism

    def shape() -> Shape:
        drawn = sampler.shape(grouped=mechanism not in UNGROUPED)
        return replace(drawn, queries=sampler.size(2, 1024)) if mechanism == "cross" else drawn

    case = fit(sampler, shape, reordered.LONGNET_RATES[-1] if mechanism == "longnet" else 1)
    if mechanism != "multihead":
        return case
    masks = sampler.rng.choice(("unmasked", "padded", "masked", "causal"))
    return case.having(masks=masks, with_weights=sampler.chance(0.3))


def draw_cached(sampler: CaseSampler) -> Case:
    queries = sampler.size(2, 32) if sampler.chance(0.3) else 1
    case = fit(sampler, partial(decode.drawn_shape, sampler, queries))
    return case.having(kv_dtype=decode.drawn_kv_dtype(sampler, case))


UNGROUPED = ("longnet", "hierarchical", "aft-local", "multihead", "latent")
TRIALS = {
    "dense": dense,
    "causal": dense,
    "padding": padding,
    "alibi": alibi,
    "window": window,
    "global": global_tokens,
    "cross": cross,
    "longnet": dilated,
    "hierarchical": pooled,
    "aft-local": attention_free,
    "latent": latent,
}
SWEPT = [
    *(Swept(mechanism, trial, draw, ["layer"], weight=0.7) for mechanism, trial in TRIALS.items()),
    Swept("neighborhood", image, partial(neighborhood.draw, fit=fit), ["layer"]),
    Swept("multihead", multihead, draw, ["layer"], weight=2),
    Swept("decode", cached, draw_cached, ["layer"], weight=2, train_share=0),
    Swept("paged", cached, draw_cached, ["layer"], train_share=0),
]
FAMILIES = [Family("layers", swept=SWEPT)]
