"""Rotary position embedding as a module."""

from torch import Tensor, nn

from ..ops.rotary import rotary_embedding
from ..rotary_scaling import RotaryScaling, check_scaling


class Rotary(nn.Module):
    """`rotary_embedding` with fixed settings. It has no parameters, so layers may share one.

    Args:
        rotary_dim: how many leading channels are rotated; all by default.
        base: pair p turns by position * base^(-2p / rotary_dim).
        interleaved: pairs channel 2p with 2p + 1 (GPT-J), not p with p + rotary_dim / 2 (Llama).
        scaling: stretches the embedding over a longer context.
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
        """`x` is [B, H, N, D]; `positions` is [B or 1, N], or the position of the first row."""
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
