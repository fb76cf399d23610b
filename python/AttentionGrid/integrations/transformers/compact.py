"""A stand-in for a mask tensor, which becomes one when a model's own code reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .request import MaskRequest


class CompactMask:
    """What a model passes from its mask builder to its layers in place of a [B, 1, Nq, Nk] mask."""

    ndim = 4

    def __init__(self, request: MaskRequest) -> None:
        self.request = request
        self.tensor: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        request = self.request
        return torch.Size((request.batch_size, 1, request.q_length, request.kv_length))

    @property
    def dtype(self) -> torch.dtype:
        return self.request.dtype

    @property
    def device(self) -> torch.device:
        return torch.device(self.request.device)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "CompactMask | Tensor":
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if probe.to(*args, **kwargs) is probe else self.dense().to(*args, **kwargs)

    def dense(self) -> Tensor:
        if self.tensor is None:
            self.tensor = dense_mask(self.request)
        return self.tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"CompactMask has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = densify((args, kwargs or {}))
        return function(*args, **kwargs)


def _forward(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.dense(), name)(*densify(args))


# Python looks operators up on the class, past `__getattr__`.
for _name in (
    *("getitem", "setitem", "iter", "len", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for name in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")),
):
    setattr(CompactMask, f"__{_name}__", _forward(f"__{_name}__"))


def densify(values: Any) -> Any:
    """`values`, with a tensor in place of each compact mask."""
    return tree_map(lambda x: x.dense() if isinstance(x, CompactMask) else x, values)


def dense_mask(request: MaskRequest) -> Tensor:
    """The tensor, which remembers its request for as long as nobody writes to it."""
    if torch.compiler.is_compiling():
        return request.dense()
    with torch.inference_mode(False):  # An inference tensor does not count the writes to it.
        tensor: Any = request.dense()
    tensor.request = request
    return tensor


def request_of(mask: "CompactMask | Tensor") -> MaskRequest | None:
    """None for a tensor of the user's own, and for a mask that the model has changed."""
    if isinstance(mask, CompactMask):
        return mask.request if mask.tensor is None else request_of(mask.tensor)
    request = None if torch.compiler.is_compiling() else getattr(mask, "request", None)
    return request if request is not None and mask._version == 0 else None
