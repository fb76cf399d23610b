"""The functions of flash-linear-attention 0.6, with its signatures, on this library's kernels.

An option that would change the results and that these kernels lack raises `NotImplementedError`.
Options that only tune the kernels of flash-linear-attention are accepted, and have no effect.
"""

from .delta import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from .gla import chunk_gla, chunk_simple_gla

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]
