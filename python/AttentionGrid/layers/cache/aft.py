"""What a causal AFT layer remembers of the tokens that it has seen."""

from torch import Tensor

from .protocol import Cache


class AFTState(Cache):
    """Sums over the far keys, and the keys and values of the last window: its size never grows.

    Pass a new one, then the same one, as a layer's `cache`. Sequences may differ in length: padding
    after a sequence's last token takes no position.
    """

    def clear(self) -> None:
        super().clear()
        self.tensor: Tensor | None = None
        """[B, 2s + 3, C]."""

    def append(self, tensor: Tensor, count: int, key_mask: Tensor | None) -> None:
        """Takes the state that `aft_decode` returned for `count` more tokens."""
        self.tensor = tensor
        counted = None if key_mask is None else key_mask.expand(len(tensor), -1)
        self.advance(len(tensor), count, counted, tensor.device)
