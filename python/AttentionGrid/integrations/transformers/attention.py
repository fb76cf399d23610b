"""The attention interface of transformers."""

from typing import Any

import torch
from torch import Tensor

from ... import patterns
from ...ops.attention import attention
from ...ops.weights import attention_weights
from .masks import CompactMask


def _visibility(
    module: torch.nn.Module, nq: int, nk: int, mask: Tensor | CompactMask | None, kwargs: Any
) -> dict[str, Any]:
    """The keywords of `attention` that say which keys each query sees."""
    if isinstance(mask, CompactMask):
        if mask.shape[3] != nk:
            raise ValueError(f"attentiongrid: the mask must cover {nk} keys, got {mask.shape[3]}")
        return {"pattern": mask.pattern, "kv_lengths": mask.kv_lengths}
    if mask is not None:
        return {"mask" if mask.dtype is torch.bool else "bias": mask}

    window = kwargs.get("sliding_window")
    if window is not None and nk > window:
        raise NotImplementedError("attentiongrid: sliding_window must come with a mask, got none")
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # As under "sdpa": one query sees every key, and several start at the first key.
    return {"pattern": patterns.window(nk, nq - nk)} if is_causal and nq > 1 else {}


def _refuse_unsupported(mask: Tensor | CompactMask | None, kwargs: Any) -> None:
    names = ["sinks", "block_indices", "head_mask"]
    if not isinstance(mask, Tensor):
        names.append("indices")  # A model that selects keys puts them in a dense mask too.
    for name in names:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'attentiongrid: this model passes {name}, which needs attn_implementation="eager"'
            )


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | CompactMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output [B, Nq, H, Dv] and, with `output_attentions`, the weights."""
    _refuse_unsupported(attention_mask, kwargs)
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)  # Learned queries that the batch shares.
    nq, nk = query.shape[2], key.shape[2]
    options = _visibility(module, nq, nk, attention_mask, kwargs)

    if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        if query.shape[0] != 1 or nq != nk:
            raise NotImplementedError(
                "attentiongrid: cu_seq_lens_q must describe one row of packed self-attention, "
                f"got {query.shape[0]} rows of {nq} queries and {nk} keys"
            )
        packed, pattern = patterns.packed(offsets.to(query.device)), options.get("pattern")
        options["pattern"] = packed if pattern is None else pattern & packed
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    out = attention(query, key, value, dropout=dropout, **options)
    weights = None
    if kwargs.get("output_attentions"):
        weights = attention_weights(query, key, **options).to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights
