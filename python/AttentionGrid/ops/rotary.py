"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from ..rotary_scaling import RotaryScaling, scaled_options
from .checks import require_tensor
from .operator import Operator

_by_formula = Operator("rotary_embedding").called("rotary_embedding", offset="positions")
_scaled = Operator("rotary_scaled").called("rotary_embedding", offset="positions")
_by_tables = Operator("rotary_by_tables").called("rotary_embedding", offset="positions")


def rotary_embedding(
    x: Tensor,
    positions: Tensor | int = 0,
    *,
    rotary_dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
    scaling: RotaryScaling | None = None,
    tables: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Applies the rotary position embedding to queries or keys.

    Pair p of each row's channels is turned by the angle `position * base ** (-2p / rotary_dim)`.

    Args:
        x: The queries or keys, `[B, H, N, D]`.
        positions: The position of each row as integers or floats, `[B or 1, N]` or `[N]`, or an int
            that is the position of the first row. They get no gradient.
        rotary_dim: How many leading channels are rotated. The default is all of them.
        base: The base of the frequencies, which is at least 1.
        interleaved: Whether channel 2p is paired with 2p + 1, as in GPT-J. Otherwise channel p is
            paired with `p + rotary_dim / 2`, as in Llama.
        scaling: A [`RotaryScaling`][AttentionGrid.RotaryScaling] that stretches the embedding over
            a longer context.
        tables: The pair (cos, sin) for angles that follow another formula, each
            `[positions, rotary_dim / 2]` in float32 or in the dtype of x. They replace
            `rotary_dim`, `base` and `scaling`, and need integer positions.

    Returns:
        The rotated tensor, with the shape and dtype of x.

    Examples:
        >>> x = torch.tensor([1.0, 0.0]).expand(1, 1, 2, 2)
        >>> ag.rotary_embedding(x, positions=1)[0, 0]  # Turned by 1 and by 2 radians.
        tensor([[ 0.5403,  0.8415],
                [-0.4161,  0.9093]])
    """
    table, offset = (positions, 0) if isinstance(positions, Tensor) else (None, positions)
    if tables is not None:
        if len(tables) != 2 or not all(isinstance(y, Tensor) for y in tables):
            raise TypeError("rotary_embedding: tables must be a pair of tensors (cos, sin)")
        if rotary_dim is not None or base != 10000.0 or scaling is not None:
            raise ValueError(
                "rotary_embedding: tables must come alone, got rotary_dim, base or scaling too"
            )
        angles: dict[str, Any] = {
            "cosines": tables[0],
            "sines": tables[1],
            "interleaved": interleaved,
        }
        return _by_tables(x=x, positions=table, offset=offset, **angles)[0]
    if rotary_dim is None:
        require_tensor("rotary_embedding", "x", x)
        rotary_dim = x.shape[-1] if x.ndim else 0
    if scaling is not None:
        angles = {"rotary_dim": rotary_dim, "base": base, "interleaved": interleaved}
        angles |= scaled_options(scaling, rotary_dim, base)
        return _scaled(x=x, positions=table, offset=offset, **angles)[0]
    arguments = _by_formula.bind(
        x=x,
        positions=table,
        offset=offset,
        rotary_dim=rotary_dim,
        base=base,
        interleaved=interleaved,
    )
    return _by_formula.call(arguments)[0]
