"""An op's arguments and results, as src/ops/schemas describes them, for either framework."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from . import _native
from .patterns import Pattern

Items: TypeAlias = tuple[Any, ...]
Bound: TypeAlias = tuple[Items, Items]
"""The tensors and the options of a call, each in the schema's order."""


class Trait:
    """The bits of `traits`, as in C++."""

    OPTIONAL, WIDENED, OR_ALIKE, UNSAVED, DIFFERENTIABLE, WRITTEN = (1 << bit for bit in range(6))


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


def _binder(caller: str, schema: Schema) -> Callable[..., Bound]:
    """A function with a keyword parameter for each argument of the schema.

    Its source is generated, as that of a dataclass's constructor is. Python's own matching of
    keywords is several times faster than any code on dictionaries, and compilers can trace it.
    """
    tensors = "".join(f"{x.name}, " for x in schema.inputs)
    options = "".join(f"{name}, " for name, _, _ in schema.options)
    defaults = {x.name: None for x in schema.inputs} | {name: x for name, _, x in schema.options}
    lines = [
        f"def bind(*, {tensors}{options}more, **unknown):",
        "    if unknown: _refuse_keyword(_caller, unknown)",
        f"    return ({tensors}) + more, ({options})",
    ]
    if "pattern" in defaults:
        defaults["pattern"] = None
        lines.insert(2, "    if pattern is None: pattern = ()")
        lines.insert(3, "    else: pattern, more = _split_pattern(_caller, pattern)")
    scope: dict[str, Any] = {"_refuse_keyword": _refuse_keyword, "_split_pattern": _split_pattern}
    scope["_caller"] = caller
    exec("\n".join(lines), scope)
    scope["bind"].__kwdefaults__ = defaults | {"more": ()}
    return scope["bind"]


def _refuse_keyword(caller: str, unknown: dict[str, Any]) -> None:
    raise TypeError(f"{caller}: got an unexpected keyword argument {[*unknown][-1]!r}")


def _split_pattern(caller: str, pattern: Any) -> tuple[Items, Items]:
    if not isinstance(pattern, Pattern):
        hint = " (patterns.from_mask takes a tensor)" if hasattr(pattern, "shape") else ""
        raise TypeError(
            f"{caller}: pattern must come from AttentionGrid.patterns, "
            f"got {type(pattern).__name__}{hint}"
        )
    return pattern.codes, pattern.tensors


class Signature:
    """The names and traits of an op's arguments.

    Attributes:
        bind: takes a call's arguments by keyword and returns them as a `Bound`. What is left out
            has the schema's default. The further tensors come from `pattern`, or as `more`.
    """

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
        self.bind = _binder(name, schema)

    def called(self, caller: str, /, **names: str) -> Self:
        """The same op, whose errors name `caller`, and `outer` for each `inner="outer"`."""
        other = copy.copy(self)
        other.caller, other.native = caller, _native.Op(self.name, caller, names)
        other.bind = _binder(caller, self.schema)
        other.tensor_names = tuple(names.get(x, x) for x in self.tensor_names)
        other.option_names = tuple(names.get(x, x) for x in self.option_names)
        return other

    def named(self, tensors: Items, options: Items) -> dict[str, Any]:
        """A bound call's declared inputs and its options, under their names in the schema."""
        inputs = zip((x.name for x in self.schema.inputs), tensors, strict=False)
        return dict(inputs) | dict(zip((x[0] for x in self.schema.options), options, strict=False))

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
