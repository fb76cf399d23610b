"""The blockwise parallel transformer (Liu and Abbeel, arXiv 2305.19370) in JAX and Flax NNX."""

from .block import BlockwiseParallelJax
from .functions import blockwise_compute_attn, blockwise_compute_ffn
from .head import Blockwise_LM_Head, blockwise_cross_entropy

__all__ = [
    "BlockwiseParallelJax",
    "Blockwise_LM_Head",
    "blockwise_compute_attn",
    "blockwise_compute_ffn",
    "blockwise_cross_entropy",
]
