"""What a mask [B, N], False for padding, says about where the tokens are."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..ops.internals import is_observed


def without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """[B, N, C] with zeros where `mask` is False, so that a NaN there reaches no gradient."""
    if mask is None:
        return x
    return x.where(mask.unsqueeze(-1), _zero(x.dtype) if is_readable(x) else 0)


@cache
def _zero(dtype: torch.dtype) -> Tensor:
    """Making it from a number takes as long as a small `where`."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device="cpu")


def leading_padding(mask: Tensor) -> Tensor:
    """[B]: how many slots come before each sequence's first token; N if it has none."""
    return (mask.cumsum(1, dtype=torch.int32) == 0).sum(1)


def up_to_last_token(mask: Tensor) -> Tensor:
    """[B, N], False only for the padding after each sequence's last token."""
    return mask.flip(1).cumsum(1).flip(1) > 0


def token_positions(mask: Tensor | None, first: Tensor | int, x: Tensor) -> Tensor | int:
    """The positions [B, N] of the tokens `x`, which skip padding, or the first if that says all."""
    if mask is None and isinstance(first, int):
        return first
    if mask is None:
        mask = x.new_ones(1, x.shape[1], dtype=torch.bool)
    return mask.cumsum(1) + (first - 1 if isinstance(first, int) else first[:, None] - 1)


def is_readable(x: Tensor) -> bool:
    """Whether a branch on the values of `x` neither waits for a device nor breaks a trace."""
    return x.is_cpu and not is_observed()


def is_sorted(keys: Tensor) -> bool:
    """Whether each row of [B, N] is known to rise."""
    return is_readable(keys) and not (keys[:, 1:] < keys[:, :-1]).any()


def in_sorted_order(
    function: Callable[..., Tensor], keys: Tensor, x: Tensor, **per_token: Tensor
) -> Tensor:
    """`function(x, **per_token)` with each row sorted by `keys` [B, N], and its result put back."""
    order = keys.argsort(dim=1, stable=True)
    starts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]

    def take(y: Tensor, places: Tensor) -> Tensor:
        return y.flatten(0, 1).index_select(0, (places + starts).flatten()).view(y.shape)

    out = function(take(x, order), **{name: take(y, order) for name, y in per_token.items()})
    return take(out, order.argsort(1))
