"""For the sweep: whole layers, with their checks, masks and caches."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag
from AttentionGrid.bench.case import Case, Peer, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.families import decode, hierarchical, longnet
from AttentionGrid.bench.layer_trial import (
    Run,
    error_against_float64,
    layer_step,
    layer_trial,
    projected,
    random_tokens,
)
from AttentionGrid.bench.peers import aft, sdpa
from AttentionGrid.bench.workload import Attend, Shape, Spec
from AttentionGrid.layers.plain import alibi_slopes

WINDOW = 32


def _layer(kind: Callable[..., Any], spec: Spec, **options: Any) -> Any:
    shape = spec.shape
    return kind(shape.heads * shape.width, shape.heads, num_kv_heads=shape.kv_heads, **options)


def _sdpa(bias: Tensor | None = None, causal: bool = False) -> Attend:
    """With a bias that is ready in the dtype of the call."""
    ready = cache(lambda dtype: None if bias is None else bias.to(dtype))
    return lambda q, k, v: scaled_dot_product_attention(
        q, k, v, ready(q.dtype), is_causal=causal, enable_gqa=True
    )


def _offsets(spec: Spec) -> Tensor:
    """i - j."""
    tokens = torch.arange(spec.shape.length)
    return tokens[:, None] - tokens


def _key_mask(spec: Spec) -> Tensor:
    batch, length = spec.shape.batch, spec.shape.length
    return torch.arange(length) <= torch.randint(length // 2, length, (batch, 1))


def dense(spec: Spec, causal: bool = False) -> Trial:
    return layer_trial(spec, _layer(ag.SelfAttention, spec, causal=causal), _sdpa(causal=causal))


def padding(spec: Spec) -> Trial:
    mask = _key_mask(spec)

    def around(form: Attend) -> Run:
        return lambda layer, x: projected(form)(layer, x) * mask[..., None]

    form = _sdpa(sdpa.additive(mask[:, None, None], torch.float32))
    return layer_trial(spec, _layer(ag.SelfAttention, spec), form, lambda f, x: f(x, mask), around)


def alibi(spec: Spec) -> Trial:
    layer, offsets = _layer(ag.SelfAttention, spec, causal=True), _offsets(spec)
    layer.use_alibi()
    bias = -alibi_slopes(spec.shape.heads)[None, :, None, None] * offsets
    return layer_trial(spec, layer, _sdpa(bias.masked_fill(offsets < 0, -torch.inf)))


def window(spec: Spec) -> Trial:
    bias = sdpa.additive(_offsets(spec).abs() <= WINDOW, torch.float32)
    return layer_trial(spec, _layer(ag.LocalAttention, spec, window_size=WINDOW), _sdpa(bias))


def global_tokens(spec: Spec) -> Trial:
    chosen = torch.rand(spec.shape.length) < 0.02
    visible = (_offsets(spec).abs() <= WINDOW) | chosen | chosen[:, None]
    ours = partial(ag.GlobalAttention.__call__, global_mask=chosen.expand(spec.shape.batch, -1))
    layer = _layer(ag.GlobalAttention, spec, window_size=WINDOW)
    return layer_trial(spec, layer, _sdpa(sdpa.additive(visible, torch.float32)), ours)


def cross(spec: Spec) -> Trial:
    context, _ = random_tokens(replace(spec, shape=replace(spec.shape, queries=None)))
    layer, around = _layer(ag.CrossAttention, spec), partial(projected, context=context)
    return layer_trial(spec, layer, _sdpa(), lambda f, x: f(x, context), around)


def dilated(spec: Spec) -> Trial:
    rates = longnet.RATES
    layer = _layer(ag.DilatedAttention, spec, dilation_rate=rates, segment_size=WINDOW, causal=True)
    return layer_trial(spec, layer, longnet.form(spec.shape.length, WINDOW, fused=False))


def pooled(spec: Spec) -> Trial:
    layer = _layer(ag.HierarchicalAttention, spec, block_size=hierarchical.BLOCK, causal=True)
    return layer_trial(spec, layer, hierarchical.form(spec.shape.length, causal=True))


def attention_free(spec: Spec) -> Trial:
    """AFT-local as labml calls it: time first, with a causal mask."""
    shape, offsets = spec.shape, _offsets(spec)
    layer = ag.AFTLocal(shape.heads * shape.width, shape.length, WINDOW)
    nn.init.normal_(layer.band)
    mask = (offsets >= 0)[:, :, None]
    w = (
        layer.band.detach()
        .to(spec.dtype)
        .float()
        .gather(1, (WINDOW - 1 - offsets).clamp(0, WINDOW))
    )
    w = w.where(offsets < WINDOW, 0).masked_fill(offsets < 0, -torch.inf).requires_grad_(spec.train)

    def ours(layer: Any, x: Tensor) -> Tensor:
        x = x.view(shape.length, shape.batch, -1)
        return layer(query=x, key=x, value=x, mask=mask).view(shape.batch, shape.length, -1)

    def around(form: Attend) -> Run:
        def run(layer: Any, x: Tensor) -> Tensor:
            tokens = x.view(shape.length, shape.batch, -1)
            mixed = form(layer.query(tokens), layer.key(tokens), layer.value(tokens))
            return layer.output(mixed).view_as(x)

        return run

    return layer_trial(spec, layer, lambda q, k, v: aft.dense(q, k, v, w.to(q)), ours, around)


def multihead(spec: Spec, masks: str, weights: bool) -> Trial:
    """Beside `nn.MultiheadAttention`, which has a fused path of its own for inference."""
    shape, (x, dout) = spec.shape, random_tokens(spec)
    theirs = nn.MultiheadAttention(shape.heads * shape.width, shape.heads, batch_first=True)
    options: dict[str, Any] = {
        "unmasked": {},
        "padded": {"key_padding_mask": ~_key_mask(spec)},
        "masked": {"attn_mask": _offsets(spec) < 0},
        "causal": {"attn_mask": _offsets(spec) < 0, "is_causal": True},
    }

    def run(layer: Any, x: Tensor) -> Tensor:
        return layer(x, x, x, need_weights=weights, **options[masks])[0]

    ours = layer_step(ag.swap_attention(deepcopy(theirs)), x, dout, run)
    peer = Peer("pytorch", partial(layer_step, theirs, x, dout, run))
    return Trial(ours, [peer], error_against_float64(theirs, x, dout, run), 0, {})


def cached(spec: Spec, paged: bool) -> Trial:
    """New tokens after a cache that is full but for them. The peer writes into fixed buffers."""
    shape, new = spec.shape, spec.shape.queries or 1
    layer, past = _layer(ag.SelfAttention, spec, causal=True), shape.length - new
    kv_heads = layer.num_kv_heads
    buffers = torch.randn(2, shape.batch, kv_heads, shape.length, shape.width, dtype=spec.dtype)
    k, v = buffers[:, :, :, :past]
    filled = layer.new_cache(shape.length)
    if paged:
        filled = ag.PagedKVCache(shape.batch * (shape.length // 16 + 1), page_size=256)
        filled.attend(k, k, v, pattern=ag.patterns.window(0))
    else:
        filled.append(k, v)
    later = (
        torch.ones(new, shape.length, dtype=torch.bool)
        .tril(past)
        .repeat(shape.heads // kv_heads, 1)
    )

    @cache
    def ready(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        keys, values = buffers.to(dtype)
        return keys, values, sdpa.additive(later, dtype) if new > 1 else None

    def form(q: Tensor, new_k: Tensor, new_v: Tensor) -> Tensor:
        keys, values, mask = ready(q.dtype)
        keys[:, :, past:], values[:, :, past:] = new_k, new_v
        return sdpa.folded(q, keys, values, mask)

    # A shallow copy shares the storage, and leaves the length of the original as it is.
    trial = layer_trial(spec, layer, form, lambda f, x: f(x, cache=copy(filled)))
    return replace(trial, peers=trial.peers[:1])  # The other would keep its cache in fp32.


TRIALS: dict[str, Callable[[Spec], Trial]] = {
    "dense": dense,
    "causal": partial(dense, causal=True),
    "padding": padding,
    "alibi": alibi,
    "window": window,
    "global": global_tokens,
    "cross": cross,
    "longnet": dilated,
    "hierarchical": pooled,
    "aft-local": attention_free,
}
UNGROUPED = ("longnet", "hierarchical", "aft-local", "multihead")


def _spec(dice: Dice, draw: Callable[[], Shape], heads_by: int = 1) -> Spec:
    """The whole layer runs in float64 too, and PyTorch's 16-bit projections can be far slower."""
    slowdown = 4 if dice.dtype.itemsize > 2 else 24

    def keys(shape: Shape) -> float:
        tokens = shape.length / shape.queries if dice.mechanism == "cross" and shape.queries else 1
        return 4 * shape.length + slowdown * tokens * shape.heads * shape.width

    return dice.spec(draw, keys, heads_by, layouts=())


