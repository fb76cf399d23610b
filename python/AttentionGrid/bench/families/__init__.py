"""What is measured. A module here is found by its place alone.

Its function `rows(seed)` gives the fixed cases of both devices, and its list `SWEPT` says what the
sweep draws. It may lack either.
"""

import importlib
import pkgutil
from typing import Any


def find(name: str) -> list[Any]:
    """What the modules hold under this name."""
    found = pkgutil.iter_modules(__path__, f"{__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
