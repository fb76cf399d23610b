"""Fast attention mechanisms, forward and backward, on CPU and CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._native import __version__ as __version__
from ._native import available_isas as available_isas
from ._native import built_with_cuda as built_with_cuda
from ._native import current_isa as current_isa
from ._native import use_isa as use_isa

if TYPE_CHECKING:
    from . import integrations as integrations
    from . import patterns as patterns
    from .ops.attention import attention as attention
    from .ops.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from .patterns import Pattern as Pattern

# These load on first use, so that importing the package imports no framework.
_SUBMODULES = ("integrations", "ops", "patterns")
_HOMES = {
    "Pattern": "patterns",
    "attention": "ops.attention",
    "scaled_dot_product_attention": "ops.sdpa",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_HOMES})
