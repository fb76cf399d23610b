"""The absorbed form of latent attention, which never expands a latent into keys and values.

Head h's key is [W_h^K·c, shared key] and its value W_h^V·c. With W^K folded into the query and W^V
into the output, all heads attend to the same rows [c, shared key], whose values are their own c.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .fusing import has_hooks, is_plain


def is_cheaper_absorbed(nq: int, nk: int, rank: int, expanded_dim: int) -> bool:
    """By the count of multiplications. `expanded_dim` is that of W_h^K·c and W_h^V·c together."""
    return nq < nk and nq * nk * (2 * rank - expanded_dim) < (nk - nq) * rank * expanded_dim


def absorb_queries(q: Tensor, key_weight: Tensor) -> Tensor:
    """[B, H, N, D + S] as queries [B, H, N, rank + S] of the latents. W^K is [H, D, rank]."""
    head_dim = key_weight.shape[1]
    return torch.cat([by_head(q[..., :head_dim], key_weight), q[..., head_dim:]], -1)


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    """[B, H, N, I] times [H, I, O]. `matmul` would copy the weights for each sequence."""
    batch, heads, length, width = x.shape
    rows = x.transpose(0, 1).reshape(heads, batch * length, width)
    return rows.bmm(weight).unflatten(1, (batch, length)).transpose(0, 1)


def matrix_of(projection: Any) -> Tensor | None:
    """W, if a call to `projection` is known to be x·Wᵀ and nothing else.

    That holds for an `nn.Linear` without bias, and for peft's plain LoRA around one.
    """
    if is_plain(projection, nn.Linear):
        return projection.weight if projection.bias is None else None
    kind = type(projection)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    if not is_plain(projection, kind) or any(map(has_hooks, projection.modules())):
        return None
    weight = matrix_of(projection.base_layer)
    if weight is None or projection.lora_variant:
        return None
    if projection.merged:  # A call with the adapters disabled takes them out again.
        return None if projection.disable_adapters else weight
    for name in () if projection.disable_adapters else projection.active_adapters:
        if name not in projection.lora_A:
            continue
        down, up = matrix_of(projection.lora_A[name]), matrix_of(projection.lora_B[name])
        dropout = projection.lora_dropout[name]
        if down is None or up is None or (dropout.training and type(dropout) is not nn.Identity):
            return None
        if weight.dtype.itemsize < 4:  # The sum would round a small adapter away.
            return None
        weight = weight.addmm(up.to(weight), down.to(weight), alpha=projection.scaling[name])
    return weight
