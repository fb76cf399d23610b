"""The C++ ops as PyTorch operators. Importing this package registers all of them."""

from . import attention, buckets, rotary, tokens

__all__ = ["attention", "buckets", "rotary", "tokens"]
