"""Turns an op's schema into a PyTorch operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..derivative import missing
from ..schema import Bound, Items, Schema, Signature, Trait
from . import autograd, batching, fake, flops, tangents
from .adapters import adapter_for
from .checks import require_one_device, require_tensor
from .internals import has_tangents, is_autocasting, is_dual, is_observed, with_dual_level
from .reporting import OPEN, count_call
from .tensors import accumulator_dtype, autocast, cast, draw_seed

_LIBRARY = torch.library.Library("attentiongrid", "DEF")
# The strides of a result follow those of an input, so a compiler must not change them.
_TAGS = (torch.Tag.needs_exact_strides,)


class Operator(Signature):
    """Registers `torch.ops.attentiongrid.NAME`, `NAME_backward` and `NAME_tangent` with autograd,
    fake tensors and vmap, and calls them.

    Args:
        lowered: the tensors that autocast converts, as it does those of a matrix product.
    """

    def __init__(
        self, name: str, lowered: Sequence[str] = (), schema: Schema | None = None
    ) -> None:
        super().__init__(name, schema)
        self._lowered = tuple(map(self.tensor_names.index, lowered))
        self._widened = self.inputs_with(Trait.WIDENED)
        self._or_alike = self.inputs_with(Trait.OR_ALIKE)
        learned = self.inputs_with(Trait.DIFFERENTIABLE)
        self._constant = tuple(i for i in range(len(self.tensor_names)) if i not in learned)
        self._seed = self.tensor_names.index("seed") if "seed" in self.tensor_names else None
        self._dropout = None if self._seed is None else self.option_names.index("dropout")
        self.record = autograd.differentiable(self).apply
        self._record_later = partial(partial, self.record)

        arguments = [
            f"Tensor{f'(a{i}!)' if self.has(i, Trait.WRITTEN) else ''}"
            f"{'?' if self.has(i, Trait.OPTIONAL) else ''} {name}"
            for i, name in enumerate(self.tensor_names)
        ]
        arguments.append("Tensor[] more")
        arguments += [f"{kind}{'?' * (x is None)} {name}" for name, kind, x in self.schema.options]
        self._register(arguments)

    def __call__(self, count: int = 1, /, **arguments: Any) -> Sequence[Tensor]:
        """At least the first `count` results. What is left out has the schema's default."""
        return self.call(self.bind(**arguments), count)

    def call(self, bound: Bound, count: int = 1) -> Sequence[Tensor]:
        """The same for the result of `bind`, which saves passing the keywords on."""
        tensors, options = bound
        # Most calls need no preparation, which C++ can tell in a fraction of the time.
        if not (is_observed() or is_autocasting() or OPEN):
            results = self.native.try_forward(tensors, options, count, self.record, False)
            if results is not None:
                return results
        return self.apply(self.prepare(bound), options, count)

    def prepare(self, bound: Bound) -> Items:
        """The tensors in the dtypes that the op takes, with a seed for dropout."""
        tensors, options = bound
        if is_autocasting():
            tensors = tuple(autocast(x) if i in self._lowered else x for i, x in enumerate(tensors))
        if self._dropout is not None:
            dropout = options[self._dropout]
            if not (isinstance(dropout, (float, int)) and dropout == 0):
                tensors = self._with_seed(tensors)
        for index in self._widened:
            if tensors[index] is not None:
                return self._widen(tensors)
        return tensors

    def apply(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
        """The dispatcher costs more than a small call's arithmetic, so plain tensors bypass it."""
        if not is_observed():
            # The node comes after the count: a checkpoint ends its recomputation by raising there.
            found = self.native.try_forward(tensors, options, count, self._record_later, True)
            if found is not None:
                if OPEN:
                    count_call(self.name)
                return found() if callable(found) else found
        return self.check_and_dispatch(tensors, options, count)

    def check_and_dispatch(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
        flops.announce(self)
        if (adapter := adapter_for(self, tensors)) is not None:
            return adapter(self, tensors, options, count)
        self._require_operands(tensors)
        if self.differentiable_count and torch.is_grad_enabled():
            self.require_constants(tensors)
        return self.dispatch(tensors, options, count)

    def dispatch(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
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
        selected = self.select_gradients(needed)
        # The results are plain if the inputs are.
        if not (is_observed() or torch.is_grad_enabled()) and _native.are_plain(tensors + upstream):
            return self.run_plain_backward(tensors, options, results, upstream, selected)
        found = self.backward_op(*results, *upstream, selected, *self.pack(tensors, options))
        return tuple(map(dict(zip(selected, found, strict=True)).get, range(len(tensors))))

    # An op that is not written in C++ replaces `apply` and the next five.

    def run_forward(self, tensors: Items, options: Items, count: int) -> Items:
        if OPEN:
            count_call(self.name)
        return self.native.forward(tensors, options, count, False)

    def run_backward(
        self, tensors: Items, options: Items, results: Items, upstream: Items, selected: list[int]
    ) -> Items:
        if OPEN:
            count_call(f"{self.name}_backward")
        return self.native.backward(tensors, options, results, upstream, selected)

    run_plain_backward = run_backward
    """Past the dispatcher, where a gradient may reuse the memory of a result."""

    fake_results = fake.results
    fake_gradient = fake.gradient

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
        end = self.result_count + self.differentiable_count
        results, upstream = arguments[: self.result_count], arguments[self.result_count : end]
        return *self.unpack(arguments[end + 1 :]), results, upstream, arguments[end]

    def _with_seed(self, tensors: Items) -> Items:
        seed = draw_seed(self._first(tensors[0]).device)
        return tuple(seed if index == self._seed else x for index, x in enumerate(tensors))

    def _first(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor):  # Its layout is checked later.
            require_tensor(self.caller, self.tensor_names[0], x)
        return x

    def _widen(self, tensors: Items) -> Items:
        dtype, items = self._first(tensors[0]).dtype, list(tensors)
        for index in self._widened:
            x = tensors[index]
            if x is not None and not (index in self._or_alike and getattr(x, "dtype", 0) is dtype):
                items[index] = cast(x, accumulator_dtype(dtype))
        return tuple(items)

    def _require_operands(self, tensors: Items) -> None:
        """Refuses what PyTorch's dispatcher would refuse in its own words."""
        names = tuple(self.name_of(index) for index in range(len(tensors)))
        for index, x in enumerate(tensors):
            if x is not None or not self.has(index, Trait.OPTIONAL):
                require_tensor(self.caller, names[index], x)
        require_one_device(self.caller, names, tensors)

    def require_constants(self, tensors: Items) -> None:
        for index in self._constant:
            if tensors[index] is not None and tensors[index].requires_grad:
                raise ValueError(
                    f"{self.caller}: {self.tensor_names[index]} must be constant, "
                    "got a tensor that requires a gradient (detach it)"
                )

    def _fake_forward(self, tensors: Items, options: Items, count: int) -> Items:
        self._require_operands(tensors)
        return self.fake_results(tensors, options)

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        tensors, *_, selected = self.unpack_backward(arguments)
        return [self.fake_gradient(tensors, index) for index in selected]

    def _forward_kernel(self, run: Callable[..., Items], *arguments: Any) -> list[Tensor]:
        return list(run(*self.unpack(arguments[:-1]), arguments[-1])[: arguments[-1]])

    def _backward_kernel(self, *arguments: Any) -> list[Tensor]:
        unpacked = self.unpack_backward(arguments)
        gradients = self.run_backward(*unpacked)
        return [gradients[index] for index in unpacked[-1]]

    def _register(self, arguments: list[str]) -> None:
        self.forward_op = _define(
            self.name,
            [*arguments, "int count"],
            kernel=partial(self._forward_kernel, self.run_forward),
            fake=partial(self._forward_kernel, self._fake_forward),
            derivative=partial(autograd.record_forward, self),
            vmap=partial(batching.map_forward, self),
        )
        if not self.differentiable_count:
            return
        results = [f"Tensor? saved_{x.name}" for x in self.schema.results]
        upstream = [f"Tensor? grad_{x.name}" for x in self.schema.results]
        self.backward_op = _define(
            f"{self.name}_backward",
            [*results, *upstream[: self.differentiable_count], "int[] selected", *arguments],
            kernel=self._backward_kernel,
            fake=self._fake_backward,
            derivative=partial(autograd.record_backward, self),
            vmap=partial(batching.map_backward, self),
        )
        if not self.schema.has_tangent:
            return
        self.tangent_op = _define(
            f"{self.name}_tangent",
            [*tangents.ARGUMENTS, *arguments],
            kernel=partial(tangents.run, self),
            fake=partial(tangents.allocate, self),
            derivative=partial(autograd.record_tangent, self),
            vmap=partial(batching.map_tangent, self),
        )


class InPlaceOperator(Operator):
    """For a schema that writes to inputs. It always returns all results, and has no gradient."""

    def check_and_dispatch(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
            raise ValueError(
                f"{self.caller}: has no gradient, so it must run under torch.no_grad(), "
                "got a tensor that requires one"
            )
        if has_tangents() and any(map(is_dual, tensors)):
            raise missing(self.caller)
        return super().check_and_dispatch(tensors, options, self.result_count)

    def dispatch(self, tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
        return self.forward_op(*self.pack(tensors, options))

    def _register(self, arguments: list[str]) -> None:
        written, count = self.inputs_with(Trait.WRITTEN), self.result_count
        self.forward_op = torch.library.custom_op(
            f"attentiongrid::{self.name}",
            lambda *packed: self.run_forward(*self.unpack(packed), count),
            mutates_args=[self.tensor_names[index] for index in written],
            schema=f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * count)})",
            tags=_TAGS,
        )
        self.forward_op.register_fake(lambda *x: self._fake_forward(*self.unpack(x), count))


def _define(name: str, arguments: list[str], **rules: Callable[..., Any]) -> Any:
    tags = (torch.Tag.pt2_compliant_tag, *_TAGS)
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> Tensor[]", tags=tags)
    op = getattr(torch.ops.attentiongrid, name).default
    _LIBRARY.impl(name, rules["kernel"], "CPU")
    _LIBRARY.impl(name, rules["kernel"], "CUDA")
    _LIBRARY.impl(name, with_dual_level(rules["derivative"]), "Autograd", with_keyset=True)
    _LIBRARY.impl(name, partial(batching.map_batched_gradients, rules["vmap"]), "Batched")
    torch.library.register_fake(op, rules["fake"], lib=_LIBRARY)
    torch.library.register_vmap(op, rules["vmap"], lib=_LIBRARY)
    return op
