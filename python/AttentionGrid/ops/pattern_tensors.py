"""What `AttentionGrid.patterns` needs from PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..patterns import Pattern, frameworks
from ..schema import Signature
from .operator import Operator
from .tensors import as_stored

_to_dense, _share = Operator("to_dense"), Signature("density")


def _convert(x: Tensor, as_flags: bool) -> Tensor | None:
    dtype = x.dtype
    if dtype.is_floating_point or dtype.is_complex or x.layout is not torch.strided or x.is_nested:
        return None
    if as_flags:
        return x if dtype is torch.bool else x.bool()
    return x if dtype is torch.int64 or dtype is torch.int32 else x.long()


def _dense(pattern: Pattern, shape: tuple[int, ...], device: Any) -> Tensor:
    home = pattern.tensors[0].device if pattern.tensors else device
    like = torch.empty((), dtype=torch.bool, device=home).expand(shape)
    return _to_dense(like=like, pattern=pattern)[0].to(device)


def _density(pattern: Pattern, sizes: tuple[int, ...]) -> float:
    tensors = tuple(as_stored("density", "the pattern", x.cpu()) for x in pattern.tensors)
    share = torch.empty((), dtype=torch.float64, device="cpu")
    _share.native.run_into(tensors, (pattern.codes, *sizes), (share,), (), ())
    return share.item()


frameworks.register(
    "torch", frameworks.Framework(Tensor, _convert, _dense, _density, lambda x: x.cpu().numpy())
)

# So that vmap and export find the tensors in a pattern that is passed as an argument.
_pytree.register_pytree_node(
    Pattern,
    lambda pattern: (list(pattern.tensors), list(pattern.codes)),
    lambda tensors, codes: Pattern(tuple(codes), tuple(tensors)),
    serialized_type_name="AttentionGrid.Pattern",
    flatten_with_keys_fn=lambda pattern: (
        [(_pytree.SequenceKey(index), x) for index, x in enumerate(pattern.tensors)],
        list(pattern.codes),
    ),
)
