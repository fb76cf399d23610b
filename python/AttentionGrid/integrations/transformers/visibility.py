"""Which keys each query of a layer sees."""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from ... import patterns
from .compact import CompactMask, densify, request_of
from .keywords import MARKS
from .packing import starts_from_marks, starts_from_positions
from .request import MaskRequest

Mask = Tensor | CompactMask | None


def visibility(
    module: Any, query: Tensor, nk: int, mask: Mask, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The keywords of `attention` that say so. A mask overrides `is_causal` and the window."""
    batch_size, _, nq, _ = query.shape
    if (request := request_for(query, nk, mask, kwargs)) is not None:
        return request.options

    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    starts = starts_from_marks(kwargs, (batch_size, nq, nk), query.device, is_causal)
    if mask is None:
        options = _without_mask(nq, nk, is_causal, kwargs.get("sliding_window"))
        if starts is None and is_causal and nq == nk:
            starts = starts_from_positions(kwargs.get("position_ids"), batch_size, nq, None)
    elif (request := request_of(mask)) is not None and not request.options:
        options = {}  # Models take no care over the size of a mask that hides nothing.
    else:
        options = {"mask" if mask.dtype is torch.bool else "bias": densify(mask)}
    if starts is None or nq != nk:  # Documents start only in an empty cache.
        return options
    return narrowed(options, patterns.documents(starts.cumsum(1)))


def request_for(query: Tensor, nk: int, mask: Mask, kwargs: dict[str, Any]) -> MaskRequest | None:
    """What the model asked for, if `mask` is still that and fits the call."""
    request = None if mask is None else request_of(mask)
    if request is None or (request.q_length, request.kv_length) != (query.shape[2], nk):
        return None
    return _packed(request, query, kwargs)


def narrowed(options: dict[str, Any], pattern: patterns.Pattern) -> dict[str, Any]:
    """`options`, showing only the pairs that `pattern` shows too."""
    return options | {"pattern": options["pattern"] & pattern if "pattern" in options else pattern}


def _without_mask(nq: int, nk: int, is_causal: bool, window: Any) -> dict[str, Any]:
    """What the layer says of itself, read as flash-attention reads it."""
    if (is_causal or window is not None) and nq not in (1, nk):
        # "sdpa" would put them at the first keys, and flash-attention at the last.
        raise ValueError(
            f"attentiongrid: a causal or sliding layer needs a mask to place {nq} queries among "
            f"{nk} keys, got none"
        )
    if window is None:
        return {"causal": True} if is_causal else {}
    left, right = window if isinstance(window, tuple) else (window - 1, window - 1)
    return {"pattern": patterns.window(left, 0 if is_causal else right)}


def _packed(request: MaskRequest, query: Tensor, kwargs: dict[str, Any]) -> MaskRequest:
    """With the documents that the layer's keywords mark, found once for all the layers."""
    # A bidirectional layer may be cross attention, whose keys the positions do not describe.
    position_ids = kwargs.get("position_ids") if request.is_causal else None
    marks = (*map(kwargs.get, MARKS), position_ids)
    if request.packed is not None and all(map(is_, marks, request.packed[0])):
        return request.packed[1] or request
    sizes = query.shape[0], request.q_length, request.kv_length
    starts = starts_from_marks(kwargs, sizes, query.device, request.is_causal)
    if starts is not None:
        packed = request.split(starts)
    else:
        packed = request if position_ids is None else request.split_at_positions(position_ids)
    if not torch.compiler.is_compiling():
        request.packed = (marks, None if packed is request else packed)
    return packed
