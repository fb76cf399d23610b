"""Rotary position embedding as a module."""

from torch import Tensor, nn

from ..ops.rotary import rotary_embedding
from ..rotary_scaling import RotaryScaling, check_scaling


class Rotary(nn.Module):
    """[`rotary_embedding`][AttentionGrid.rotary_embedding] as a module with fixed settings.

    It has no parameters, so layers may share one.

    Args:
        rotary_dim: How many leading channels of a head are rotated. By default all are.
        base: Pair `p` turns by the angle `position * base^(-2p / rotary_dim)`.
        interleaved: Whether channel `2p` is paired with `2p + 1`, as in GPT-J. Otherwise `p` is
            paired with `p + rotary_dim / 2`, as in Llama.
        scaling: A [`RotaryScaling`][AttentionGrid.RotaryScaling] that stretches the embedding over
            a longer context.

    Examples:
        >>> ag.Rotary()(torch.tensor([1.0, 0.0]).view(1, 1, 1, 2), positions=1)
        tensor([[[[0.5403, 0.8415]]]])
    """

    scaling: RotaryScaling | None = None

    def __init__(
        self,
        rotary_dim: int | None = None,
        base: float = 10000.0,
        interleaved: bool = False,
        scaling: RotaryScaling | None = None,
    ) -> None:
        super().__init__()
        self.rotary_dim, self.base, self.interleaved = rotary_dim, base, interleaved
        check_scaling("Rotary", scaling)
        if scaling is not None:  # So a plain one has the settings that older files record.
            self.scaling = scaling

    def forward(self, x: Tensor, positions: Tensor | int = 0) -> Tensor:
        """Rotates each row by its position.

        Args:
            x: The queries or keys, `[B, H, N, D]`.
            positions: The position of the first row, or that of each as `[B or 1, N]`.

        Returns:
            The rotated tensor, in the shape and dtype of `x`.
        """
        return rotary_embedding(
            x,
            positions,
            rotary_dim=self.rotary_dim,
            base=self.base,
            interleaved=self.interleaved,
            scaling=self.scaling,
        )

    def extra_repr(self) -> str:
        plain = f"rotary_dim={self.rotary_dim}, base={self.base}, interleaved={self.interleaved}"
        return plain if self.scaling is None else f"{plain}, scaling={self.scaling}"
