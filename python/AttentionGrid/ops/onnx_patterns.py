"""A pattern as a mask, in operators that ONNX has. Sizes may be symbols."""

import torch
from torch import Tensor

from .. import _native
from ..schema import Items


def pair_counts(op: str, codes: Items, tensors: Items, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """How often each pair enters the softmax: booleans, or integers if there are branches.

    Args:
        h: the heads [H, 1, 1].
        i: the queries' positions [B or 1, 1, Nq, 1].
        j: the keys' positions [Nk].
    """
    stack: list[Tensor] = []
    for at in range(0, len(codes), 4):
        code, a, b, taken = codes[at : at + 4]
        kind, own, tensors = _native.PATTERN_KINDS[code], tensors[:taken], tensors[taken:]
        if kind in ("both", "either", "branches"):
            stack.append(_joined(kind, stack.pop(), stack.pop()))
        else:
            stack.append(_rule(op, kind, a, b, own, h, i, j))
    return stack[0]


def _joined(kind: str, x: Tensor, y: Tensor) -> Tensor:
    if kind == "either":
        return x | y
    if kind == "branches":
        return x.long() + y.long()
    return x & y if x.dtype is y.dtype is torch.bool else x.long() * y.long()


def _rule(
    op: str, kind: str, a: int, b: int, own: Items, h: Tensor, i: Tensor, j: Tensor
) -> Tensor:
    def of_keys(x: Tensor) -> Tensor:
        return x[:, None, None]

    def of_queries(x: Tensor) -> Tensor:
        batch = torch.arange(x.shape[0], device=x.device)[:, None, None, None]
        return x[batch, i.clamp(min=0)]

    match kind:
        case "causal":
            return j <= i
        case "window":
            return (i - j <= a) & (j - i <= b)
        case "prefix":
            return j < (own[0][:, None, None, None] if own else a)
        case "padding":
            return of_keys(own[0])
        case "documents":
            return (of_queries(own[0]) == of_keys(own[0])) & (i >= 0)
        case "global_tokens":
            return (of_queries(own[0]) & (i >= 0)) | of_keys(own[0])
        case "intervals":
            return (own[0][..., None] <= j) & (j < own[1][..., None])
        case "buckets":
            return own[0][..., None] == own[1][:, :, None]
        case "keep":
            return own[0][..., None] & own[1][:, :, None]
        case "mask":
            return own[0]
        case "dilated":
            if own:
                i, j = (x - own[0][:, None, None, None] for x in (i, j))
            in_step = (i % a % b == h % b) & (j % a % b == h % b)
            return in_step & (i - i % a == j - j % a) & (i >= 0)
    raise NotImplementedError(f"{op}: the pattern {kind} cannot be exported to ONNX")
