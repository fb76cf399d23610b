"""Checks of settings, for either framework. `owner` is what an error names: an object or a name."""

from numbers import Integral, Real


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
