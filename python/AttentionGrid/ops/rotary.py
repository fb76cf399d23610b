"""Rotary position embedding."""

from typing import ClassVar

import torch
from torch import Tensor

from .checks import require_tensors
from .operator import Operator
from .tensors import Items, empty_like


class RotaryEmbedding(Operator):
    name = "rotary_embedding"
    required = ("x",)
    optional: ClassVar[tuple[str, ...]] = ("positions",)
    options: ClassVar[tuple[str, ...]] = (
        "SymInt offset",
        "SymInt rotary_dim",
        "float base",
        "bool interleaved",
    )
    results = ("out",)
    batch_ranks: ClassVar = {"x": 4, "positions": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        return (empty_like(tensors[0]),)

    def saved_inputs(self, tensors: Items, results: Items) -> Items:
        """The gradient needs only the layout of x, which the result shares: x can be freed."""
        return (results[0], *tensors[1:])


class RotaryByTables(RotaryEmbedding):
    name = "rotary_by_tables"
    optional = ("positions", "cosines", "sines")
    options = ("SymInt offset", "bool interleaved")


_rotary_embedding, _rotary_by_tables = RotaryEmbedding(), RotaryByTables()


def rotary_embedding(
    x: Tensor,
    positions: Tensor | int = 0,
    *,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
    tables: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Turns pair p of each row's channels by the angle position * base^(-2p / rotary_dim).

    Args:
        x: [B, H, N, D].
        positions: integers [B or 1, N] or [N], or the position of the first row.
        rotary_dim: how many leading channels are rotated; all by default.
        base: at least 1.
        interleaved: pairs channel 2p with 2p + 1 (GPT-J), not p with p + rotary_dim / 2 (Llama).
        tables: (cos, sin), each [positions, rotary_dim / 2] in float32 or the dtype of x, for
            angles that follow another formula. They replace `rotary_dim` and `base`.
    """
    table, offset = (positions, 0) if isinstance(positions, Tensor) else (None, positions)
    if tables is not None:
        if len(tables) != 2 or not all(isinstance(y, Tensor) for y in tables):
            raise TypeError("rotary_embedding: tables must be a pair of tensors (cos, sin)")
        if rotary_dim is not None or base != 10000.0:
            raise ValueError("rotary_embedding: tables must come alone, got rotary_dim or base too")
        if torch.is_grad_enabled() and any(y.requires_grad for y in tables):
            raise ValueError(
                "rotary_embedding: tables must be constant, got a tensor that requires a gradient"
            )
        return _rotary_by_tables((x, table, *tables), (offset, interleaved))[0]
    if rotary_dim is None:
        require_tensors("rotary_embedding", x=x)
        rotary_dim = x.shape[-1] if x.ndim else 0
    return _rotary_embedding((x, table), (offset, rotary_dim, base, interleaved))[0]
