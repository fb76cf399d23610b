"""Peers that are a PyTorch function of q, k and v."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn.functional import pad

from AttentionGrid.bench.case import Peer
from AttentionGrid.bench.workload import Attend, Workload


def also_in_fp32(
    work: Workload, make: Callable[[Workload], Peer], on_request: bool = True
) -> list[Peer]:
    """A peer, and for 16 bits on the CPU the same between conversions to fp32 and back, which is
    far quicker on a processor that has no 16-bit products."""
    if work.q.dtype.itemsize > 2 or work.q.is_cuda or work.compiled:
        return [make(work)]
    wide = make(replace(work, in_fp32=True))
    return [make(work), replace(wide, name=f"{wide.name} in fp32", on_request=on_request)]


def forms(
    work: Workload, form: Attend, name: str = "pytorch", on_request: bool = True
) -> list[Peer]:
    return also_in_fp32(work, lambda each: Peer(name, partial(each.step, form)), on_request)


def padded(form: Attend, length: int) -> Attend:
    """A causal form that needs `length` tokens, on any number up to that."""

    def attend(*qkv: Tensor) -> Tensor:
        given = qkv[0].shape[2]
        if given == length:
            return form(*qkv)
        return form(*(pad(x, (0, 0, 0, length - given)) for x in qkv))[:, :, :given]

    return attend


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
