"""What a layer of linear attention remembers of the tokens that it has seen."""

from torch import Tensor

from .protocol import Cache


class LinearState(Cache):
    """What a [`GatedDeltaNet`][AttentionGrid.GatedDeltaNet] remembers, whose size never grows.

    It holds the states of [`causal_conv1d`][AttentionGrid.causal_conv1d] and
    [`linear_attention`][AttentionGrid.linear_attention]. Get one from the layer's `new_cache()`.

    Args:
        parts: It has none.
        capacity: The most tokens that it takes, padding included. By default there is no limit.

    Examples:
        >>> layer = ag.GatedDeltaNet(16, 2)
        >>> cache = layer.new_cache()
        >>> out = layer(torch.randn(3, 5, 16), cache=cache)
        >>> cache.state.shape
        torch.Size([3, 2, 8, 8])
    """

    def clear(self) -> None:
        super().clear()
        self.recent: Tensor | None = None
        """The last inputs of the convolution, `[B, W - 1, C]`."""
        self.state: Tensor | None = None
        """The state of the recurrence, `[B, H, D, Dv]`."""
