"""Splits a sequence among the ranks, and puts it together again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.autograd import first_derivative_only
from .ranks import Ranks, never_compiled
from .split import Layout, Split, check_layout


def _check_sequence(op: str, x: Tensor, dim: int, layout: Layout) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: x must be a tensor, got {type(x).__name__}")
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        raise ValueError(f"{op}: dim must be an axis of x {list(x.shape)}, got {dim!r}")
    check_layout(op, layout)


def shard(
    x: Tensor, dim: int, group: dist.ProcessGroup | None = None, *, layout: Layout = "zigzag"
) -> Tensor:
    """Takes this rank's tokens from a whole sequence, without communication.

    Args:
        x: The whole sequence.
        dim: Its axis of tokens.
        group: The ranks that share the sequence. By default these are all ranks.
        layout: With R ranks, "zigzag" gives rank r the chunks r and 2R - 1 - r of 2R, and
            "contiguous" gives it chunk r of R. Chunks are cut as by `torch.tensor_split`.

    Returns:
        A copy of this rank's tokens.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> ag.distributed.shard(torch.zeros(2, 8), dim=1).shape  # One rank holds all tokens.
        torch.Size([2, 8])
        >>> dist.destroy_process_group()
    """
    ranks = Ranks("shard", group)
    _check_sequence(ranks.op, x, dim, layout)
    return Split(x.shape[dim], ranks.count, layout).cut(x, dim, ranks.rank)


def positions(
    length: int,
    group: dist.ProcessGroup | None = None,
    *,
    layout: Layout = "zigzag",
    device: torch.device | str | None = None,
) -> Tensor:
    """Tells where this rank's tokens lie in the whole sequence, without communication.

    Use them for rotary embedding, or to load only these tokens.

    Args:
        length: The length of the whole sequence.
        group: The ranks that share the sequence. By default these are all ranks.
        layout: How the sequence is cut, "zigzag" or "contiguous". Give the same one to every
            function.
        device: The device of the result.

    Returns:
        The positions, as int64 `[n]`.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> ag.distributed.positions(4)
        tensor([0, 1, 2, 3])
        >>> dist.destroy_process_group()
    """
    ranks = Ranks("positions", group)
    if not (isinstance(length, int) and length >= 0):
        raise ValueError(f"positions: length must be an integer, 0 or more, got {length!r}")
    check_layout(ranks.op, layout)
    chunks = Split(length, ranks.count, layout).chunks(ranks.rank)
    return torch.cat([torch.arange(chunk.start, chunk.stop, device=device) for chunk in chunks])


def collect(x: Tensor, dim: int, ranks: Ranks, split: Split) -> Tensor:
    """The whole sequence, from shards whose shapes the ranks have agreed on."""
    shape = list(x.shape)
    shape[dim] = max(map(split.shard_length, range(ranks.count))) - x.shape[dim]
    return split.join(ranks.all_gather(torch.cat([x, x.new_zeros(shape)], dim)), dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, ranks: Ranks, split: Split, call: int) -> Tensor:
        ctx.arguments = dim, ranks, split, call
        return collect(x, dim, ranks, split)

    @staticmethod
    @first_derivative_only("gather")
    def backward(ctx: Any, saved: tuple[Any, ...], gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, ranks, split, call = ctx.arguments
        ranks.agree_on_backward(call)
        with ranks.committed():
            total = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=ranks.group)
        return split.cut(total, dim, ranks.rank), None, None, None, None


@never_compiled
def gather(
    x: Tensor, dim: int, group: dist.ProcessGroup | None = None, *, layout: Layout = "zigzag"
) -> Tensor:
    """Puts the whole sequence together on every rank, from the shard of each.

    All ranks must call it. The gradient of a shard is that of the sum of all ranks' losses.

    Args:
        x: This rank's shard.
        dim: Its axis of tokens.
        group: The ranks that share the sequence. By default these are all ranks.
        layout: How the sequence is cut, "zigzag" or "contiguous". Give the same one to every
            function.

    Returns:
        The whole sequence.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> ag.distributed.gather(ag.distributed.shard(torch.arange(4), 0), 0)
        tensor([0, 1, 2, 3])
        >>> dist.destroy_process_group()
    """
    ranks = Ranks("gather", group, x)

    def describe() -> tuple[dict[str, Any], int]:
        _check_sequence(ranks.op, x, dim, layout)
        ranks.check_device("x", x)
        sizes = ["N" if axis == dim % x.ndim else str(size) for axis, size in enumerate(x.shape)]
        facts = {
            "the shape of x": f"[{', '.join(sizes)}]",
            "the dtype": str(x.dtype),
            "the device": x.device.type,
            "layout": layout,
            "the need for a gradient": torch.is_grad_enabled() and x.requires_grad,
        }
        return facts, x.shape[dim]

    lengths, call = ranks.agree(describe)
    return _Gather.apply(x, dim, ranks, Split.of_shards(ranks.op, lengths, layout), call)
