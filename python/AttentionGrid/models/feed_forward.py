"""The default feed-forward layer of a model."""

from torch import Tensor, nn

from ..checks import check_choice, check_count, check_probability

_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}


class FeedForward(nn.Module):
    """The default feed-forward layer of a stack: two linear maps around an activation.

    Args:
        dim: The width `C` of a token.
        mult: The hidden width, as a multiple of `C`.
        glu: Whether the activation is multiplied by another linear map of the input. With `"silu"`
            that is SwiGLU.
        dropout: The probability of dropping a hidden value in training.
        activation: `"gelu"`, `"relu"` or `"silu"`.
        bias: Whether the linear maps have a bias.

    Examples:
        >>> ag.FeedForward(16, glu=True, activation="silu")(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        dim: int,
        mult: float = 4,
        glu: bool = False,
        dropout: float = 0.0,
        activation: str = "gelu",
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_choice(self, "activation", activation, _ACTIVATIONS)
        hidden = check_count(self, "dim * mult", round(check_count(self, "dim", dim) * mult))
        self.up = nn.Linear(dim, hidden, bias)
        self.gate = nn.Linear(dim, hidden, bias) if glu else None
        self.activation = _ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(check_probability(self, "dropout", dropout))
        self.down = nn.Linear(hidden, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        """Applies the network to each token alone.

        Args:
            x: The tokens, `[..., C]`.

        Returns:
            The output, in the same shape.
        """
        hidden = self.up(x)
        if self.gate is None:
            return self.down(self.dropout(self.activation(hidden)))
        return self.down(self.dropout(self.activation(self.gate(x)) * hidden))