def draw(dice: Dice) -> Case:
    def shape() -> Shape:
        drawn = dice.shape(grouped=dice.mechanism not in UNGROUPED)
        return replace(drawn, queries=dice.size(2, 1024)) if dice.mechanism == "cross" else drawn

    spec = _spec(dice, shape, longnet.RATES[-1] if dice.mechanism == "longnet" else 1)
    if dice.mechanism != "multihead":
        return dice.case(spec, TRIALS[dice.mechanism])
    masks, weights = dice.rng.choice(("unmasked", "padded", "masked", "causal")), dice.chance(0.3)
    prepare = partial(multihead, masks=masks, weights=weights)
    return dice.case(spec, prepare, words=masks + " with-weights" * weights)


def draw_cached(dice: Dice) -> Case:
    queries = dice.size(2, 32) if dice.chance(0.3) else 1
    spec = _spec(dice, partial(decode.drawn_shape, dice, queries))
    return dice.case(spec, partial(cached, paged=dice.mechanism == "paged"))


SWEPT = [
    *(Swept(mechanism, draw, ["layer"], weight=0.7) for mechanism in TRIALS),
    Swept("multihead", draw, ["layer"], weight=2),
    Swept("decode", draw_cached, ["layer"], weight=2, train_share=0),
    Swept("paged", draw_cached, ["layer"], train_share=0),
]
