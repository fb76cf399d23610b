"""Sequences of different lengths as tensors, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import patterns
from ..checks import check_count
from ..layers.checks import check_tensor, refusal, wrong_shape
from ..patterns import Pattern

Sequences = Sequence[Tensor | Sequence[Any]]


class Packed(NamedTuple):
    """Rows of documents, as `pack_documents` makes them.

    The fields are keywords of a model, so `model(**packed._asdict())` trains on them.

    Attributes:
        ids: The tokens, `[B, N, ...]`.
        mask: Booleans `[B, N]`, False after a row's last document.
        positions: Integers `[B, N]` that count from 0 in each document.
        pattern: A pattern that lets a token see only its own document.

    Examples:
        >>> ag.utils.pack_documents([[7, 8], [9]]).positions
        tensor([[0, 1, 0]])
    """

    ids: Tensor
    mask: Tensor
    positions: Tensor
    pattern: Pattern


def _joined(op: str, sequences: Sequences) -> tuple[Tensor, list[int]]:
    """All tokens [total, ...], and the length of each sequence."""
    tensors = [torch.as_tensor(x) for x in sequences]
    if not tensors:
        raise ValueError(f"{op}: got no sequence; expected at least one")
    # An empty list has no type of its own.
    filled = [(i, x) for i, x in enumerate(tensors) if x.shape != (0,)] or [(0, tensors[0])]
    model = filled[0][1]
    for i, x in filled:
        kind = model.shape[1:], model.dtype, model.device
        if x.ndim == 0 or (x.shape[1:], x.dtype, x.device) != kind:
            raise ValueError(
                f"{op}: sequence {i} is {x.dtype} of shape {list(x.shape)} on {x.device}; expected "
                f"{model.dtype} of shape {['N', *model.shape[1:]]} on {model.device}"
            )
    return torch.cat([x for _, x in filled]), [len(x) for x in tensors]


def _check_mask(op: str, mask: Tensor) -> None:
    check_tensor(op, "mask", mask)
    if mask.dtype is not torch.bool or mask.ndim != 2:
        raise refusal(op, "mask", mask, "torch.bool of shape [B, N]")


def _leading(lengths: list[int], width: int, device: torch.device) -> Tensor:
    return torch.arange(width, device=device) < torch.tensor(lengths, device=device)[:, None]


def pad_batch(
    sequences: Sequences, pad_value: float = 0, side: str = "right"
) -> tuple[Tensor, Tensor]:
    """Pads sequences of different lengths into one batch.

    Args:
        sequences: Tensors `[N_b, ...]` or lists, all of one dtype and on one device.
        pad_value: What the padding holds.
        side: Where the padding goes, `"left"` or `"right"`.

    Returns:
        The batch, `[B, N, ...]`, and its mask, `[B, N]`, which is True for tokens. Layers and
            models take the mask as it is, and [`attention`][AttentionGrid.attention] as
            `patterns.padding(mask)`.

    Examples:
        >>> ids, mask = ag.utils.pad_batch([[1, 2, 3], [4]], side="left")
        >>> ids.tolist(), mask.tolist()
        ([[1, 2, 3], [0, 0, 4]], [[True, True, True], [False, False, True]])
    """
    if side not in ("left", "right"):
        raise ValueError(f"pad_batch: side is {side!r}; expected 'left' or 'right'")
    tokens, lengths = _joined("pad_batch", sequences)
    mask = _leading(lengths, max(lengths), tokens.device)
    mask = mask.flip(1) if side == "left" else mask
    return pad(tokens, mask, pad_value), mask


def pack_documents(documents: Sequences, length: int | None = None, pad_value: float = 0) -> Packed:
    """Puts documents one after another into rows.

    They keep their order, and one that does not fit starts the next row.

    Args:
        documents: Tensors `[N_d, ...]` or lists, all of one dtype and on one device.
        length: The length of a row. By default there is one row that holds all documents.
        pad_value: What follows a row's last document.

    Returns:
        The rows, with their mask, positions and pattern.

    Raises:
        ValueError: If a document is longer than a row.

    Examples:
        >>> ag.utils.pack_documents([[1, 2], [3], [4, 5]], length=4).ids.tolist()
        [[1, 2, 3, 0], [4, 5, 0, 0]]
    """
    tokens, lengths = _joined("pack_documents", documents)
    length = len(tokens) if length is None else check_count("pack_documents", "length", length, 0)
    if max(lengths) > length:
        raise ValueError(
            f"pack_documents: document {lengths.index(max(lengths))} has {max(lengths)} tokens; "
            f"expected at most length={length}"
        )
    rows = [[0]]
    for count in lengths:
        if rows[-1][-1] + count > length:
            rows.append([0])
        rows[-1].append(rows[-1][-1] + count)
    device, most = tokens.device, max(map(len, rows))
    offsets = torch.tensor([row + row[-1:] * (most - len(row)) for row in rows], device=device)
    mask = _leading([row[-1] for row in rows], length, device)
    counts = torch.tensor(lengths, device=device)
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    positions = pad(torch.arange(len(tokens), device=device) - starts, mask)
    return Packed(pad(tokens, mask, pad_value), mask, positions, patterns.packed(offsets))


def unpad(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the tokens out of a padded batch.

    Args:
        x: The batch, `[B, N, ...]`.
        mask: Booleans `[B, N]`, False for padding.

    Returns:
        The tokens, `[total, ...]`, and int32 offsets `[B + 1]`. These serve as `cu_seqlens`, and as
            the argument of `patterns.packed`.

    Examples:
        >>> ag.utils.unpad(*ag.utils.pad_batch([[1, 2, 3], [4]]))
        (tensor([1, 2, 3, 4]), tensor([0, 3, 4], dtype=torch.int32))
    """
    _check_mask("unpad", mask)
    if x.shape[:2] != mask.shape:
        raise wrong_shape("unpad", "x", x, f"it to start with {list(mask.shape)}")
    return x[mask], torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()


def pad(tokens: Tensor, mask: Tensor, pad_value: float = 0) -> Tensor:
    """Puts tokens back into a padded batch, which undoes `unpad`.

    Args:
        tokens: One row for each True of `mask`, `[total, ...]`.
        mask: Booleans `[B, N]`, False for padding.
        pad_value: What the padding holds.

    Returns:
        The batch, `[B, N, ...]`.

    Examples:
        >>> mask = torch.tensor([[True, True], [True, False]])
        >>> ag.utils.pad(torch.tensor([1, 2, 3]), mask).tolist()
        [[1, 2], [3, 0]]
    """
    _check_mask("pad", mask)
    places = mask.nonzero(as_tuple=True)
    if tokens.shape[:1] != places[0].shape:
        raise wrong_shape(
            "pad", "tokens", tokens, f"{len(places[0])} rows, one for each True of mask"
        )
    return tokens.new_full((*mask.shape, *tokens.shape[1:]), pad_value).index_put_(places, tokens)
