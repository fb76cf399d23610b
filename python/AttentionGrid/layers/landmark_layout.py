"""Puts landmarks between the tokens of a sequence, and takes them out again."""

import torch
from torch import Tensor, nn

from ..checks import check_count
from .checks import check_flags, check_tensor, refusal
from .padding import without_padding


class LandmarkLayout:
    """Puts a landmark after every `block_size - 1` tokens of [B, N, C], and takes them out again.

    Padding does not count, and moves to the front.

    Args:
        opened: how many tokens of the first block came earlier; a number, or one for each sequence.
        tight: reads the lengths back from the device, to leave no slot that every sequence pads.
    """

    def __init__(
        self,
        x: Tensor,
        mask: Tensor | None,
        block_size: int,
        opened: Tensor | int = 0,
        tight: bool = False,
    ) -> None:
        batch, length = x.shape[:2]
        self.period, self.length = block_size - 1, length
        self.sequences = torch.arange(batch, device=x.device)[:, None]
        self.mask: Tensor | None = None
        self.closed: Tensor | int
        if mask is None and isinstance(opened, int):
            self.opened, self.closed = opened, (opened + length) // self.period
            self.block_count = self.closed + 1
            self.ranks = torch.arange(opened, opened + length, device=x.device)
            self.places = self.ranks + self.ranks // self.period - opened
            return

        valid = x.new_ones(batch, length, dtype=torch.bool) if mask is None else mask
        before = opened if isinstance(opened, int) else opened[:, None]
        count = valid.sum(1, keepdim=True)
        self.closed = (before + count) // self.period
        self.block_count = length // self.period + 2
        used = count + self.closed
        slots = int(used.max()) if tight and batch else length + length // self.period
        # A joined sequence is the stretch of the whole blocks that ends with the last token.
        shift = before + used - slots
        places = torch.arange(slots, device=x.device)
        self.mask, self.sources = places >= slots - used, (places + shift).clamp(min=0)
        ranks = valid.cumsum(1) - 1 + before
        self.ranks = ranks.where(valid, self.block_count * self.period)
        self.places = (ranks + ranks // self.period - shift).where(valid, slots)

    def blocks(self, x: Tensor) -> Tensor:
        """[B, blocks, block_size - 1, C], with zeros where `x` has no token."""
        size = self.block_count * self.period
        if self.mask is None:
            x = nn.functional.pad(x, (0, 0, self.opened, size - self.opened - self.length))
        else:
            spare = x.new_zeros(len(x), size + 1, x.shape[2])
            x = spare.index_put((self.sequences, self.ranks), x)[:, :size]
        return x.unflatten(1, (self.block_count, self.period))

    def join(self, blocks: Tensor, landmarks: Tensor) -> Tensor:
        """The sequence with its landmarks, given `landmarks` [B, blocks, C]."""
        whole = torch.cat([blocks, landmarks[:, :, None]], dim=2).flatten(1, 2)
        if self.mask is None:
            return whole[:, self.opened : self.opened + self.length + self.closed]
        return whole[self.sequences, self.sources]

    def strip(self, joined: Tensor) -> Tensor:
        """The rows of the tokens, and zeros for padding."""
        if self.mask is None:
            return joined.index_select(1, self.places)
        return nn.functional.pad(joined, (0, 0, 0, 1))[self.sequences, self.places]


def insert_landmarks(
    ids: Tensor, landmark_id: int, block_size: int = 64, mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Inserts a landmark token after every `block_size - 1` tokens, for a model that embeds it.

    Args:
        ids: Integers `[B, N]`.
        landmark_id: An id that the vocabulary keeps for landmarks.
        block_size: The length of a block with its landmark.
        mask: Booleans `[B, N]`, False for padding. Padding does not count towards a block. It moves
            to the front and gets the id 0.

    Returns:
        `(ids, is_mem, mask)`, each `[B, N + N // (block_size - 1)]`. `is_mem` is True for the
            landmarks, and `mask` is None if none was given.

    Examples:
        >>> ids, is_mem, _ = ag.insert_landmarks(torch.tensor([[1, 2, 3, 4, 5]]), 9, block_size=3)
        >>> ids
        tensor([[1, 2, 9, 3, 4, 9, 5]])
    """
    op = "insert_landmarks"
    check_tensor(op, "ids", ids)
    if ids.ndim != 2 or ids.is_floating_point() or ids.dtype is torch.bool:
        raise refusal(op, "ids", ids, "integers [B, N]")
    if not (landmark_id == int(landmark_id) and landmark_id <= torch.iinfo(ids.dtype).max):
        raise ValueError(f"{op}: landmark_id is {landmark_id}; expected one that fits {ids.dtype}")
    check_flags(op, "mask", mask, *ids.shape)
    layout = LandmarkLayout(ids, mask, check_count(op, "block_size", block_size, least=2))
    # The second channel marks the landmarks.
    blocks = layout.blocks(torch.stack([ids, torch.zeros_like(ids)], dim=2))
    landmarks = ids.new_tensor([landmark_id, 1]).expand(*blocks.shape[:2], 2)
    joined = without_padding(layout.join(blocks, landmarks), layout.mask)
    return joined[..., 0].contiguous(), joined[..., 1] != 0, layout.mask
