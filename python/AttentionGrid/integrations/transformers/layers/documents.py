"""Gives every layer of a model the marks that keep packed documents apart.

A caller may mark documents by `position_ids`, `cu_seq_lens_q` or `seq_idx`, and each kind of layer
reads only some of these: `sdpa` the first, an indexer the second, a convolution the third.
"""

import inspect
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ops.internals import is_exporting
from ...subclasses import in_place_of
from ..keywords import MARKS, OFFSETS
from ..packing import is_tracing, offsets_of, positions_of, starts_from_marks, starts_from_positions
from .unpacking import run_separately

_MARKS = (*MARKS, "cu_seqlens")  # Linear layers give that name to `cu_seq_lens_q`.
_CACHES = ("cache", "past_key_values", "cache_params")  # The names in different releases.


class Packing(Enum):
    """Which packed batches the layers of a model can take in one pass. Others are unpacked."""

    ANY_BATCH = auto()
    ONE_ROW = auto()
    NONE = auto()
    IN_BASE_MODEL = auto()
    """For a head that would drop the marks."""


class _MarkedMask(NamedTuple):
    """Takes the place of `attention_mask`, to bring the documents through a head."""

    mask: Tensor | None
    starts: Tensor


def is_packed(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(x) is not None for x in _MARKS)


def document_starts(kwargs: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """Flags [B, N] for those of `tokens` [B, N, ...] that follow another document in their row."""
    if kwargs.get("cu_seqlens") is not None:
        kwargs = kwargs | dict.fromkeys(OFFSETS, kwargs["cu_seqlens"])
    batch, length = tokens.shape[:2]
    return starts_from_marks(kwargs, (batch, length, length), tokens.device, is_causal=True)


def keeping_documents_apart(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` of a model, with which each packed document gives what it gives alone."""
    names = tuple(inspect.signature(forward).parameters)[1:]

    def packed_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if isinstance(marked := given.get("attention_mask"), _MarkedMask):
            given["attention_mask"] = marked.mask
            return run_separately(model, forward, given, marked.starts)
        tokens = given.get("inputs_embeds" if given.get("input_ids") is None else "input_ids")
        if tokens is None or tokens.ndim < 2 or tokens.shape[1] < 2 or tokens.is_meta:
            return forward(model, *args, **kwargs)
        counted = _starts_from_positions(given, tokens)
        if (starts := _union(counted, document_starts(given, tokens))) is None:
            return forward(model, *args, **kwargs)
        if is_tracing(starts):
            return forward(model, **_traced_arguments(model, given, tokens, starts, counted))
        given = {name: x for name, x in given.items() if name not in _MARKS}
        if not starts.any():
            return forward(model, **given)

        given = _without_cache(model, given)
        if _takes_one_pass(model, given, starts, counted):
            return forward(model, **_with_all_marks(given, starts))
        if not _is_padding(mask := given.get("attention_mask")):
            _refuse(model, "beside a prepared mask. Pass a 2-D attention_mask, or none")
        if model.packing is Packing.IN_BASE_MODEL:
            return forward(model, **given | {"attention_mask": _MarkedMask(mask, starts)})
        return run_separately(model, forward, given, starts)

    return in_place_of(forward, packed_forward)


def _union(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a | b


def _starts_from_positions(given: dict[str, Any], tokens: Tensor) -> Tensor | None:
    positions, mask, cache = given.get("position_ids"), given.get("attention_mask"), _cache(given)
    if positions is None:
        return None
    if not _is_padding(mask):
        if cache is not None:  # `generate` has prepared the mask, which may hide padding.
            return None
        mask = None
    if positions.ndim == 3 and len(positions) == 4:  # Those of the text, then three of the images.
        positions = positions[0]
    batch, length = tokens.shape[:2]
    starts = starts_from_positions(positions, batch, length, mask)
    if starts is not None and cache is not None:
        starts = starts & (cache.get_seq_length() == 0)
    return None if starts is None else starts.expand(batch, -1)


def _is_padding(mask: Any) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)


def _cache(given: dict[str, Any]) -> Any:
    """The caller's, and not one that the swapped model has just made for itself."""
    cache: Any = next((given[x] for x in _CACHES if given.get(x) is not None), None)
    return None if hasattr(cache, "is_implicit") and cache.get_seq_length() == 0 else cache


def _without_cache(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A step that continued the cache would see all the documents."""
    if _cache(given) is not None:
        _refuse(model, "in a cache. Pass none, or give each document a row of its own")
    return {name: x for name, x in given.items() if name not in _CACHES} | {"use_cache": False}


def _takes_one_pass(
    model: Any, given: dict[str, Any], starts: Tensor, counted: Tensor | None
) -> bool:
    """`counted` are those of `starts` that the positions show."""
    is_any = model.packing is Packing.ANY_BATCH and starts.is_cpu  # GPU kernels want offsets.
    if not (is_any or (len(starts) == 1 and model.packing in (Packing.ANY_BATCH, Packing.ONE_ROW))):
        return False
    if not _is_padding(mask := given.get("attention_mask")):
        return is_any  # The mask rules attention, and the marks rule the other layers.
    if mask is not None and not mask.all():
        return False
    if given.get("position_ids") is None or (counted is not None and counted.equal(starts)):
        return True
    return len(starts) == 1 and model.config._attn_implementation not in ("eager", "sdpa")


def _with_all_marks(given: dict[str, Any], starts: Tensor) -> dict[str, Any]:
    marks: dict[str, Any] = {"seq_idx": starts.cumsum(1, dtype=torch.int32)}
    if given.get("position_ids") is None:
        marks["position_ids"] = positions_of(starts)
    if _is_padding(given.get("attention_mask")):
        marks["attention_mask"] = None  # Beside any mask, `sdpa` would not read the positions.
    if len(starts) == 1:
        marks |= dict.fromkeys(OFFSETS, offsets_of(starts).int())
    return given | marks


def _traced_arguments(
    model: Any, given: dict[str, Any], tokens: Tensor, starts: Tensor, counted: Tensor | None
) -> dict[str, Any]:
    """A graph cannot depend on the number of documents, so it checks that its marks suffice."""
    is_any = model.packing is Packing.ANY_BATCH and tokens.is_cpu
    can_mark = model.packing in (Packing.ANY_BATCH, Packing.ONE_ROW) and not is_exporting()
    if given.get("position_ids") is None and given.get("attention_mask") is None:
        given, counted = given | {"position_ids": positions_of(starts)}, starts
    offsets = document_starts({"cu_seq_lens_q": given.get("cu_seq_lens_q")}, tokens)
    kept = _union(offsets, counted if is_any else None) if can_mark else None
    torch._assert_async(
        ~(starts if kept is None else starts & ~kept).any(),
        f"attentiongrid: {type(model).__name__} cannot keep these packed documents apart in a "
        "compiled or exported graph. Run it eagerly",
    )
    return given if kept is None else given | {"seq_idx": starts.cumsum(1, dtype=torch.int32)}


def _refuse(model: Any, circumstance: str) -> None:
    raise NotImplementedError(
        f"attentiongrid: {type(model).__name__} cannot keep packed documents apart {circumstance}"
    )
