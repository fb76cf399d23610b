"""flash-attn's conversions between a padded batch and the packed rows of its varlen functions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .conventions import check_axes


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros [first_axis_dim, ...] with `values` in the rows `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: [total, ...] becomes [batch, seqlen, ...], with zeros for padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens [total, ...], their flat indices, `cu_seqlens`, the longest length, and how many
    tokens of each sequence `attention_mask` marks.

    Args:
        hidden_states: [B, N, ...].
        attention_mask: [B, N], nonzero for tokens.
        unused_mask: [B, N], nonzero for further slots to keep.
    """
    kept = used = _checked("unpad_input", hidden_states, attention_mask=attention_mask) != 0
    if unused_mask is not None:
        kept = used | (_checked("unpad_input", hidden_states, unused_mask=unused_mask) != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for rows that each hold several sequences.

    Args:
        attention_mask_in_length: [B, N], the lengths of each row's sequences, and then zeros.
    """
    op = "unpad_input_for_concatenated_sequences"
    lengths = _checked(op, hidden_states, attention_mask_in_length=attention_mask_in_length)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _checked(op: str, hidden_states: Tensor, **mask: Tensor) -> Tensor:
    check_axes(op, ", ".join(map(str, hidden_states.shape[:2])), **mask)
    return next(iter(mask.values()))


def _packed(x: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = F.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(x.flatten(0, 1), indices), indices, offsets, int(lengths.max())
