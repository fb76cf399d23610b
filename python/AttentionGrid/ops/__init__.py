"""The C++ ops as PyTorch operators. Importing this package registers all of them."""

from . import attention

__all__ = ["attention"]
