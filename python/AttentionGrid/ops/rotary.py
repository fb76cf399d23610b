"""Rotary position embedding."""

from typing import ClassVar

from torch import Tensor

from .checks import require_tensors
from .operator import Operator
from .tensors import Items, empty_like


class RotaryEmbedding(Operator):
    name = "rotary_embedding"
    required = ("x",)
    optional = ("positions",)
    options = ("SymInt offset", "SymInt rotary_dim", "float base", "bool interleaved")
    results = ("out",)
    batch_ranks: ClassVar = {"x": 4, "positions": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        return (empty_like(tensors[0]),)

    def saved_inputs(self, tensors: Items, results: Items) -> Items:
        """The gradient needs only the layout of x, which the result shares: x can be freed."""
        return (results[0], *tensors[1:])


_rotary_embedding = RotaryEmbedding()


def rotary_embedding(
    x: Tensor,
    positions: Tensor | int = 0,
    *,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """Turns pair p of each row's channels by the angle position * base^(-2p / rotary_dim).

    Args:
        x: [B, H, N, D].
        positions: integers [B or 1, N] or [N], or the position of the first row.
        rotary_dim: how many leading channels are rotated; all by default.
        base: at least 1.
        interleaved: pairs channel 2p with 2p + 1 (GPT-J), not p with p + rotary_dim / 2 (Llama).
    """
    table, offset = (positions, 0) if isinstance(positions, Tensor) else (None, positions)
    if rotary_dim is None:
        require_tensors("rotary_embedding", x=x)
        rotary_dim = x.shape[-1] if x.ndim else 0
    return _rotary_embedding((x, table), (offset, rotary_dim, base, interleaved))[0]
