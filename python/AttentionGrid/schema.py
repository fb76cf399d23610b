"""An op's arguments and results, as src/ops/schemas describes them, for either framework."""

import copy
from collections.abc import Sequence
from enum import IntFlag
from typing import Any, NamedTuple, Self, TypeAlias

from . import _native
from .patterns import Pattern

Items: TypeAlias = tuple[Any, ...]
Trait = IntFlag("Trait", "OPTIONAL WIDENED OR_ALIKE UNSAVED DIFFERENTIABLE WRITTEN")
"""As in C++."""


class Operand(NamedTuple):
    name: str
    traits: int
    batch_rank: int = 0
    """The rank at which its first axis is the batch; 0 if it has none."""


class Schema(NamedTuple):
    inputs: Sequence[Operand]
    options: Sequence[tuple[str, str, Any]]
    """The name, the type in PyTorch's words and the default, which is None if the value may be."""
    results: Sequence[Operand]
    more: Operand = Operand("each further tensor", 0)
    """Any number of further inputs, such as those of a pattern."""
    has_backward: bool = True
    has_tangent: bool = False
    """Whether it has forward-mode and second derivatives."""
    is_linear: bool = False


class Signature:
    """Puts a call's arguments in the schema's order: a tuple of tensors and one of options."""

    def __init__(self, name: str, schema: Schema | None = None) -> None:
        """Only an op that is not written in C++ brings its own `schema`."""
        self.name = self.caller = name
        if schema is None:
            self.native = _native.Op(name, name, {})
            inputs, options, results, more, *rest = self.native.signature()
            inputs, results = ([Operand(*x) for x in group] for group in (inputs, results))
            schema = Schema(inputs, options, results, Operand(*more), *rest)
        self.schema = schema
        self.tensor_names = tuple(x.name for x in schema.inputs)
        self.option_names = tuple(name for name, _, _ in schema.options)
        self.required_count = len(schema.inputs) - len(self.inputs_with(Trait.OPTIONAL))
        self.result_count = len(schema.results)
        self.differentiable_count = sum(x.traits & Trait.DIFFERENTIABLE > 0 for x in schema.results)
        self._more_name = schema.more.name
        self._defaults: dict[str, Any] = dict.fromkeys(self.tensor_names) | {"more": ()}
        self._defaults |= {name: None if name == "pattern" else x for name, _, x in schema.options}

    def called(self, caller: str, /, **names: str) -> Self:
        """The same op, whose errors name `caller`, and `outer` for each `inner="outer"`."""
        other = copy.copy(self)
        other.caller, other.native = caller, _native.Op(self.name, caller, names)
        other.tensor_names = tuple(names.get(x, x) for x in self.tensor_names)
        other.option_names = tuple(names.get(x, x) for x in self.option_names)
        return other

    def bind(self, arguments: dict[str, Any]) -> tuple[Items, Items]:
        """The further tensors come from `pattern`, or as `more`."""
        values = self._defaults | arguments
        if len(values) > len(self._defaults):
            raise TypeError(f"{self.caller}: got an unexpected keyword argument {[*values][-1]!r}")
        pattern = values.get("pattern", self)
        if pattern is None:
            values["pattern"] = ()
        elif isinstance(pattern, Pattern):
            values["pattern"], values["more"] = pattern.codes, pattern.tensors
        elif pattern is not self:
            hint = " (patterns.from_mask takes a tensor)" if hasattr(pattern, "shape") else ""
            raise TypeError(
                f"{self.caller}: pattern must come from AttentionGrid.patterns, "
                f"got {type(pattern).__name__}{hint}"
            )
        items, count = tuple(values.values()), len(self.tensor_names)
        return items[:count] + items[count], items[count + 1 :]

    def name_of(self, index: int) -> str:
        return self.tensor_names[index] if index < len(self.tensor_names) else self._more_name

    def has(self, index: int, trait: int) -> bool:
        inputs = self.schema.inputs
        return (inputs[index] if index < len(inputs) else self.schema.more).traits & trait > 0

    def inputs_with(self, trait: int) -> tuple[int, ...]:
        return tuple(index for index in range(len(self.schema.inputs)) if self.has(index, trait))

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        """Which tensors get a gradient from the backward function, given which need one."""
        return [
            index
            for index, need in enumerate(needed)
            if self.has(index, Trait.DIFFERENTIABLE)
            and (need or not self.has(index, Trait.OPTIONAL))
        ]
