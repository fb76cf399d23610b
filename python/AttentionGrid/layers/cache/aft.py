"""What a causal AFT layer remembers of the tokens that it has seen."""

from torch import Tensor

from .protocol import Cache


class AFTState(Cache):
    """What a causal AFT layer remembers: sums over the far keys, and the last window's tokens.

    Pass a new one, and then the same one, as a layer's `cache`. Its size never grows. Sequences may
    differ in length, since padding takes no position.

    Args:
        parts: It has none.
        capacity: The most tokens that it takes, padding included. By default there is no limit.

    Examples:
        >>> layer, cache = ag.AFTLocal(16, None, 4, causal=True), ag.AFTState()
        >>> x = torch.randn(5, 2, 16)
        >>> out = layer(query=x, key=x, value=x, cache=cache)
        >>> len(cache), cache.tensor.shape
        (5, torch.Size([2, 11, 16]))
    """

    def clear(self) -> None:
        super().clear()
        self.tensor: Tensor | None = None
        """The state of `aft_decode`, `[B, 2s + 3, C]`, or None before the first token."""

    def append(self, tensor: Tensor, count: int, key_mask: Tensor | None) -> None:
        """Takes the state after more tokens.

        Args:
            tensor: The state that [`aft_decode`][AttentionGrid.aft_decode] returned for them.
            count: The number of tokens in each sequence, padding included.
            key_mask: Booleans `[B or 1, count]`, False for those that take no position, or None.
        """
        self.tensor = tensor
        counted = None if key_mask is None else key_mask.expand(len(tensor), -1)
        self.advance(len(tensor), count, counted, tensor.device)
