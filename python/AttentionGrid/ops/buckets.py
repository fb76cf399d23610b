"""Angular locality-sensitive hashing (Andoni et al., arXiv 1509.02897)."""

import torch
from torch import Tensor

from .checks import require_tensors
from .operator import Operator

_MOST_BUCKETS = 2**30 - 1024  # C++ would refuse more only after R had been drawn.

_lsh_buckets = Operator("lsh_buckets")


def lsh_directions(
    width: int,
    num_buckets: int,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Random unit vectors [width, ceil(num_buckets / 2)]; a longer one would win more often."""
    directions = torch.randn(width, (num_buckets + 1) // 2, generator=generator, device=device)
    return directions / directions.norm(dim=0)


def project_to_buckets(x: Tensor, directions: Tensor, num_buckets: int) -> Tensor:
    """`lsh_buckets` of [B, N, H, D] with the given directions."""
    return _lsh_buckets(projections=x.detach() @ directions.to(x), buckets=num_buckets)[0]


def lsh_buckets(x: Tensor, num_buckets: int, generator: torch.Generator | None = None) -> Tensor:
    """Hashes vectors so that those at a small angle likely share a bucket.

    The bucket is the argmax of `[xR, -xR]` for a matrix R of random unit columns. Each call draws
    its own R. To hash queries and keys alike, give both calls generators in the same state, or
    stack the two.

    Args:
        x: The vectors, `[..., D]`, such as tokens `[B, N, H, D]`.
        num_buckets: The number of buckets. R has half as many columns, and an odd number leaves out
            the last column of -xR.
        generator: The source of R, which may be on any device.

    Returns:
        The int64 buckets `[...]`, from 0 to `num_buckets - 1`.

    Examples:
        >>> q, k = torch.randn(2, 1, 10, 2, 16)
        >>> q_buckets, k_buckets = ag.lsh_buckets(torch.stack([q, k]), 4)
        >>> q_buckets.shape
        torch.Size([1, 10, 2])
    """
    if type(num_buckets) is not int or not 1 <= num_buckets <= _MOST_BUCKETS:
        raise ValueError(
            f"lsh_buckets: num_buckets is {num_buckets!r}; "
            f"expected a positive integer up to {_MOST_BUCKETS}"
        )
    require_tensors("lsh_buckets", x=x)
    if x.ndim == 0 or not x.is_floating_point() or x.itemsize == 1:
        raise ValueError(
            f"lsh_buckets: x is {x.dtype} of shape {list(x.shape)}; "
            "expected floating-point [..., D]"
        )
    device = x.device if generator is None else generator.device
    directions = lsh_directions(x.shape[-1], num_buckets, generator, device)
    rows = x if x.ndim == 4 else x.unsqueeze(0).flatten(0, -2)[None, :, None]
    return project_to_buckets(rows, directions, num_buckets).view(x.shape[:-1])
