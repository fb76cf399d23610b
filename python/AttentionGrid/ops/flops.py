"""What `FlopCounterMode` counts for our operators: the multiply-adds of their products, twice.

As for PyTorch's own attention, a pair of a query and a key counts even if it is masked.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from .internals import flop_registries

if TYPE_CHECKING:
    from .operator import Operator

_INT8_SCALE_BYTES = 4

Formula = Callable[[Any, list[int] | None], int]
"""The multiply-adds, from the arguments by name and, in a backward pass, the indices of the inputs
that get a gradient."""


def _of_pairs(call: Any, selected: list[int] | None, pairs: int) -> int:
    """For so many pairs in each head. The backward pass computes the logits again."""
    batch, heads, _, d = call.q.shape
    # Rows of int8 values are wider than the heads that they hold.
    dv = call.v.shape[3] - (_INT8_SCALE_BYTES if call.v.dtype is torch.int8 else 0)
    return batch * heads * pairs * (d + dv if selected is None else 3 * d + 2 * dv)


def _of_attention(call: Any, selected: list[int] | None) -> int:
    return _of_pairs(call, selected, call.q.shape[2] * call.k.shape[2])


def _of_paged(call: Any, selected: list[int] | None) -> int:
    pages = 1 if call.page_table is None else call.page_table.shape[1]
    return pages * _of_attention(call, selected)


def _of_hierarchical(call: Any, selected: list[int] | None) -> int:
    """Past the exact level, each query reads one block a level. Only causal ones are not pooled."""
    queries, keys, block = call.q.shape[2], call.k.shape[2], call.block_size
    pairs, run = queries * min(keys, 2 * block), 2
    while 0 < run * block < keys:
        pairs += (queries if call.causal else -(-queries // run)) * block
        run *= 2
    return _of_pairs(call, selected, pairs)


def _of_loss(call: Any, selected: list[int] | None) -> int:
    """The logits are one product, and the gradients of `hidden` and `weight` one each."""
    if selected is not None and set(selected) <= set(call.early):
        return 0
    products = 1 + len({0, 1} & set(call.early if selected is None else selected))
    return call.hidden.shape[0] * call.weight.numel() * products


def _of_aft(call: Any) -> int:
    """The weights multiply the numerator's terms, one for each value, and the denominator's, one
    for each key. Without weights a token is a single term."""
    bias, kernel = vars(call).get("bias"), vars(call).get("kernel")
    taps = 1 if kernel is None else kernel.shape[1:].numel()
    if (weights := call.band if bias is None else bias) is not None:
        taps = weights.shape[-1]
    return taps * (call.v.numel() + call.k.numel())


def _of_linear(call: Any) -> int:
    """Each token writes to the state and reads it. The delta rule reads it once more."""
    return call.v.numel() * call.q.shape[3] * (2 if call.beta is None else 3)


def _bilinear(forward: Callable[[Any], int]) -> Formula:
    """The backward pass has a product for each of the two factors."""
    return lambda call, selected: forward(call) * (1 if selected is None else 2)


_FORMULAS: dict[str, Formula] = {
    "attention": _of_attention,
    "landmark_attention": _of_attention,
    "paged_attention": _of_paged,
    "hierarchical_attention": _of_hierarchical,
    "attention_weights": _bilinear(lambda call: call.q.numel() * call.k.shape[2]),
    "top_keys": _bilinear(lambda call: call.q.numel() * call.k.shape[1]),
    "aft": _bilinear(_of_aft),
    "aft_decode": _bilinear(_of_aft),
    "linear_attention": _bilinear(_of_linear),
    "causal_conv1d": _bilinear(lambda call: call.x.numel() * call.weight.shape[1]),
    "linear_cross_entropy": _of_loss,
}


def _forward(op: "Operator", *arguments: Any, **_: Any) -> int:
    return 2 * _FORMULAS[op.name](SimpleNamespace(**op.named(*op.unpack(arguments))), None)


def _backward(op: "Operator", *arguments: Any, **_: Any) -> int:
    tensors, options, *_saved, selected = op.unpack_backward(arguments)
    return 2 * _FORMULAS[op.name](SimpleNamespace(**op.named(tensors, options)), selected)


def announce(op: "Operator") -> None:
    """Tells the running counters of `op`. Registering it on import would import Triton."""
    for registry in flop_registries() if op.name in _FORMULAS else ():
        registry.setdefault(getattr(torch.ops.attentiongrid, op.name), partial(_forward, op))
        if op.differentiable_count:
            registry.setdefault(op.backward_op.overloadpacket, partial(_backward, op))
