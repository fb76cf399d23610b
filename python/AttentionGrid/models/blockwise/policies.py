"""Which results a layer keeps for its backward pass, under the names of JAX's policies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ...ops.tensors import device_kind

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

# The operators whose results are kept. The products of attention, the only ones with batch axes,
# never leave its kernel, so the two policies for dots are one here.
POLICIES: dict[str, Sequence[Any] | None] = {
    "nothing_saveable": (),
    "dots_saveable": _PRODUCTS,
    "dots_with_no_batch_dims_saveable": _PRODUCTS,
    "everything_saveable": None,
}


class _Work(nn.Module):
    def __init__(self, layer: nn.Module, work: Callable[[], Any]) -> None:
        super().__init__()
        self.layer, self.forward = layer, work


def call_with(layer: nn.Module, parameters: dict[str, Tensor], work: Callable[[], Any]) -> Any:
    """`work()`, while `layer` has these parameters.

    A backward pass must use those of its forward pass, and a caller's `functional_call` has put
    others back by then.
    """
    if all(x is parameters.get(name) for name, x in layer.named_parameters()):
        return work()
    return functional_call(_Work(layer, work), {f"layer.{n}": x for n, x in parameters.items()})


class Recomputed:
    """A method of `layer`, of which the backward pass computes again what `policy` drops.

    Args:
        also_kept: more operators whose results are kept.
    """

    def __init__(
        self,
        layer: nn.Module,
        method: Callable[..., Any],
        policy: str,
        also_kept: Sequence[Any] = (),
    ) -> None:
        kept = POLICIES[policy] if torch.is_grad_enabled() else None
        self.kept = None if kept is None else [*kept, *also_kept]
        self.method = method
        if kept is not None and not torch.compiler.is_compiling():
            present: dict[str, Tensor] = dict(layer.named_parameters())
            self.method = lambda *xs: call_with(layer, present, partial(method, *xs))

    def __call__(self, x: Tensor, *others: Any) -> Any:
        if self.kept is None:
            return self.method(x, *others)
        options: dict[str, Any] = {"use_reentrant": False}
        if self.kept:
            options["context_fn"] = partial(create_selective_checkpoint_contexts, self.kept)
        if not torch.is_autocast_enabled(device_kind(x)):
            return checkpoint(self.method, x, *others, **options)
        # Calls that shared autocast's copy of a weight would add up its gradient in 16 bits, and
        # only the first would repeat the operators that it ran.
        with torch.autocast(device_kind(x), cache_enabled=False):
            return checkpoint(self.method, x, *others, **options)
