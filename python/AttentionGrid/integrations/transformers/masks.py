"""Turns the mask functions of transformers into patterns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ... import patterns
from ...patterns import Pattern

_UNBOUNDED = 2**31

# All the functions that one factory makes share a code object.
_AND = masking_utils.and_masks().__code__
_OR = masking_utils.or_masks().__code__
_CHUNKED = masking_utils.chunked_overlay(1, None).__code__
_BLOCKS = masking_utils.blockwise_overlay(None).__code__
_SLIDING = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_REMAPPED = masking_utils.remap_positions_for_packed_sequence(None, None).__code__


@dataclass(frozen=True)
class CompactMask:
    """What a model passes from its mask builder to its layers in place of a [B, 1, Nq, Nk] mask."""

    shape: tuple[int, int, int, int]
    pattern: Pattern | None
    kv_lengths: Tensor | None = None
    ndim = 4

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "this model's own code reads its attention mask, so it needs "
            "AttentionGrid.integrations.transformers.register(compact_masks=False)"
        )

    __getitem__ = __add__ = __radd__ = __invert__ = to = size = dim = _refuse
    dtype = property(_refuse)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _conjuncts(function: Callable[..., Any]) -> list[Any]:
    code = getattr(function, "__code__", None)
    if code is _AND:
        return [x for part in _captured(function, "mask_functions") for x in _conjuncts(part)]
    if code is _REMAPPED:
        # Counting positions within each packed sequence changes no distance inside it.
        return _conjuncts(_captured(function, "mask_function"))
    return [] if function is masking_utils.bidirectional_mask_function else [function]


def _translate(function: Callable[..., Any], kv_offset: int, kv_length: int) -> Pattern | None:
    """None for a function that is not one of those below, or made of them."""
    code = getattr(function, "__code__", None)
    if code is _AND or code is _OR:
        parts = _conjuncts(function) if code is _AND else _captured(function, "mask_functions")
        rules = [rule for part in parts if (rule := _translate(part, kv_offset, kv_length))]
        known = rules and len(rules) == len(parts)
        return reduce(and_ if code is _AND else or_, rules) if known else None
    if code is _CHUNKED:
        padding = _captured(function, "left_padding")
        tokens = torch.arange(kv_offset, kv_offset + kv_length, device=padding.device)
        return patterns.documents((tokens - padding[:, None]) // _captured(function, "chunk_size"))
    if code is _BLOCKS:  # The tokens of one image see each other; text has negative ids.
        ids = _captured(function, "block_sequence_ids")[:, kv_offset : kv_offset + kv_length]
        return patterns.documents(ids) & patterns.padding(ids >= 0)
    if function is masking_utils.causal_mask_function:
        return patterns.causal()
    if code is _SLIDING:
        return patterns.window(_captured(function, "sliding_window") - 1, _UNBOUNDED)
    if code is _TWO_SIDED:
        radius = _captured(function, "sliding_window")
        return patterns.window(radius, radius)
    if code is _PACKED:
        return patterns.documents(_captured(function, "packed_sequence_mask"))
    return None


def _padding(mask: Tensor | None, kv_length: int, kv_offset: int) -> Pattern | None:
    if mask is None:
        return None
    mask = masking_utils.prepare_padding_mask(mask, kv_length, kv_offset)
    mask = mask.narrow(1, kv_offset, kv_length).contiguous()
    return None if not is_tracing(mask) and mask.all() else patterns.padding(mask)


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | CompactMask | None = None,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> CompactMask | None:
    """The mask interface. Query i stands at token q_offset + i, and key j at kv_offset + j."""
    if isinstance(attention_mask, CompactMask):
        return attention_mask  # `generate` builds the mask for a static cache in advance.
    shape = (batch_size, 1, q_length, kv_length)
    functions = _conjuncts(mask_function)
    rules = [_translate(function, kv_offset, kv_length) for function in functions]

    # Our queries end where the keys do. A static cache has spare slots after that point, which
    # `kv_lengths` cuts off; that is the same mask only if it is causal.
    filled = q_offset + q_length - kv_offset
    is_aligned = not rules or (not isinstance(filled, Tensor) and filled == kv_length)
    can_cut = masking_utils.causal_mask_function in functions and (
        isinstance(filled, Tensor) or filled <= kv_length
    )
    if kwargs.get("use_vmap") or any(x is None for x in rules) or not (is_aligned or can_cut):
        dense = masking_utils.sdpa_mask(
            *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
            allow_is_causal_skip=False,
            use_vmap=kwargs.get("use_vmap", False),
            device=device,
        )
        return CompactMask(shape, patterns.from_mask(dense))

    pattern = _padding(attention_mask, kv_length, kv_offset)
    for rule in rules:
        pattern = rule if pattern is None or rule is None else pattern & rule
    if pattern is None and kwargs.get("allow_is_bidirectional_skip"):
        return None
    if is_aligned:
        return CompactMask(shape, pattern)
    kv_lengths = torch.zeros(batch_size, dtype=torch.int64, device=device) + filled
    return CompactMask(shape, pattern, kv_lengths)
