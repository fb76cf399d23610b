"""How a rotary embedding is stretched over a longer context, for either framework."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal

from .checks import check_count


@dataclass(frozen=True)
class RotaryScaling:
    """Stretches a rotary embedding over `factor` times the context that it was trained on.

    Args:
        kind: `"linear"` slows every pair by `factor`. `"ntk"` raises the base, so that the first
            pair keeps its speed and the last is slowed by `factor`. `"yarn"` keeps the speed of the
            fast pairs, slows the slow ones by `factor`, and blends those between.
        factor: How many times longer the context becomes, at least 1.
        original_length: The trained context. This and the following arguments are for `"yarn"`
            alone.
        beta_fast: Pairs that turn at least this often within `original_length` keep their speed.
        beta_slow: Pairs that turn at most this often are slowed in full.
        attention_factor: What multiplies the rotated channels, `1 + 0.1 ln(factor)` by default.
        truncate: Whether the ends of the blend are rounded outwards to whole pairs.

    Examples:
        >>> rotary = ag.Rotary(scaling=ag.RotaryScaling("linear", 4))
        >>> rotary(torch.tensor([1.0, 0.0]).view(1, 1, 1, 2), positions=4)  # An angle of 1.
        tensor([[[[0.5403, 0.8415]]]])
    """

    kind: Literal["linear", "ntk", "yarn"]
    factor: float
    original_length: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        if self.kind not in ("linear", "ntk", "yarn"):
            raise self._refusal("kind", "'linear', 'ntk' or 'yarn'")
        if not _is_positive(self.factor) or self.factor < 1:
            raise self._refusal("factor", "a finite number of at least 1")
        if self.kind != "yarn":
            for field in fields(self)[2:]:
                if getattr(self, field.name) != field.default:
                    raise self._refusal(field.name, "it only with kind='yarn'")
            return
        check_count(self, "original_length", self.original_length)  # type: ignore[arg-type]
        if not _is_positive(self.beta_slow):
            raise self._refusal("beta_slow", "a positive number")
        if not _is_positive(self.beta_fast) or self.beta_fast < self.beta_slow:
            raise self._refusal("beta_fast", f"at least beta_slow={self.beta_slow}")
        if self.attention_factor is not None and not _is_positive(self.attention_factor):
            raise self._refusal("attention_factor", "a positive number or None")

    def _refusal(self, name: str, expected: str) -> ValueError:
        return ValueError(f"RotaryScaling: {name} is {getattr(self, name)!r}; expected {expected}")


def _is_positive(x: object) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool) and 0 < float(x) < math.inf


def check_scaling(owner: str, scaling: RotaryScaling | None) -> None:
    if scaling is not None and not isinstance(scaling, RotaryScaling):
        raise TypeError(f"{owner}: scaling must be a RotaryScaling, got {type(scaling).__name__}")


def scaled_options(scaling: RotaryScaling, rotary_dim: int, base: float) -> dict[str, float]:
    """What the op `rotary_scaled` takes beside the arguments of the plain one."""
    check_scaling("rotary_embedding", scaling)
    factor = float(scaling.factor)
    if scaling.kind == "ntk":
        return {"base": base * factor ** (rotary_dim / max(rotary_dim - 2, 1))}
    if scaling.original_length is None:
        return {"factor": factor}
    if not base > 1:
        raise ValueError(f"rotary_embedding: base must be over 1 for YaRN, got {base}")
    # The pair that turns so often within the original length.
    start, end = (
        rotary_dim / 2 * math.log(scaling.original_length / (math.tau * turns)) / math.log(base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        start, end = math.floor(start), math.ceil(end)
    # Published checkpoints were trained with these bounds, though only half as many pairs exist.
    start, end = max(start, 0), min(end, rotary_dim - 1)
    return {
        "factor": factor,
        "ramp_start": float(start),
        "ramp_end": float(max(end, start + 0.001)),
        "magnitude": float(scaling.attention_factor or 1 + 0.1 * math.log(factor)),
    }
