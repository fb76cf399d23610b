"""The C++ ops as PyTorch operators. Importing this package registers all of them."""

from . import aft, attention, buckets, rotary, tokens

__all__ = ["aft", "attention", "buckets", "rotary", "tokens"]
