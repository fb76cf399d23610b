"""What `FlopCounterMode` counts for our operators: their matrix products.

As for PyTorch's own attention, every pair of a query and a key counts, whatever is masked.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..schema import Items
from .internals import flop_registries

if TYPE_CHECKING:
    from .operator import Operator

Formula = Callable[[Items, Items, list[int] | None], int]
"""Of the tensors, the options and, in a backward pass, the inputs that get a gradient."""


def _products(q: Any, k: Any, width: int) -> int:
    return 2 * q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] * width


def _of_attention(tensors: Items, options: Items, selected: list[int] | None) -> int:
    q, k, v = tensors[:3]
    # Rows of int8 values are wider than the heads that they hold.
    d, dv = q.shape[3], v.shape[3] - (k.shape[3] - q.shape[3])
    return _products(q, k, d + dv if selected is None else 3 * d + 2 * dv)


def _of_weights(tensors: Items, options: Items, selected: list[int] | None) -> int:
    q, k = tensors[:2]
    return _products(q, k, q.shape[3] * (1 if selected is None else 2))


def _of_loss(tensors: Items, options: Items, selected: list[int] | None) -> int:
    """The logits are one product, and the gradients of `hidden` and `weight` one each."""
    early = options[-1]
    if selected is not None and set(selected) <= set(early):
        return 0
    products = 1 + len({0, 1} & set(early if selected is None else selected))
    return 2 * tensors[0].shape[0] * tensors[1].numel() * products


def _forward(op: "Operator", formula: Formula, *arguments: Any, **_: Any) -> int:
    return formula(*op.unpack(arguments[:-1]), None)


def _backward(op: "Operator", formula: Formula, *arguments: Any, **_: Any) -> int:
    tensors, options, *_saved, selected = op.unpack_backward(arguments)
    return formula(tensors, options, selected)


_FORMULAS: dict[str, Formula] = {
    "attention": _of_attention,
    "landmark_attention": _of_attention,
    "attention_weights": _of_weights,
    "linear_cross_entropy": _of_loss,
}


def announce(op: "Operator") -> None:
    """Tells the running counters of `op`. Registering it on import would import Triton."""
    for registry in flop_registries():
        if (formula := _FORMULAS.get(op.name)) is not None:
            registry.setdefault(op.forward_op.overloadpacket, partial(_forward, op, formula))
            registry.setdefault(op.backward_op.overloadpacket, partial(_backward, op, formula))
