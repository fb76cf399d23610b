"""Which results a layer keeps for its backward pass, under the names of JAX's policies."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ...ops.internals import keeps_graph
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


class _Keep(TorchDispatchMode):
    """Appends the results of the `kept` operators to `results`."""

    def __init__(self, kept: Sequence[Any], results: deque[Any]) -> None:
        super().__init__()
        self.kept, self.results = kept, results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self.kept:
            self.results.append(tree_map_only(Tensor, Tensor.detach, result))
        return result


class _Replay(_Keep):
    """Gives those results again, in order. Unlike PyTorch's mode, it serves a retained graph."""

    def __enter__(self) -> Any:
        self.pending = self.results.copy() if keeps_graph() else self.results
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.kept:
            return tree_map_only(Tensor, Tensor.detach, self.pending.popleft())
        return func(*args, **(kwargs or {}))


def _keep_and_replay(kept: Sequence[Any]) -> tuple[_Keep, _Replay]:
    results: deque[Any] = deque()
    return _Keep(kept, results), _Replay(kept, results)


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
            compiling = torch.compiler.is_compiling()
            contexts: Any = create_selective_checkpoint_contexts if compiling else _keep_and_replay
            options["context_fn"] = partial(contexts, self.kept)
        if not torch.is_autocast_enabled(device_kind(x)):
            return checkpoint(self.method, x, *others, **options)
        # Calls that shared autocast's copy of a weight would add up its gradient in 16 bits, and
        # only the first would repeat the operators that it ran.
        with torch.autocast(device_kind(x), cache_enabled=False):
            return checkpoint(self.method, x, *others, **options)
