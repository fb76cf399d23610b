"""The cross entropy of a linear head, without all of its logits."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..schema import Operand, Schema, Trait
from .checks import require_tensors
from .chunked_head import Head
from .internals import keeps_graph
from .operator import Operator
from .reporting import OPEN, count_call
from .tensors import Items, accumulator_dtype, cast, device_kind

_REDUCTIONS = ("mean", "sum", "none")
_SCHEMA = Schema(
    inputs=[
        Operand("hidden", Trait.DIFFERENTIABLE),
        Operand("weight", Trait.DIFFERENTIABLE),
        Operand("bias", Trait.DIFFERENTIABLE | Trait.OPTIONAL),
        Operand("targets", Trait.OPTIONAL),
    ],
    options=[
        ("ignore_index", "int", -100),
        ("reduction", "str", "mean"),
        ("dtype", "ScalarType", torch.float32),
        ("early", "int[]", ()),
    ],
    results=[
        Operand("loss", Trait.DIFFERENTIABLE),
        *(Operand(f"early_{name}", 0) for name in ("hidden", "weight", "bias")),
    ],
)


class LinearCrossEntropy(Operator):
    """A mean or a sum has its gradients computed `early`, while the logits are at hand, and the
    backward pass only scales them. Otherwise that pass computes the logits again."""

    def fake_results(self, tensors: Items, options: Items) -> Items:
        hidden, (_, reduction, dtype, early) = tensors[0], options
        shapes = [hidden.shape[:1] if reduction == "none" else ()]
        shapes += [tensors[i].shape if i in early else (0,) for i in range(3)]
        return tuple(hidden.new_empty(shape, dtype=accumulator_dtype(dtype)) for shape in shapes)

    def fake_gradient(self, tensors: Items, index: int) -> Tensor:
        return tensors[index].new_empty(tensors[index].shape)

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        return [index for index, need in enumerate(needed) if need]

    def run_forward(self, tensors: Items, options: Items, count: int) -> Items:
        early = options[-1] if count > 1 else ()
        loss, *residuals = self.run_recorded(tensors, (*options[:-1], early), count)
        return loss, *(loss.new_empty(0) if x is None else x for x in residuals[: count - 1])

    def run_recorded(self, tensors: Items, options: Items, count: int) -> Items:
        if OPEN:
            count_call(self.name)
        ignore_index, reduction, dtype, early = options
        head = Head(tensors, ignore_index, dtype)
        gradients = head.new_gradients(early)
        share = head.share() if reduction == "mean" else None
        loss = head.run(share, gradients)
        if reduction != "none":
            loss = loss.sum() if share is None else loss.sum().mul_(share)
        return loss, *gradients

    def run_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        ignore_index, reduction, dtype, early = options
        (scale,) = upstream
        if set(selected) <= set(early):
            sums = tuple(results[1 + i] * scale if i in selected else None for i in range(3))
        else:
            head = Head(tensors, ignore_index, dtype)
            sums = head.new_gradients(selected)
            head.run(scale * head.share() if reduction == "mean" else scale, sums)
        return self._rounded(tensors, sums)

    def run_plain_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        """Hands the early gradients over, since a copy of the weight's would double the memory."""
        if keeps_graph() or not set(selected) <= set(options[-1]):
            return self.run_backward(tensors, options, results, upstream, selected)
        (scale,) = upstream
        sums = tuple(results[1 + i] if i in selected else None for i in range(3))
        if not (scale.is_cpu and scale.item() == 1):
            for i in selected:
                results[1 + i].mul_(scale)
        return self._rounded(tensors, sums)

    @staticmethod
    def _rounded(tensors: Items, sums: Items) -> Items:
        return *(None if x is None else cast(x, tensors[i].dtype) for i, x in enumerate(sums)), None


_linear_cross_entropy = LinearCrossEntropy("linear_cross_entropy", schema=_SCHEMA)


def _refusal(name: str, expectation: str, got: object) -> str:
    return f"linear_cross_entropy: {name} must {expectation}, got {got}"


def _check_layout(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    tensors = {"hidden": hidden, "weight": weight, "targets": targets}
    for name, x in (tensors if bias is None else tensors | {"bias": bias}).items():
        require_tensors("linear_cross_entropy", **{name: x})
        if x.device != hidden.device:
            raise ValueError(_refusal(name, f"be on {hidden.device}", x.device))
    if hidden.ndim == 0:
        raise ValueError(_refusal("hidden", "have shape [..., C]", "a scalar"))
    *rows, width = hidden.shape
    if weight.ndim != 2 or weight.shape[1] != width or weight.shape[0] == 0:
        raise ValueError(_refusal("weight", f"have shape [V > 0, C={width}]", list(weight.shape)))
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(_refusal("bias", f"have shape [V={weight.shape[0]}]", list(bias.shape)))
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(_refusal("targets", f"have shape {rows}", list(targets.shape)))
    if targets.dtype not in (torch.int64, torch.int32):
        raise ValueError(_refusal("targets", "be int32 or int64", targets.dtype))


def _common_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype in which `linear` would multiply them."""
    device = device_kind(hidden)
    lowered = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    dtype = hidden.dtype if lowered is None or hidden.dtype is torch.float64 else lowered
    for name, x in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if x is None:
            continue
        if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise ValueError(_refusal(name, "be a float of 16, 32 or 64 bits", x.dtype))
        if x.dtype is not dtype and (lowered is not dtype or x.dtype is torch.float64):
            raise ValueError(_refusal(name, f"be {dtype}, as hidden is", x.dtype))
    return dtype


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets)`, a few rows of logits at a time.

    Args:
        hidden: [..., C].
        weight: [V, C].
        targets: integers [...], each a class or `ignore_index`.
        bias: [V]; -inf rules a class out.
        ignore_index: marks the rows that have no loss. They may hold anything, and get no gradient.
        reduction: "mean" is over the rows that count, and 0 if there are none.

    Returns:
        A scalar, or [...] for "none", in float32, or in float64 for float64 inputs.
    """
    _check_layout(hidden, weight, targets, bias)
    if reduction not in _REDUCTIONS:
        raise ValueError(_refusal("reduction", f"be one of {_REDUCTIONS}", repr(reduction)))
    if not isinstance(ignore_index, int) or not -(2**63) <= ignore_index < 2**63:
        raise TypeError(_refusal("ignore_index", "be a 64-bit integer", repr(ignore_index)))
    dtype = _common_dtype(hidden, weight, bias)
    early = []
    if reduction != "none" and torch.is_grad_enabled():
        early = [
            i for i, x in enumerate((hidden, weight, bias)) if x is not None and x.requires_grad
        ]
    if hidden.ndim == 2:
        tensors = (hidden, weight, bias, targets)
    else:
        tensors = (
            hidden.reshape(targets.numel(), weight.shape[1]),
            weight,
            bias,
            targets.flatten(),
        )
    loss = _linear_cross_entropy.apply(tensors, (ignore_index, reduction, dtype, early), 1)[0]
    # The graph holds the op's result, and callers change their loss in place.
    return (loss.view(targets.shape) if reduction == "none" else loss).clone()
