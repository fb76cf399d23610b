"""What a causal AFT layer remembers of the tokens that it has seen."""

import torch
from torch import Tensor

from ..padding import trailing_padding


class AFTState:
    """Sums over the far keys, and the keys and values of the last window: its size never grows.

    Pass a new one, then the same one, as a layer's `cache`. Sequences may differ in length: padding
    after a sequence's last token takes no position.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forgets every token."""
        self.tensor: Tensor | None = None
        """[B, 2s + 3, C]."""
        self.next_position: Tensor | int = 0
        """The position of the next token: one number while no mask was given, else [B]."""
        self._slots = 0

    def __len__(self) -> int:
        """The number of tokens that were passed, padding included."""
        return self._slots

    def positions(self, count: int, device: torch.device) -> Tensor:
        """Those of the next `count` tokens: [count] or [B, count]."""
        first = self.next_position
        return torch.arange(count, device=device) + (
            first if isinstance(first, int) else first[:, None]
        )

    def advance(self, tensor: Tensor, count: int, key_mask: Tensor | None) -> None:
        """Takes the state that `aft_decode` returned for `count` more tokens."""
        self.tensor = tensor
        self._slots += count
        if key_mask is None:
            self.next_position = self.next_position + count
        else:
            taken = count - trailing_padding(key_mask)
            self.next_position = self.next_position + taken.expand(len(tensor))

    def select(self, sequences: Tensor) -> None:
        """Keeps the sequences with these indices, in this order, as beam search needs."""
        if self.tensor is not None:
            self.tensor = self.tensor[sequences]
        if isinstance(self.next_position, Tensor):
            self.next_position = self.next_position[sequences]
