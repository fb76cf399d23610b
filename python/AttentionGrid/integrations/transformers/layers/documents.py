"""Where packed documents start, for the recurrent and convolutional layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ....ops.internals import is_exporting
from ..packing import starts_from_offsets, starts_from_positions


def is_packed(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(x) is not None for x in ("seq_idx", "cu_seqlens", "cu_seq_lens_q"))


def document_starts(kwargs: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """Flags [B, N] for those of `tokens` [B, N, ...] that follow another document in their row."""
    batch, length = tokens.shape[:2]
    if (ids := kwargs.get("seq_idx")) is not None:
        if ids.shape != (batch, length):
            raise ValueError(
                f"attentiongrid: seq_idx must have shape {[batch, length]}, got {list(ids.shape)}"
            )
        return F.pad(ids.diff(dim=1) != 0, (1, 0))
    offsets = kwargs.get("cu_seqlens")
    marks = {"cu_seq_lens_q": kwargs.get("cu_seq_lens_q") if offsets is None else offsets}
    starts = starts_from_offsets(marks, tokens.flatten(2)[:, None], length, is_causal=True)
    return None if starts is None else F.pad(starts[:, 1:], (1, 0))


def mark_documents(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook. Attention finds documents in `position_ids`, which the other layers do not get."""
    positions, padding = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if positions is None or not positions.is_cpu or is_packed(kwargs) or is_exporting():
        return None
    if positions.ndim == 3 and len(positions) == 4:  # Those of the text, then three of the images.
        positions = positions[0]
    padding = args[1] if len(args) > 1 else padding
    tokens = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    batch, length = next((x.shape[:2] for x in tokens if x is not None), (0, 0))
    if length < 2 or not (padding is None or (isinstance(padding, Tensor) and padding.ndim == 2)):
        return None
    starts = starts_from_positions(positions, batch, length, padding)
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if starts is None or (cache is not None and cache.get_seq_length() > 0):
        return None
    return args, kwargs | {"seq_idx": starts.cumsum(1, dtype=torch.int32).expand(batch, -1)}
