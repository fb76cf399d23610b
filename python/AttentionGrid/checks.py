"""Checks of settings, for either framework. `owner` is what an error names: an object or a name."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, Literal

Precision = Literal["highest", "high"]
_REDUCTIONS = ("mean", "sum", "none")


def name_of(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__


def check_count(owner: object, name: str, value: int, least: int = 1) -> int:
    """`value` as an int. It must be an integer, Python's or NumPy's, of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral) or value < least:
        raise ValueError(
            f"{name_of(owner)}: {name} is {value!r}; expected an integer of at least {least}"
        )
    return int(value)


def check_divides(owner: object, name: str, value: int, whole_name: str, whole: int) -> int:
    """`whole / value`, which must be an integer."""
    share, rest = divmod(check_count(owner, whole_name, whole), check_count(owner, name, value))
    if rest:
        raise ValueError(
            f"{name_of(owner)}: {name} is {value}; expected a divisor of {whole_name}={whole}"
        )
    return share


def check_probability(owner: object, name: str, value: float) -> float:
    if not (isinstance(value, float | Real) and 0 <= value <= 1):
        raise ValueError(f"{name_of(owner)}: {name} is {value!r}; expected a value in [0, 1]")
    return float(value)


def check_switch(owner: object, name: str, value: bool) -> bool:
    if value not in (False, True):
        raise ValueError(f"{name_of(owner)}: {name} is {value!r}; expected True or False")
    return bool(value)


def check_choice(owner: object, name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name_of(owner)}: {name} is {value!r}; expected one of {list(choices)}")
    return value


def check_block(
    owner: object, hidden_size: int, num_heads: int, rotary_dim: int | None, epsilon: float
) -> tuple[int, int]:
    """The `head_dim` and `rotary_dim` of a blockwise transformer block with these settings."""
    head_dim = check_divides(owner, "num_heads", num_heads, "hidden_size", hidden_size)
    rotated = head_dim if rotary_dim is None else check_count(owner, "rotary_dim", rotary_dim, 0)
    if rotated % 2 or rotated > head_dim:
        raise ValueError(
            f"{name_of(owner)}: rotary_dim is {rotated}; expected an even number up to {head_dim}"
        )
    if not epsilon >= 0:
        raise ValueError(f"{name_of(owner)}: layer_norm_epsilon is {epsilon}; expected at least 0")
    return head_dim, rotated


def precision_code(op: str, precision: Precision) -> int:
    """Its number in the C++ enum."""
    if precision not in ("highest", "high"):
        raise ValueError(f'{op}: precision must be "highest", "high" or None, got {precision!r}')
    return int(precision == "high")


def is_silu(op: str, activation: str | None) -> bool:
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise ValueError(f'{op}: activation must be "silu" or None, got {activation!r}')
    return activation is not None


def loss_refusal(name: str, expectation: str, got: object) -> str:
    return f"linear_cross_entropy: {name} must {expectation}, got {got}"


def check_head_shapes(
    hidden: Any, weight: Any, targets: Any, bias: Any = None, class_weight: Any = None
) -> None:
    """Of the tensors of `linear_cross_entropy`."""
    shape, head = tuple(hidden.shape), weight.shape
    if not shape:
        raise ValueError(loss_refusal("hidden", "have shape [..., C]", "a scalar"))
    if len(head) != 2 or head[1] != shape[-1] or head[0] == 0:
        raise ValueError(loss_refusal("weight", f"have shape [V > 0, C={shape[-1]}]", list(head)))
    for name, x in (("bias", bias), ("class_weight", class_weight)):
        if x is not None and x.shape != head[:1]:
            raise ValueError(loss_refusal(name, f"have shape [V={head[0]}]", list(x.shape)))
    if targets.shape != shape[:-1]:
        expected = f"have shape {list(shape[:-1])}"
        raise ValueError(loss_refusal("targets", expected, list(targets.shape)))


def check_loss_options(ignore_index: Any, reduction: Any, smoothing: Any, softcap: Any) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(loss_refusal("reduction", f"be one of {_REDUCTIONS}", repr(reduction)))
    if not isinstance(ignore_index, int) or not -(2**63) <= ignore_index < 2**63:
        raise TypeError(loss_refusal("ignore_index", "be a 64-bit integer", repr(ignore_index)))
    if not (isinstance(smoothing, (float, int, Real)) and 0 <= float(smoothing) <= 1):
        raise ValueError(loss_refusal("label_smoothing", "be between 0 and 1", repr(smoothing)))
    if softcap is not None and not (
        isinstance(softcap, (float, int, Real)) and 1e-30 <= float(softcap) <= 1e30
    ):
        raise ValueError(loss_refusal("softcap", "be between 1e-30 and 1e30", repr(softcap)))
