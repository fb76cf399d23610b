"""A pattern holds PyTorch tensors or JAX arrays, and imports only the framework that they are from.

Each framework has a module with the same functions. Importing it makes `Pattern` a pytree there.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from jax import Array
    from torch import Tensor

AnyArray: TypeAlias = "Tensor | Array"


def _torch() -> Any:
    from . import torch_tensors

    return torch_tensors


def _jax() -> Any:
    from ..jax import pattern_arrays

    return pattern_arrays


def framework_of(x: Any) -> Any:
    """The module for a tensor or an array, and None for anything else."""
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return _torch()
    if "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array):
        return _jax()
    return None


def framework_for(tensors: tuple[Any, ...]) -> Any:
    """The module for a pattern's tensors. With none it is PyTorch's, unless only JAX is in use."""
    if tensors:
        return framework_of(tensors[0])
    return _jax() if "AttentionGrid.jax" in sys.modules and "torch" not in sys.modules else _torch()
