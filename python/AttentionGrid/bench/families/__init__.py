"""What is measured. A module here is found by its place alone, and lists its own in `FAMILIES`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random

from ..case import Case
from ..sampler import Swept


@dataclass(frozen=True)
class Family:
    """`rows(device, rng)` gives the fixed cases, and draws any random shapes from `rng`."""

    name: str  # It seeds `rng`, so a new name gives new shapes.
    rows: Callable[[str, Random], Iterable[Case]] = lambda device, rng: ()
    swept: Sequence[Swept] = ()


def find() -> list[Family]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return sorted((each for module in modules for each in module.FAMILIES), key=lambda x: x.name)
