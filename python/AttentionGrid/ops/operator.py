"""Turns a pair of C++ functions, forward and backward, into a PyTorch operator."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _native
from . import autograd, batching
from .checks import name_bad_input, require_one_device, require_operands
from .internals import is_observed
from .tensors import Items, empty_like

_LIBRARY = torch.library.Library("attentiongrid", "DEF")


class Operator:
    """A subclass declares one op. Its only instance registers `torch.ops.attentiongrid.NAME` and
    `NAME_backward` with autograd, fake tensors and vmap, and calls them.

    An op takes a tuple of tensors and a tuple of options. The tensors are the declared ones,
    followed by any number more that each have a leading batch axis. A call may stop short of the
    last optional ones.
    """

    name: ClassVar[str]
    """Also the name of the C++ function in `_native`, unless the `run_` methods are replaced."""
    required: ClassVar[tuple[str, ...]]
    """The first tensors. The backward function always computes their gradients."""
    optional: ClassVar[tuple[str, ...]] = ()
    """The next tensors, which may be None."""
    options: ClassVar[tuple[str, ...]] = ()
    """The other arguments, each as in a schema: "float? scale"."""
    results: ClassVar[tuple[str, ...]] = ()
    """The differentiable results. An op with none has no backward function."""
    residuals: ClassVar[tuple[str, ...]] = ()
    """Further results, which get no gradient. All results have a leading batch axis."""
    batch_ranks: ClassVar[Mapping[str, int]]
    """For vmap: the rank at which a tensor's first axis is the batch, if it has such an axis."""

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        """Uninitialised results and residuals: at least the first `count` of them."""
        raise NotImplementedError

    def allocate_gradient(self, tensors: Items, index: int) -> Tensor:
        """An uninitialised gradient for `tensors[index]`."""
        return empty_like(tensors[index])

    def saved_inputs(self, tensors: Items, results: Items) -> Items:
        """What the backward function gets for `tensors`."""
        return tensors

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        """Which tensors get a gradient from the backward function, given which need one."""
        always = len(self.required)
        return [index for index, need in enumerate(needed) if need or index < always]

    def __init__(self) -> None:
        self.tensor_names = self.required + self.optional
        self.result_count = len(self.results + self.residuals)
        self._required_count = len(self.required)
        self._forward: Any = getattr(_native, self.name, None)
        self._selections: dict[tuple[bool, ...], list[int]] = {}
        self._function = autograd.differentiable(self)
        self._record = partial(self._function.apply, self.run_recorded)

        arguments = [f"Tensor {name}" for name in self.required]
        arguments += [f"Tensor? {name}" for name in self.optional]
        arguments += ["Tensor[] more", *self.options]
        self.forward_op = self._define(
            self.name,
            [*arguments, "int count"],
            kernel=partial(self._forward_kernel, self.run_forward),
            fake=partial(self._forward_kernel, self._allocate_only),
            derivative=partial(autograd.record_forward, self, self._function),
            vmap=partial(batching.map_forward, self),
        )
        if not self.results:
            return
        results = [f"Tensor? {name}" for name in self.results + self.residuals]
        upstream = [f"Tensor? grad_{name}" for name in self.results]
        self._backward: Any = getattr(_native, f"{self.name}_backward", None)
        self.backward_op = self._define(
            f"{self.name}_backward",
            [*results, *upstream, "int[] selected", *arguments],
            kernel=partial(self._backward_kernel, self.run_backward),
            fake=partial(self._backward_kernel, self._allocate_gradients),
            derivative=partial(autograd.record_backward, self),
            vmap=partial(batching.map_backward, self),
        )

    def __call__(self, tensors: Items, options: Items, count: int = 1) -> Sequence[Tensor]:
        """At least the first `count` results.

        The dispatcher costs more than a small call's arithmetic, so plain tensors bypass it.
        """
        if not is_observed():
            requires_grad = _native.plain_requires_grad(tensors, self._required_count)
            if requires_grad and self.results and torch.is_grad_enabled():
                return self._record(options, count, *tensors)
            if requires_grad is not None:
                return self.run_forward(tensors, options, count)
        require_operands(self.name, self.tensor_names, self._required_count, tensors)
        return self.forward_op(*self.pack(tensors, options), count)

    def gradients(
        self,
        tensors: Items,
        options: Items,
        results: Items,
        upstream: Items,
        needed: tuple[bool, ...],
    ) -> Items:
        """An item for each tensor: its gradient if it is selected, and else None."""
        selected = self._selections.get(needed) or self._select(needed)
        if (
            is_observed()
            or torch.is_grad_enabled()
            # The results are plain if the inputs are.
            or _native.plain_requires_grad(tensors + upstream, 0) is None
        ):
            found = self.backward_op(*results, *upstream, selected, *self.pack(tensors, options))
            return tuple(map(dict(zip(selected, found, strict=True)).get, range(len(tensors))))
        return self.run_plain_backward(tensors, options, results, upstream, selected)

    def run_forward(self, tensors: Items, options: Items, count: int) -> Items:
        try:
            results = self.allocate(tensors, options, count)
        except Exception:
            name_bad_input(self._forward, tensors, options)
            raise
        self._forward(tensors, options, results)
        return results

    def run_recorded(self, tensors: Items, options: Items, count: int) -> Items:
        """All results and residuals. Past the first `count`, an op may give None for those that its
        backward function does without."""
        return self.run_forward(tensors, options, self.result_count)

    def run_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        gradients = self._allocate_gradients(tensors, options, results, upstream, selected)
        self._backward(tensors, options, results, upstream, gradients)
        return gradients

    def run_plain_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        """`run_backward` past the dispatcher, where a gradient may reuse a residual's memory."""
        return self.run_backward(tensors, options, results, upstream, selected)

    def pack(self, tensors: Items, options: Items) -> Items:
        """The arguments that `forward_op` and `backward_op` have in common."""
        declared = len(self.tensor_names)
        absent = (None,) * (declared - len(tensors))
        return (*tensors[:declared], *absent, list(tensors[declared:]), *options)

    def unpack(self, arguments: Items) -> tuple[Items, Items]:
        """The inverse of `pack`."""
        declared = len(self.tensor_names)
        return (*arguments[:declared], *arguments[declared]), arguments[declared + 1 :]

    def unpack_backward(self, arguments: Items) -> tuple[Items, Items, Items, Items, list[int]]:
        """The arguments of `run_backward`, from those of `backward_op`."""
        end = self.result_count + len(self.results)
        results, upstream = arguments[: self.result_count], arguments[self.result_count : end]
        return *self.unpack(arguments[end + 1 :]), results, upstream, arguments[end]

    def _select(self, needed: tuple[bool, ...]) -> list[int]:
        selected = self.select_gradients(needed)
        if len(needed) <= len(self.tensor_names):  # So there are only so many to keep.
            self._selections[needed] = selected
        return selected

    def _allocate_only(self, tensors: Items, options: Items, count: int) -> Items:
        require_one_device(self.name, self.tensor_names, tensors)
        return self.allocate(tensors, options, count)

    def _allocate_gradients(self, tensors: Items, *rest: Any) -> Items:
        gradients: list[Tensor | None] = [None] * len(tensors)
        for index in rest[-1]:
            gradients[index] = self.allocate_gradient(tensors, index)
        return tuple(gradients)

    def _forward_kernel(self, run: Callable[..., Items], *arguments: Any) -> list[Tensor]:
        *packed, count = arguments
        return list(run(*self.unpack(tuple(packed)), count)[:count])

    def _backward_kernel(self, run: Callable[..., Items], *arguments: Any) -> list[Tensor]:
        unpacked = self.unpack_backward(arguments)
        gradients = run(*unpacked)
        return [gradients[index] for index in unpacked[-1]]

    @staticmethod
    def _define(name: str, arguments: list[str], **rules: Callable[..., Any]) -> Any:
        # The strides of a result follow those of an input, so a compiler must not change them.
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        _LIBRARY.define(f"{name}({', '.join(arguments)}) -> Tensor[]", tags=tags)
        op = getattr(torch.ops.attentiongrid, name).default
        _LIBRARY.impl(name, rules["kernel"], "CPU")
        _LIBRARY.impl(name, rules["kernel"], "CUDA")
        _LIBRARY.impl(name, rules["derivative"], "Autograd", with_keyset=True)
        torch.library.register_fake(op, rules["fake"], lib=_LIBRARY)
        torch.library.register_vmap(op, rules["vmap"], lib=_LIBRARY)
        return op
