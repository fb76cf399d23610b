"""What a layer of linear attention remembers of the tokens that it has seen."""

from torch import Tensor

from .protocol import Cache


class LinearState(Cache):
    """The states of `causal_conv1d` and `linear_attention`: its size never grows."""

    def clear(self) -> None:
        super().clear()
        self.recent: Tensor | None = None
        """[B, W - 1, C]: the last inputs of the convolution."""
        self.state: Tensor | None = None
        """[B, H, D, Dv]."""
