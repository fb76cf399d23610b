"""A transformer block that holds neither its scores nor its whole feed-forward activation."""

from .block import BlockwiseParallel

__all__ = ["BlockwiseParallel"]
