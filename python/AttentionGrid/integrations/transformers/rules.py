"""Reads the mask functions of transformers, and turns them into patterns."""

from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ... import patterns
from ...patterns import Pattern
from .packing import first_slots

MaskFunction = Callable[..., Any]

_UNBOUNDED = 2**31

# All the functions that one factory makes share a code object.
_AND = masking_utils.and_masks().__code__
_OR = masking_utils.or_masks().__code__
_CHUNKED = masking_utils.chunked_overlay(1, None).__code__
_BLOCKS = masking_utils.blockwise_overlay(None).__code__
_SLIDING = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # Not in 5.17.
_REMAPPED = _remap(None, None).__code__ if _remap else object()


def _code(function: MaskFunction) -> Any:
    return getattr(function, "__code__", None)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def conjuncts(function: MaskFunction) -> list[MaskFunction]:
    """The functions that must all allow a pair."""
    code = _code(function)
    if code is _AND:
        return [x for part in _captured(function, "mask_functions") for x in conjuncts(part)]
    if code is _REMAPPED:
        positions = _captured(function, "position_ids")
        return [_remapped(x, positions) for x in conjuncts(_captured(function, "mask_function"))]
    return [] if function is masking_utils.bidirectional_mask_function else [function]


def _remapped(function: MaskFunction, positions: Tensor) -> MaskFunction:
    """`function` of the tokens' positions in their packed documents, and not in the row."""
    if _code(function) is _CHUNKED:
        chunks = positions // _captured(function, "chunk_size")
        return masking_utils.packed_sequence_mask_function(chunks)
    if function is masking_utils.causal_mask_function or _code(function) in (_SLIDING, _TWO_SIDED):
        return function  # No distance changes inside a document.
    return lambda b, h, i, j: function(b, h, positions[b, i], positions[b, j])


def restart_chunks(function: MaskFunction) -> MaskFunction:
    """`function`, with any chunks counted from the first real token of each packed document."""
    if _code(function) not in (_AND, _REMAPPED):
        return function
    parts = conjuncts(function)
    documents = [_captured(x, "packed_sequence_mask") for x in parts if _code(x) is _PACKED]
    chunks = [x for x in parts if _code(x) is _CHUNKED]
    if not (documents and chunks):
        return function
    is_first = reduce(or_, [ids.diff(prepend=ids[:, :1]) != 0 for ids in documents])
    tokens = torch.arange(is_first.shape[1], device=is_first.device)
    parts = [x for x in parts if _code(x) is not _CHUNKED]
    for chunk in chunks:
        first = first_slots(is_first).maximum(_captured(chunk, "left_padding")[:, None])
        chunk_start = tokens - (tokens - first) % _captured(chunk, "chunk_size")
        parts.append(masking_utils.packed_sequence_mask_function(chunk_start))
    return masking_utils.and_masks(*parts)


def translate(function: MaskFunction, kv_offset: int, kv_length: int) -> Pattern | None:
    """None for a function that is not one of those below, or made of them."""
    if function is masking_utils.causal_mask_function:
        return patterns.causal()
    code = _code(function)
    if code is _AND or code is _OR or code is _REMAPPED:
        parts = _captured(function, "mask_functions") if code is _OR else conjuncts(function)
        rules = [rule for part in parts if (rule := translate(part, kv_offset, kv_length))]
        known = rules and len(rules) == len(parts)
        return reduce(or_ if code is _OR else and_, rules) if known else None
    if code is _CHUNKED:
        padding = _captured(function, "left_padding")
        tokens = torch.arange(kv_offset, kv_offset + kv_length, device=padding.device)
        return patterns.documents((tokens - padding[:, None]) // _captured(function, "chunk_size"))
    if code is _BLOCKS:  # The tokens of one image see each other; text has negative ids.
        ids = _captured(function, "block_sequence_ids")[:, kv_offset : kv_offset + kv_length]
        return patterns.documents(ids) & patterns.padding(ids >= 0)
    if code is _SLIDING:
        return patterns.window(_captured(function, "sliding_window") - 1, _UNBOUNDED)
    if code is _TWO_SIDED:
        radius = _captured(function, "sliding_window")
        return patterns.window(radius, radius)
    if code is _PACKED:
        return patterns.documents(_captured(function, "packed_sequence_mask"))
    return None
