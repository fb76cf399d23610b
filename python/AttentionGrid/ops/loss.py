"""The cross entropy of a linear head, without all of its logits."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _native
from ..checks import check_head_shapes, check_loss_options, loss_refusal
from ..schema import Operand, Schema, Trait
from .checks import require_tensor
from .chunked_head import Head
from .internals import is_autocasting, is_observed, keeps_graph, set_grad_enabled
from .operator import Operator
from .reporting import OPEN, count_call
from .tensors import FLOATS, Items, accumulator_dtype, cast, device_kind

_SCHEMA = Schema(
    inputs=[
        Operand("hidden", Trait.DIFFERENTIABLE),
        Operand("weight", Trait.DIFFERENTIABLE),
        Operand("bias", Trait.DIFFERENTIABLE | Trait.OPTIONAL),
        Operand("targets", Trait.OPTIONAL),
        Operand("class_weight", Trait.OPTIONAL),
    ],
    options=[
        ("ignore_index", "int", -100),
        ("label_smoothing", "float", 0.0),
        ("softcap", "float", None),
        ("reduction", "str", "mean"),
        ("dtype", "ScalarType", torch.float32),
        ("early", "int[]", ()),
    ],
    results=[
        Operand("loss", Trait.DIFFERENTIABLE | Trait.UNSAVED),
        *(Operand(f"early_{name}", 0) for name in ("hidden", "weight", "bias")),
    ],
)


class LinearCrossEntropy(Operator):
    """A mean or a sum has its gradients computed `early`, while the logits are at hand, and the
    backward pass only scales them. Otherwise that pass computes the logits again."""

    def fake_results(self, tensors: Items, options: Items) -> Items:
        hidden, (*_, reduction, dtype, early) = tensors[0], options
        shapes = [hidden.shape[:1] if reduction == "none" else ()]
        shapes += [tensors[i].shape if i in early else (0,) for i in range(3)]
        return tuple(hidden.new_empty(shape, dtype=accumulator_dtype(dtype)) for shape in shapes)

    def fake_gradient(self, tensors: Items, index: int) -> Tensor:
        return tensors[index].new_empty(tensors[index].shape)

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        return [index for index, need in enumerate(needed) if need]

    def apply(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
        if is_observed() or not _native.are_plain(tensors):
            return self.check_and_dispatch(tensors, options, count)
        records = torch.is_grad_enabled() and bool(options[-1] or _learned(tensors))
        if not records:
            return self._loss_and_gradients(tensors, options)
        self.require_constants(tensors)
        set_grad_enabled(False)
        try:
            results = self._loss_and_gradients(tensors, options)
        finally:
            set_grad_enabled(True)
        return self.record((results, options, count), *tensors)

    def run_forward(self, tensors: Items, options: Items, count: int) -> Items:
        early = options[-1] if count > 1 else ()
        loss, *residuals = self._loss_and_gradients(tensors, (*options[:-1], early))
        sums = (loss.new_empty(0) if x is None else cast(x, loss.dtype) for x in residuals)
        return loss, *islice(sums, count - 1)

    def _loss_and_gradients(self, tensors: Items, options: Items) -> Items:
        if OPEN:
            count_call(self.name)
        reduction, dtype, early = options[3:]
        head = Head(tensors, options[:3], dtype, early)
        share = head.share() if reduction == "mean" else None
        loss = head.run(share)
        if reduction != "none":
            loss = loss.sum() if share is None else loss.sum().mul_(share)
        return loss, *head.gradients

    def run_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        reduction, dtype, early = options[3:]
        (scale,) = upstream
        if set(selected) <= set(early):
            return self._rounded(tensors, {i: results[1 + i] * scale for i in selected}, selected)
        head = Head(tensors, options[:3], dtype, selected)
        head.run(scale * head.share() if reduction == "mean" else scale)
        return self._rounded(tensors, head.gradients, selected)

    def run_plain_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        """Hands the early gradients over, since a copy of the weight's would double the memory."""
        if keeps_graph() or selected != options[-1]:
            return self.run_backward(tensors, options, results, upstream, selected)
        (scale,) = upstream
        if not (scale.is_cpu and scale.item() == 1):
            for i in selected:
                results[1 + i].mul_(scale)
        return self._rounded(tensors, results[1:], selected)

    @staticmethod
    def _rounded(tensors: Items, sums: Any, selected: list[int]) -> Items:
        rounded = [None] * len(tensors)
        for i in selected:
            rounded[i] = cast(sums[i], tensors[i].dtype)
        return tuple(rounded)


