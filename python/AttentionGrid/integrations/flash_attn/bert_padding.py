"""flash-attn's conversions between a padded batch and the packed rows of its varlen functions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .conventions import check_axes

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Selects rows of a tensor.

    Args:
        input: A tensor `[N, ...]`.
        indices: The rows to take, `[total]`.

    Returns:
        `input[indices]`.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import bert_padding
        >>> bert_padding.index_first_axis(torch.tensor([5, 6, 7]), torch.tensor([2, 0]))
        tensor([7, 5])
    """
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatters rows into a tensor of zeros.

    Args:
        values: The rows, `[total, ...]`.
        indices: Where each row goes, `[total]`.
        first_axis_dim: The number of rows of the result.

    Returns:
        A tensor `[first_axis_dim, ...]`.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import bert_padding
        >>> bert_padding.index_put_first_axis(torch.tensor([7, 5]), torch.tensor([2, 0]), 3)
        tensor([5, 0, 7])
    """
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Turns packed tokens back into a padded batch, which undoes `unpad_input`.

    Args:
        hidden_states: The tokens, `[total, ...]`.
        indices: Their places in the flattened batch, as `unpad_input` returns them.
        batch: The number of sequences.
        seqlen: The length of a padded sequence.

    Returns:
        A tensor `[batch, seqlen, ...]`, with zeros for the padding.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import bert_padding
        >>> bert_padding.pad_input(torch.tensor([1, 3, 4]), torch.tensor([0, 2, 3]), 2, 2).tolist()
        [[1, 0], [3, 4]]
    """
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of a padded batch for the varlen functions.

    Args:
        hidden_states: The batch, `[B, N, ...]`.
        attention_mask: `[B, N]`, nonzero for tokens.
        unused_mask: `[B, N]`, nonzero for further slots to keep.

    Returns:
        The tokens `[total, ...]`, their places in the flattened batch, `cu_seqlens`, the longest
        length, and the number of tokens that `attention_mask` marks in each sequence.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import bert_padding
        >>> x, mask = torch.tensor([[1, 2], [3, 4]]), torch.tensor([[1, 0], [1, 1]])
        >>> tokens, indices, cu_seqlens, longest, _ = bert_padding.unpad_input(x, mask)
        >>> tokens.tolist(), cu_seqlens.tolist(), longest
        ([1, 3, 4], [0, 1, 3], 2)
    """
    kept = used = _checked("unpad_input", hidden_states, attention_mask=attention_mask) != 0
    if unused_mask is not None:
        kept = used | (_checked("unpad_input", hidden_states, unused_mask=unused_mask) != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Packs a padded batch whose rows each hold several sequences.

    Args:
        hidden_states: The batch, `[B, N, ...]`.
        attention_mask_in_length: `[B, N]`: the lengths of the sequences in each row, and then
            zeros.

    Returns:
        The first four results of `unpad_input`.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import bert_padding
        >>> x, lengths = torch.randn(1, 4, 8), torch.tensor([[2, 1, 0, 0]])
        >>> bert_padding.unpad_input_for_concatenated_sequences(x, lengths)[2].tolist()
        [0, 2, 3]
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
