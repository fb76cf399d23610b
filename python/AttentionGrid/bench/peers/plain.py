"""What the peers in plain PyTorch share."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..workload import Form


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(form: Form, length: int) -> Form:
    """A causal form that needs `length` tokens, on any number up to that."""

    def attend(*qkv: Tensor) -> Tensor:
        given = qkv[0].shape[2]
        if given == length:
            return form(*qkv)
        return form(*(pad(x, (0, 0, 0, length - given)) for x in qkv))[:, :, :given]

    return attend


def _flat(index: Tensor, length: int) -> Tensor:
    """Positions [B, H, M] within heads of `length` tokens, as rows of all heads in a run."""
    batch, heads, _ = index.shape
    starts = torch.arange(batch * heads, device=index.device).view(batch, heads, 1) * length
    return (index + starts).flatten()


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[b, h, index[b, h]], by whole rows, which is far faster than `gather`."""
    rows = x.flatten(0, 2).index_select(0, _flat(index, x.shape[2]))
    return rows.view(*index.shape, -1)


def put(x: Tensor, index: Tensor, length: int) -> Tensor:
    """The reverse of `take`: heads of `length` tokens, with zeros where no index points."""
    rows = x.new_zeros(len(x) * x.shape[1] * length, x.shape[3])
    rows.index_copy_(0, _flat(index, length), x.flatten(0, 2))
    return rows.view(*x.shape[:2], length, -1)
