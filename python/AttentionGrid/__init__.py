"""Fast attention mechanisms, forward and backward, on CPU and CUDA."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# Each name of the stub loads on first use, so that importing the package imports no framework.
_HOMES = {
    alias.name: statement.module or ""
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    for alias in statement.names
}
# Without JAX's names, since help() and completion would import it, or fail without it.
__all__ = [name for name, home in _HOMES.items() if not (home or name).startswith("jax")]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_HOMES[name] or name}", __name__)
    globals()[name] = getattr(module, name) if _HOMES[name] else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
