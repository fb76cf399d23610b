"""PyTorch's own code under `enable` or after `swap_attention`, beside the same code as it comes."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import AttentionGrid as ag

from .. import softmax
from ..case import Case
from ..compare import Peer, Trial
from ..layer import Run, against_float64, key_mask, layer_step, tokens
from ..sampler import CaseSampler, Swept
from ..timing import Within
from ..workload import Workload
from . import options


def enabled(case: Case, kind: str) -> Trial:
    """A call that stays with PyTorch shows what the decision costs."""
    work = Workload.random(case, visible=options.visibility(case, kind))
    mask = softmax.mask(work.visible, *work.inputs[:2]) if kind in options.MASKS else None
    flags: Any = {"is_causal": kind == "causal", "enable_gqa": bool(case.shape.kv_heads)}
    call = partial(scaled_dot_product_attention, attn_mask=mask, **flags)
    trial = softmax.trial(work, call, [work.peer("sdpa", call)])
    return replace(trial, ours=Within(trial.ours, ag.enable))


def _swapped(case: Case, theirs: nn.Module, run: Run | None = None) -> Trial:
    work = tokens(case)
    ours = layer_step(ag.swap_attention(deepcopy(theirs)), work, run)
    peer = Peer("pytorch", partial(layer_step, theirs, work, run))
    return Trial(ours, [peer], against_float64(theirs, work, run))


def multihead(case: Case, masks: str, with_weights: bool) -> Trial:
    """`nn.MultiheadAttention` has a fused path of its own for inference."""
    keywords: dict[str, Any] = {"need_weights": with_weights, "is_causal": masks == "causal"}
    if masks == "padded":
        keywords["key_padding_mask"] = ~key_mask(case)
    elif masks != "unmasked":
        keywords["attn_mask"] = torch.ones([case.shape.length] * 2, dtype=torch.bool).triu(1)
    theirs = nn.MultiheadAttention(case.shape.d_model, case.shape.heads, batch_first=True)
    return _swapped(case, theirs, lambda layer, x: layer(x, x, x, **keywords)[0])


def encoder(case: Case, padded: bool) -> Trial:
    """Its padded rows do not count, since PyTorch may skip them."""
    width, heads, mask = case.shape.d_model, case.shape.heads, key_mask(case)
    block = nn.TransformerEncoderLayer(width, heads, 2 * width, 0, "gelu", batch_first=True)
    theirs = nn.TransformerEncoder(block, 1, enable_nested_tensor=heads % 2 == 0)
    if not padded:
        return _swapped(case, theirs)
    return _swapped(case, theirs, lambda f, x: f(x, src_key_padding_mask=~mask) * mask[..., None])


def timm(case: Case) -> Trial:
    from timm.layers import Attention

    return _swapped(case, Attention(case.shape.d_model, case.shape.heads, qkv_bias=True))


def draw_enabled(sampler: CaseSampler) -> Case:
    kinds = ("dense", "causal", *options.MASKS, *["decode"] * (not sampler.case.train))
    kind = sampler.rng.choice(kinds)
    shape = partial(sampler.shape, most=4096, grouped=True)
    return sampler.fit(sampler.cache if kind == "decode" else shape).having(kind=kind)


def draw_swapped(sampler: CaseSampler) -> Case:
    case = sampler.fit_layer(sampler.shape)
    if case.mechanism == "multihead":
        masks = sampler.rng.choice(("unmasked", "padded", "masked", "causal"))
        return case.having(masks=masks, with_weights=sampler.chance(0.3))
    return case.having(padded=sampler.chance(0.5)) if case.mechanism == "encoder" else case


SWEPT = [
    Swept("sdpa", enabled, draw_enabled, ["enable"], weight=2.5),
    Swept("multihead", multihead, draw_swapped, ["layer"], weight=2),
    Swept("timm", timm, draw_swapped, ["swap"]),
    Swept("encoder", encoder, draw_swapped, ["swap"]),
]
