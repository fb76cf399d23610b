"""Attention over a sequence that is split among the ranks of a torch.distributed group."""

from .attention import ring_attention
from .sharding import gather, positions, shard

__all__ = ["gather", "positions", "ring_attention", "shard"]