_linear_cross_entropy = LinearCrossEntropy("linear_cross_entropy", schema=_SCHEMA)


def _learned(tensors: Items) -> list[int]:
    return [i for i, x in enumerate(tensors) if x is not None and x.requires_grad]


def _check_layout(tensors: Items) -> None:
    hidden, weight, bias, targets, class_weight = tensors
    for index, x in enumerate(tensors):
        name = _linear_cross_entropy.tensor_names[index]
        if x is not None or name not in ("bias", "class_weight"):
            require_tensor("linear_cross_entropy", name, x)
            if not (x.is_cpu and hidden.is_cpu) and x.device != hidden.device:
                raise ValueError(loss_refusal(name, f"be on {hidden.device}", x.device))
    check_head_shapes(hidden, weight, targets, bias, class_weight)
    if targets.dtype not in (torch.int64, torch.int32):
        raise ValueError(loss_refusal("targets", "be int32 or int64", targets.dtype))
    if class_weight is not None and not class_weight.is_floating_point():
        raise ValueError(loss_refusal("class_weight", "be floats", class_weight.dtype))


def _common_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype in which `linear` would multiply them."""
    dtype, lowered = hidden.dtype, None
    if is_autocasting() and torch.is_autocast_enabled(device := device_kind(hidden)):
        lowered = torch.get_autocast_dtype(device)
        dtype = dtype if dtype is torch.float64 else lowered
    for name, x in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if x is None:
            continue
        if (own := x.dtype) not in FLOATS:
            raise ValueError(loss_refusal(name, "be a float of 16, 32 or 64 bits", own))
        if own is not dtype and (lowered is not dtype or own is torch.float64):
            raise ValueError(loss_refusal(name, f"be {dtype}, as hidden is", own))
    return dtype


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Computes `cross_entropy(linear(hidden, weight, bias), targets)` without storing all logits.

    It works through a few rows of logits at a time. `hidden`, `weight` and `bias` get gradients.

    Args:
        hidden: The inputs of the head, `[..., C]`.
        weight: The head's weight, `[V, C]`.
        targets: The class of each row or `ignore_index`, `[...]` in int32 or int64.
        bias: The head's bias, `[V]`. A bias of -inf rules a class out.
        ignore_index: The target of rows that have no loss. They may hold anything, and get no
            gradient.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean is over the rows that count, and is 0 if
            there are none. With `class_weight` it divides by the sum of their targets' weights.
        label_smoothing: The share of each target that is spread evenly over all classes.
        class_weight: The weight of each class, `[V]`, which is `weight` in `F.cross_entropy`. It
            must not require a gradient.
        softcap: If given, each logit x, with its bias, becomes `softcap * tanh(x / softcap)`.

    Returns:
        A scalar, or with `"none"` the losses `[...]`, in float32, or in float64 for float64 inputs.

    Examples:
        >>> hidden, weight = torch.zeros(2, 5, 16), torch.randn(100, 16)
        >>> ag.linear_cross_entropy(hidden, weight, torch.randint(100, (2, 5)))  # log(100)
        tensor(4.6052)
    """
    tensors = hidden, weight, bias, targets, class_weight
    _check_layout(tensors)
    check_loss_options(ignore_index, reduction, label_smoothing, softcap)
    dtype = _common_dtype(hidden, weight, bias)
    early = _learned(tensors[:3]) if reduction != "none" and torch.is_grad_enabled() else []
    if hidden.ndim != 2:
        rows = hidden.reshape(targets.numel(), weight.shape[1])
        tensors = rows, weight, bias, targets.flatten(), class_weight
    softcap = None if softcap is None else float(softcap)
    options = ignore_index, float(label_smoothing), softcap, reduction, dtype, early
    loss = _linear_cross_entropy.apply(tensors, options, 1)[0]
    return loss.view(targets.shape) if reduction == "none" else loss
