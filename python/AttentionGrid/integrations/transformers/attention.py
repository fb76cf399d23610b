"""The attention interface of transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from ... import patterns
from ...ops.attention import attention
from ...ops.merge import merge_attention
from ...ops.quantize import dequantize_kv
from ...ops.weights import attention_weights
from .compact import request_of
from .keywords import check_keywords
from .layers.latent import Latents
from .layers.top_k import Selection
from .narrowing import Part
from .visibility import Mask, narrowed, visibility

# Their `eager` applies the sinks to the output, and not to the weights that it returns.
_REPORT_WEIGHTS_WITHOUT_SINKS = ("GraniteSWAAttention", "GraniteMoeSWAAttention")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Latents,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output [B, Nq, H, Dv] and, with `output_attentions`, the weights.

    `s_aux` [H] is a sink logit for each head, and `sinks` [B, H, Nq, 1] one for each query.
    """
    if is_chosen := isinstance(attention_mask, Selection):
        indices = attention_mask.indices
    if isinstance(key, Latents):
        scaling = query.shape[3] ** -0.5 if scaling is None else scaling
        rest = (attention_mask, dropout, scaling, softcap, s_aux, position_bias, sinks, indices)
        return key.attend(
            query, lambda q, k, v: attention_forward(module, q, k, v, *rest, **kwargs), indices
        )
    check_keywords(module, kwargs)
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)  # Learned queries that the batch shares.
    options = {} if is_chosen else visibility(module, query, key.shape[2], attention_mask, kwargs)
    options = options | {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if indices is not None:
        options = narrowed(options, _selected(indices, query.shape[1], key.shape[2]))
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    parts = [(query, options)]
    if (narrowing := getattr(module, "narrowing", None)) is not None:
        parts = narrowing.parts(module, query, options, key.shape[2], attention_mask, kwargs)

    weights = None
    if _wants_weights(module, attention_mask, kwargs):
        is_plain = type(module).__name__ in _REPORT_WEIGHTS_WITHOUT_SINKS
        wide = dequantize_kv(key, value)[0].to(query) if key.dtype is torch.int8 else key
        weights = _weights([(q, x | {"sinks": None} if is_plain else x) for q, x in parts], wide)
    if sinks is None and len(parts) == 1:
        out = attention(query, key, value, dropout=dropout, **parts[0][1])
    else:
        results = [
            attention(q, key, value, dropout=dropout, return_lse=True, **x) for q, x in parts
        ]
        out, lse = merge_attention(*zip(*results, strict=True)) if len(parts) > 1 else results[0]
    if sinks is not None:
        share = _share_beside_sinks(lse[..., None], sinks)
        out, weights = (out * share).to(out.dtype), None if weights is None else weights * share
    return out.transpose(1, 2).contiguous(), None if weights is None else weights.to(out.dtype)


def _weights(parts: list[Part], key: Tensor) -> Tensor:
    weights = [attention_weights(query, key, **options) for query, options in parts]
    if len(parts) == 1:
        return weights[0]
    lses = torch.stack([attention(q, key, key, return_lse=True, **x)[1] for q, x in parts])
    shares = lses.clamp(min=torch.finfo(lses.dtype).min).softmax(0)
    return (torch.stack(weights) * shares[..., None]).sum(0)


def _share_beside_sinks(lse: Tensor, sinks: Tensor) -> Tensor:
    if sinks.shape != lse.shape:
        raise ValueError(
            f"attentiongrid: sinks must have shape {list(lse.shape)}, got {list(sinks.shape)}"
        )
    return torch.sigmoid(lse - sinks)


def _selected(indices: Tensor, heads: int, nk: int) -> patterns.Pattern:
    """For the keys [B, Nq, K] or [B, H, Nq, K] that each query picked. Others pad the list."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    indices = indices.masked_fill((indices < -1) | (indices >= nk), -1)
    if 1 < indices.shape[1] < heads:
        indices = indices.repeat_interleave(heads // indices.shape[1], dim=1)
    return patterns.selected(indices)


def _wants_weights(module: Any, mask: Mask, kwargs: dict[str, Any]) -> bool:
    """Some models keep `output_attentions` to themselves, and collect the weights by hooks."""
    collected = _active_collector.get()
    request = None if mask is None else request_of(mask)
    if collected and any("attentions" in name for name in collected):
        if request is not None:
            request.wants_weights = True  # A checkpointed layer runs again without the collector.
        return True
    is_default = getattr(getattr(module, "config", None), "output_attentions", False)
    is_wanted = kwargs.get("output_attentions", is_default) or "layer_output_attentions" in kwargs
    return is_wanted or (request is not None and request.wants_weights)
