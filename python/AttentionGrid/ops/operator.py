"""Turns a pair of C++ functions, forward and backward, into a PyTorch operator."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from .. import _native
from . import autograd, batching
from .tensors import Items, empty_like

_LIBRARY = torch.library.Library("attentiongrid", "DEF")


def _is_observed() -> bool:
    """Whether a compiler, tracer, transform, mode or profiler needs to see each operator."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


class Operator:
    """A subclass declares one op. Its only instance registers `torch.ops.attentiongrid.NAME` and
    `NAME_backward` with autograd, fake tensors and vmap, and calls them.

    An op takes a tuple of tensors and a tuple of options. The tensors are the declared ones,
    followed by any number more that each have a leading batch axis.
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
        self._function = autograd.differentiable(self)

        arguments = [f"Tensor {name}" for name in self.required]
        arguments += [f"Tensor? {name}" for name in self.optional]
        arguments += ["Tensor[] more", *self.options]
        self.forward_op = self._define(
            self.name,
            [*arguments, "int count"],
            kernel=partial(self._forward_kernel, self.run_forward),
            fake=partial(self._forward_kernel, self.allocate),
            derivative=partial(autograd.record_forward, self, self._function),
            vmap=partial(batching.map_forward, self),
        )
        if not self.results:
            return
        results = [f"Tensor {name}" for name in self.results + self.residuals]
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
        if not _is_observed():
            requires_grad = _native.plain_requires_grad(tensors, self._required_count)
            if requires_grad and self.results and torch.is_grad_enabled():
                return self._function.apply(self.run_forward, options, count, *tensors)
            if requires_grad is not None:
                return self.run_forward(tensors, options, count)
        for name, x in zip(self.required, tensors, strict=False):
            if not isinstance(x, Tensor):
                raise TypeError(f"{self.name}: {name} must be a tensor, got {type(x).__name__}")
        return self.forward_op(*self.pack(tensors, options), count)

    def gradients(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        """An item for each tensor: its gradient if it is selected, and else None."""
        if (
            _is_observed()
            or torch.is_grad_enabled()
            or _native.plain_requires_grad(tensors + results + upstream, 0) is None
        ):
            found = self.backward_op(*results, *upstream, selected, *self.pack(tensors, options))
            return tuple(map(dict(zip(selected, found, strict=True)).get, range(len(tensors))))
        return self.run_plain_backward(tensors, options, results, upstream, selected)

    def run_forward(self, tensors: Items, options: Items, count: int) -> Items:
        results = self.allocate(tensors, options, count)
        self._forward(tensors, options, results)
        return results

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
        return (*tensors[:declared], list(tensors[declared:]), *options)

    def unpack(self, arguments: Items) -> tuple[Items, Items]:
        """The inverse of `pack`."""
        declared = len(self.tensor_names)
        return (*arguments[:declared], *arguments[declared]), arguments[declared + 1 :]

    def unpack_backward(self, arguments: Items) -> tuple[Items, Items, Items, Items, list[int]]:
        """The arguments of `gradients`, from those of `backward_op`."""
        end = self.result_count + len(self.results)
        results, upstream = arguments[: self.result_count], arguments[self.result_count : end]
        return *self.unpack(arguments[end + 1 :]), results, upstream, arguments[end]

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
