"""The functions of flash-linear-attention 0.6, with its signatures, on this library's kernels.

q and k are [B, T, H, K] and v is [B, T, HV, V], where H divides HV. Each function returns the
output [B, T, HV, V], and the final state [N, HV, K, V] or None. An option that would change the
results and that these kernels lack raises. Those that only tune its own kernels are accepted.

Example:
    >>> from AttentionGrid.integrations.fla import chunk_gated_delta_rule
    >>> q, k, v = torch.randn(3, 1, 100, 4, 32)
    >>> g, beta = -torch.rand(1, 100, 4), torch.rand(1, 100, 4)
    >>> out, state = chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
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
