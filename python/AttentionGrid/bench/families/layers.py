"""Whole layers, with their checks, masks and caches, beside the same weights in plain PyTorch."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.layers.plain import alibi_slopes

from .. import limits
from ..case import FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..layer import Run, against_float64, key_mask, layer_step, tokens
from ..peers import aft, sdpa
from ..sampler import CaseSampler, Swept
from ..workload import Form, Step, in_fp32
from . import hierarchical, reordered, structured

WINDOW = 32


def _projected(form: Form, layer: Any, x: Tensor, context: Tensor | None = None) -> Tensor:
    """`form` between the layer's projections, as a model would write it."""
    source = x if context is None else context.to(x.dtype)
    q, k, v = (
        y.unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
        for y in (layer.q_proj(x), layer.k_proj(source), layer.v_proj(source))
    )
    return layer.out_proj(form(q, k, v).transpose(1, 2).flatten(2))


def _through_latents(form: Form, layer: Any, x: Tensor) -> Tensor:
    return _projected(form, layer, x, layer.kv_norm(layer.kv_down(x)))


def _trial(
    case: Case, layer: nn.Module, form: Form, ours: Run | None = None, around: Form = _projected
) -> Trial:
    """The peer is `around(form, layer, x)`, and the reference the same in float64."""
    work, plain = tokens(case), partial(around, form)
    peers = [Peer("pytorch", partial(layer_step, layer, work, plain))]
    wide = partial(layer_step, layer, work, partial(around, in_fp32(form)))
    peers += [Peer("pytorch in fp32", wide)] * (case.dtype.itemsize == 2)
    return Trial(layer_step(layer, work, ours), peers, against_float64(layer, work, plain))


def _layer(kind: Callable[..., Any], case: Case, **options: Any) -> Any:
    return kind(case.shape.d_model, case.shape.heads, num_kv_heads=case.shape.kv_heads, **options)


def _sdpa(bias: Tensor | None = None, causal: bool = False) -> Form:
    """With a bias or a boolean mask that is ready in the dtype of the call."""
    bias = sdpa.additive(bias) if bias is not None and bias.dtype is torch.bool else bias
    ready = cache(lambda dtype: None if bias is None else bias.to(dtype))
    return lambda q, k, v: scaled_dot_product_attention(
        q, k, v, ready(q.dtype), is_causal=causal, enable_gqa=True
    )


def _offsets(case: Case) -> Tensor:
    """i - j."""
    i = torch.arange(case.shape.length)
    return i[:, None] - i


def trial(case: Case, kernel: int = 0) -> Trial:
    """Of a softmax layer. The latent one has no rotary channels, which `youtu-layer` has."""
    shape, batch = case.shape, case.shape.batch
    make, beside = partial(_layer, case=case), partial(_trial, case)
    match case.mechanism:
        case "dense" | "causal":
            causal = case.mechanism == "causal"
            return beside(make(ag.SelfAttention, causal=causal), _sdpa(causal=causal))
        case "padding":
            layer, mask = make(ag.SelfAttention), key_mask(case)
            form, ours = _sdpa(mask[:, None, None]), lambda layer, x: layer(x, mask)
            return beside(layer, form, ours, lambda *given: _projected(*given) * mask[..., None])
        case "alibi":
            layer, offsets = make(ag.SelfAttention, causal=True), _offsets(case)
            layer.use_alibi()
            bias = -alibi_slopes(shape.heads)[None, :, None, None] * offsets
            return beside(layer, _sdpa(bias.masked_fill(offsets < 0, -torch.inf)))
        case "window":
            layer = make(ag.LocalAttention, window_size=WINDOW)
            return beside(layer, _sdpa(_offsets(case).abs() <= WINDOW))
        case "global":
            chosen = torch.rand(shape.length) < 0.02
            form = _sdpa((_offsets(case).abs() <= WINDOW) | chosen | chosen[:, None])
            layer, flags = make(ag.GlobalAttention, window_size=WINDOW), chosen.expand(batch, -1)
            return beside(layer, form, lambda layer, x: layer(x, global_mask=flags))
        case "cross":
            (context,) = tokens(case.but(queries=None)).inputs
            around = partial(_projected, context=context)
            return beside(make(ag.CrossAttention), _sdpa(), lambda f, x: f(x, context), around)
        case "longnet":
            rates = reordered.LONGNET_RATES
            layer = make(ag.DilatedAttention, dilation_rate=rates, segment_size=WINDOW, causal=True)
            return beside(layer, reordered.longnet_form(shape.length, WINDOW))
        case "hierarchical":
            layer = make(ag.HierarchicalAttention, block_size=hierarchical.BLOCK, causal=True)
            return beside(layer, hierarchical.form(shape.length, causal=True))
        case "latent":
            layer = ag.LatentAttention(shape.d_model, shape.heads, 64, 0, causal=True)
            return beside(layer, _sdpa(causal=True), None, _through_latents)
    image = (math.isqrt(shape.length),) * 2
    return beside(
        ag.NeighborhoodAttention2d(shape.d_model, shape.heads, kernel),
        _sdpa(reference.neighborhood_mask(image, kernel)),
        lambda layer, x: layer(x.unflatten(1, image)).flatten(1, 2),
        lambda form, layer, x: _projected(form, layer.attention, x),
    )


