"""PyTorch's own code under `enable` or after `swap_attention`, beside the same code as it comes."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional

import AttentionGrid as ag

from .. import softmax
from ..case import Case, Shape
from ..compare import Peer, Trial
from ..layer import against_float64, layer_step, tokens
from ..sampler import CaseSampler, Swept
from ..timing import Within
from ..workload import Workload
from . import Family, decode, layers, options


def enabled(case: Case, kind: str) -> Trial:
    """A call that stays with PyTorch shows what the decision costs."""
    keywords: dict[str, Any] = {
        "enable_gqa": bool(case.shape.kv_heads),
        "is_causal": kind == "causal",
    }
    work = Workload.random(case, visible=softmax.causal if kind == "causal" else None)
    if kind in options.MASKS:
        work = replace(work, visible=options.visibility(case, kind))
        keywords["attn_mask"] = softmax.mask(work.visible, *work.inputs[:2])
    call = partial(functional.scaled_dot_product_attention, **keywords)
    trial = softmax.trial(work, call, [Peer("sdpa", partial(work.step, call))])
    return replace(trial, ours=Within(trial.ours, ag.enable))


def swapped(case: Case, padded: bool = False) -> Trial:
    """The padded rows of an encoder do not count, since PyTorch may skip them."""
    work, width, heads = tokens(case), case.shape.d_model, case.shape.heads
    theirs, run = nn.Module(), None
    if case.mechanism == "encoder":
        block = nn.TransformerEncoderLayer(width, heads, 2 * width, 0, "gelu", batch_first=True)
        theirs = nn.TransformerEncoder(block, 1, enable_nested_tensor=heads % 2 == 0)
    else:
        from timm.layers import Attention

        theirs = Attention(width, heads, qkv_bias=True)
    if padded:
        mask = layers.key_mask(case)
        run = lambda model, x: model(x, src_key_padding_mask=~mask) * mask[..., None]  # noqa: E731
    ours = layer_step(ag.swap_attention(deepcopy(theirs)), work, run)
    peer = Peer("pytorch", partial(layer_step, theirs, work, run))
    return Trial(ours, [peer], against_float64(theirs, work, run))


def draw_enabled(sampler: CaseSampler) -> Case:
    def shape() -> Shape:
        if kind == "decode":
            return decode.drawn_shape(sampler, 1)
        return sampler.shape(most=4096, grouped=True)

    kinds = ("dense", "causal", *options.MASKS, *["decode"] * (not sampler.case.train))
    kind = sampler.rng.choice(kinds)
    return sampler.fit(shape).having(kind=kind)


def draw_swapped(sampler: CaseSampler) -> Case:
    case = layers.fit(sampler, sampler.shape)
    return case.having(padded=case.mechanism == "encoder" and sampler.chance(0.5))


SWEPT = [
    Swept("sdpa", enabled, draw_enabled, ["enable"], weight=2.5),
    Swept("timm", swapped, draw_swapped, ["swap"]),
    Swept("encoder", swapped, draw_swapped, ["swap"]),
]
FAMILIES = [Family("switches", swept=SWEPT)]
