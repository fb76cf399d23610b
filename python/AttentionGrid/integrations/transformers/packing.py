"""Where the documents of a packed row start."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import import_utils


def is_tracing(x: Tensor) -> bool:
    """Whether the values of `x` cannot be read. transformers' own test asks every accelerator."""
    if type(x) is Tensor and x.is_cpu and not torch.compiler.is_compiling():
        return torch.jit.is_tracing()
    return import_utils.is_tracing(x)


def starts_from_positions(
    position_ids: Any, batch_size: int, length: int, padding: Tensor | None
) -> Tensor | None:
    """Flags [B, N] for the tokens at which the positions return to 0; None if there are none.

    As under flash-attention, a batch with padding is not packed. Positions of another shape are
    coordinates in an image or in time, and not a count of tokens.
    """
    shape = position_ids.shape if isinstance(position_ids, Tensor) else ()
    if len(shape) != 2 or shape[0] not in (1, batch_size) or shape[1] != length:
        return None
    previous, current = position_ids[:, :-1], position_ids[:, 1:]
    starts = current == 0
    if not is_tracing(starts) and not starts.any():
        return None
    # 0, 0 is a document of one token only in a row that counts: in 0, 0, 1, 1 tokens share places.
    counts = (starts | (current == previous + 1)).all(1, keepdim=True)
    starts = starts & ((previous != 0) | counts)
    if padding is not None:
        starts = starts & padding[:, :length].all()
    return F.pad(starts, (1, 0)) if is_tracing(starts) or starts.any() else None


def starts_from_marks(
    kwargs: dict[str, Any], sizes: tuple[int, int, int], device: torch.device, is_causal: bool
) -> Tensor | None:
    """Flags [B, N] for the tokens at which `cu_seq_lens_q` or `seq_idx` starts a document.

    `sizes` are B, Nq and Nk. `seq_idx` says nothing of other keys than the queries' own, as in
    cross attention, so only causal layers read it.
    """
    starts, ids = starts_from_offsets(kwargs, sizes, device, is_causal), kwargs.get("seq_idx")
    if ids is None or not is_causal:
        return starts
    if ids.shape != sizes[:2]:
        raise ValueError(
            f"attentiongrid: seq_idx must have shape {list(sizes[:2])}, got {list(ids.shape)}"
        )
    changes = F.pad(ids.diff(dim=1) != 0, (1, 0)).to(device)
    return changes if starts is None else starts | changes


def starts_from_offsets(
    kwargs: dict[str, Any], sizes: tuple[int, int, int], device: torch.device, is_causal: bool
) -> Tensor | None:
    """Flags [1, N] for the tokens at `cu_seq_lens_q`. Only a causal row may go on past the last."""
    offsets, k_offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if offsets is None:
        if k_offsets is not None:
            raise ValueError("attentiongrid: cu_seq_lens_k must come with cu_seq_lens_q, got none")
        return None
    batch_size, nq, nk = sizes
    if batch_size != 1 or nq != nk:
        raise NotImplementedError(
            "attentiongrid: cu_seq_lens_q must describe one row of packed self-attention, "
            f"got {batch_size} rows of {nq} queries and {nk} keys"
        )
    if not is_tracing(offsets):
        values = offsets.flatten().tolist()
        ends_well = values and (values[-1] == nq or (is_causal and values[-1] < nq))
        if not ends_well or values[0] < 0 or values != sorted(values):
            raise ValueError(f"attentiongrid: cu_seq_lens_q must rise from 0 to {nq}, got {values}")
        if k_offsets is not None and k_offsets.flatten().tolist() != values:
            raise NotImplementedError(
                f"attentiongrid: cu_seq_lens_k must equal cu_seq_lens_q, {values}, "
                f"got {k_offsets.tolist()}"
            )
    starts = torch.zeros(1, nq + 1, dtype=torch.bool, device=device)
    starts = starts.index_fill(1, offsets.flatten().to(device, torch.int64), True)
    return F.pad(starts[:, 1:nq], (1, 0))


def offsets_of(starts: Tensor) -> Tensor:
    """[S + 1]: where each document begins when the rows of `starts` [B, N] are laid end to end."""
    is_first = F.pad(starts[:, 1:], (1, 0), value=True).flatten()
    return F.pad(is_first, (0, 1), value=True).nonzero()[:, 0]


def first_slots(starts: Tensor) -> Tensor:
    """[B, N]: where the document of each token begins."""
    return (torch.arange(starts.shape[1], device=starts.device) * starts).cummax(1).values


def positions_of(starts: Tensor) -> Tensor:
    return torch.arange(starts.shape[1], device=starts.device) - first_slots(starts)
