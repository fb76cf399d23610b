"""What a model is beside its `state_dict`: its parts, settings, ties and frozen parameters."""

import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ..layers.multihead import MultiheadAttention
from ..layers.rotary import Rotary
from ..models.block import Residual
from ..models.blockwise import BlockwiseParallel
from .config import PACKAGE, describe, is_storable, library

TENSOR = {"tensor": True}
"""Stands for a setting that lies among the file's tensors."""

# Their own attributes describe the process, not the model.
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# Public, but they describe the present call or the present version's code.
_NO_SETTINGS = {
    nn.Module: "training",
    BlockwiseParallel: "cache",
    Residual: "keywords",
    nn.TransformerEncoder: "use_nested_tensor",
}
_ABSENT, _PLAIN = "not there", "a plain tensor of its own"


def uncompiled(module: Any) -> Any:
    """What `torch.compile` has wrapped, or `module` itself."""
    return getattr(module, "_orig_mod", module)


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each submodule under each of its names, which end in a dot."""
    yield prefix, (module := uncompiled(module))
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def _overrides(part: nn.Module) -> list[str]:
    return [x for x in vars(part) if inspect.isfunction(getattr(type(part), x, None))]


def _has_foreign_hooks(part: nn.Module) -> bool:
    forward = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    origins = {str(getattr(x, "__module__", "")).partition(".")[0] for x in forward}
    return bool(origins - {PACKAGE} or part._backward_hooks or part._backward_pre_hooks)


def _label(part: nn.Module) -> str:
    """Its class, and the code that was attached to it. Private classes may change their names.

    `swap_attention` does not change it, so a file opens in a model whether or not that is swapped.
    """
    kind = nn.MultiheadAttention if type(part) is MultiheadAttention else type(part)
    origin = kind.__module__.partition(".")[0]
    name = "layer" if origin == PACKAGE and kind not in library().values() else kind.__name__
    label = f"{origin}'s {name}" if origin in (PACKAGE, "torch") else f"your {name}"
    attached = ["hooks"] * _has_foreign_hooks(part) + [
        f"its own {x}" for x in sorted(_overrides(part))
    ]
    return f"{label} with {' and '.join(attached)}" if attached else label


def _attributes(part: nn.Module) -> dict[str, Any]:
    """The public ones that may be assigned, but for submodules and what `state_dict` holds."""
    found = dict(vars(part))
    for name, x in inspect.getmembers(type(part), lambda x: isinstance(x, property)):
        if x.fset is not None and hasattr(part, name):
            found[name] = getattr(part, name)
    found |= {x: y for x, y in part._modules.items() if y is None or type(y) is Rotary}
    found |= {x: y for x, y in part._buffers.items() if x in part._non_persistent_buffers_set}
    skipped = [x for kind, x in _NO_SETTINGS.items() if isinstance(part, kind)] + _overrides(part)
    return {x: y for x, y in found.items() if x[0] != "_" and x not in skipped}


def attributes(model: nn.Module) -> dict[str, Any]:
    """Those of every part, by their dotted names."""
    parts = [(prefix, x) for prefix, x in _walk(model) if not isinstance(x, _PARALLEL)]
    return {prefix + name: x for prefix, part in parts for name, x in _attributes(part).items()}


def weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, under each of their names."""
    return {
        prefix + name: x
        for prefix, part in _walk(model)
        for name, x in (part._parameters | part._buffers).items()
        if x is not None and name not in part._non_persistent_buffers_set
    }


def _shared(named: Iterable[tuple[str, object]]) -> list[list[str]]:
    names = defaultdict(list)
    for name, x in named:
        names[id(x)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _odd_tensors(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Labels for those with hooks, and for distinct tensors that overlap in memory."""
    labels = {}
    distinct = {id(x): name for name, x in reversed(tensors.items()) if is_storable(x)}
    for one, other in pairwise(sorted(distinct.values(), key=lambda x: tensors[x].data_ptr())):
        if tensors[one].data_ptr() + tensors[one].nbytes > tensors[other].data_ptr():
            labels[other] = f"a view of {one}"
    for name, x in tensors.items():
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            labels[name] = f"{labels.get(name, 'a tensor')} with hooks"
    return labels


def _comparable(value: Any) -> Any:
    """A value from `describe`, in a form in which a tuple equals a list and NaN equals itself."""
    return json.loads(
        json.dumps(value), object_hook=lambda x: x.get("tuple", x), parse_constant=str
    )


@dataclass
class Structure:
    """By dotted names, and as JSON holds it."""

    parts: dict[str, str] = field(default_factory=dict)
    """Labels for the code, which a file can recognise but not make."""
    settings: dict[str, Any] = field(default_factory=dict)
    shared_parts: list[list[str]] = field(default_factory=list)
    ties: list[list[str]] = field(default_factory=list)
    odd_tensors: dict[str, str] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module) -> "Structure":
        parts = {prefix[:-1]: x for prefix, x in _walk(model)}
        tensors = weights(model)
        settings = attributes(model).items()
        return cls(
            {name: _label(x) for name, x in parts.items()},
            {name: TENSOR if is_storable(x) else describe(x) for name, x in settings},
            _shared(parts.items()),
            _shared(tensors.items()),
            _odd_tensors(tensors),
            [name for name, x in tensors.items() if not x.requires_grad],
        )

    def differences(self, model: nn.Module) -> Iterator[tuple[str, str, str]]:
        """A name, with what the file and what the model have there.

        A setting or part of the library's that only one of them knows is no difference: it came or
        went with another version.
        """
        present = Structure.of(model)
        yield from self._other_settings(present, {x[:-1]: type(y) for x, y in _walk(model)})
        if not self.parts:
            return
        for name in self.parts | present.parts:
            one, other = (x._label_of(name) for x in (self, present))
            is_ours = present.parts.get(name.rpartition(".")[0], "").startswith(PACKAGE)
            if one != other and not (is_ours and _ABSENT in (one, other)):
                yield name or "the model", one, other
        saved, now = self._tensor_labels(), present._tensor_labels()
        for name in saved | now:
            if saved.get(name) != now.get(name):
                yield name, saved.get(name, _PLAIN), now.get(name, _PLAIN)

    def _tensor_labels(self) -> dict[str, str]:
        return self.odd_tensors | {x: f"tied to {y[0]}" for y in self.ties for x in y[1:]}

    def _label_of(self, name: str) -> str:
        if name in self.parts:
            return self.parts[name]
        return json.dumps(self.settings[name]) if name in self.settings else _ABSENT

    def _other_settings(
        self, present: "Structure", classes: dict[str, type]
    ) -> Iterator[tuple[str, str, str]]:
        # Earlier formats list only what changed, so they say nothing of the rest.
        for name in self.settings | (present.settings if self.parts else {}):
            path, _, attribute = name.rpartition(".")
            default = getattr(classes.get(path), attribute, _ABSENT)
            default = _ABSENT if hasattr(default, "__get__") else describe(default)
            one, other = (x.settings.get(name, default) for x in (self, present))
            is_known = one is not _ABSENT and other is not _ABSENT
            if is_known and one != other and _comparable(one) != _comparable(other):
                yield name, json.dumps(one), json.dumps(other)