def attention_free(case: Case) -> Trial:
    """AFT-local as labml calls it: time first, with a causal mask."""
    shape, mask = case.shape, (_offsets(case) >= 0)[:, :, None]
    layer = ag.AFTLocal(shape.d_model, shape.length, WINDOW)
    band = nn.init.normal_(layer.band).detach().to(case.dtype).float()
    w = reference.dense_band(band, shape.length).where(mask[..., 0], -torch.inf)
    w.requires_grad_(case.train)

    def ours(layer: Any, x: Tensor) -> Tensor:
        rows = x.view(shape.length, shape.batch, -1)
        return layer(query=rows, key=rows, value=rows, mask=mask).view_as(x)

    def around(form: Form, layer: Any, x: Tensor) -> Tensor:
        rows = x.view(shape.length, shape.batch, -1)
        return layer.output(form(layer.query(rows), layer.key(rows), layer.value(rows))).view_as(x)

    return _trial(case, layer, lambda q, k, v: aft.dense(q, k, v, w.to(q)), ours, around)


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
    both = _trial(case, layer, form, lambda f, x: f(x, cache=copy(filled)))
    return replace(both, peers=both.peers[:1])  # The other would keep its cache in fp32.


def colt5(case: Case) -> Trial:
    """Beside the `colt5-attention` package, which has its own router and so is not checked."""
    (batch, heads, length, _), dim, work = case.shape.q, case.shape.d_model, tokens(case)
    sizes = {"num_heavy_tokens_q": length // 16, "num_heavy_tokens_kv": length // 8}
    sizes |= {"light_heads": heads // 4, "heavy_heads": heads * 3 // 4}
    layer = ag.Colt5Attention(dim, causal=False, **sizes)

    def package() -> Step:
        from colt5_attention import ConditionalRoutedAttention

        return layer_step(ConditionalRoutedAttention(dim, use_flash_attn=True, **sizes), work)

    light, heavy = (sum(x.numel() for x in it.parameters()) for it in (layer.light, layer.heavy))
    keys = 129 * sizes["light_heads"] + length // 128 * sizes["heavy_heads"]
    flops = batch * length * (2 * light + 3 / 16 * heavy + 4 * 64 * keys) * (3 if case.train else 1)
    peak = {"peak": limits.arithmetic(case.device, case.dtype)}
    peers = [Peer("colt5-attention", package, checked=False)]
    return Trial(layer_step(layer, work), peers, against_float64(layer, work), flops, peak)


def rows(seed: int) -> Cases:
    drawn = Shape(1, 4, 512 * Random(f"{seed} colt5").randint(4, 20), 64)
    for shape, device in product((Shape(1, 8, 4096, 64), drawn), ("cpu", "cuda")):
        yield from Case("colt5", colt5, FP32, shape, device=device).both()


def draw(sampler: CaseSampler) -> Case:
    grouped = sampler.case.mechanism not in ("longnet", "hierarchical", "aft-local", "latent")
    heads_by = reordered.LONGNET_RATES[-1] if sampler.case.mechanism == "longnet" else 1
    return sampler.fit_layer(partial(sampler.shape, grouped=grouped, most_queries=1024), heads_by)


def draw_cached(sampler: CaseSampler) -> Case:
    queries = sampler.size(2, 32) if sampler.chance(0.3) else 1
    case = sampler.fit_layer(partial(sampler.cache, queries))
    return case.having(kv_dtype=sampler.kv_dtype(case))


def draw_colt5(sampler: CaseSampler) -> Case:
    """In fp32, since 16-bit scores route other tokens than the float64 reference does."""

    def shape() -> Shape:
        return Shape(sampler.size(1, 4), sampler.rng.choice((4, 8)), sampler.length(32), 64)

    return sampler.fit(shape, lambda s: 2 * s.d_model + s.length / 100, heads_by=4, layouts=())


KINDS = "dense causal padding alibi window global cross longnet hierarchical latent"
SWEPT = [
    *(Swept(mechanism, trial, draw, ["layer"], weight=0.7) for mechanism in KINDS.split()),
    Swept("aft-local", attention_free, draw, ["layer"], weight=0.7),
    Swept("neighborhood", trial, structured.draw_image, ["layer"]),
    Swept("decode", cached, draw_cached, ["layer"], weight=2, train_share=0),
    Swept("paged", cached, draw_cached, ["layer"], train_share=0),
    Swept("colt5", colt5, draw_colt5, ["layer"], weight=1.5, dtypes=["fp32"]),
]
