"""What `swap_attention` does to a transformers model."""

import copy
from typing import Any

from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from ...ops.deferral import reason_to_defer
from ...ops.reporting import count_passed_over, is_counting
from . import register, traits
from .layers.swapping import swap_layers
from .loading import prepare
from .masks import is_ours
from .settings import apply_settings, check_settings

NAME = "attentiongrid"

# On import, since that is all that a process does which unpickles a swapped model.
if NAME not in AttentionInterface():
    register(NAME)


def swap(model: Any, *, pattern: Any, kv_dtype: Any) -> None:
    """Switches `model`, which no other `PreTrainedModel` holds.

    Raises:
        ValueError: if `model` cannot apply `pattern` or `kv_dtype`. It is then unchanged.
    """
    check_settings(model, pattern, kv_dtype)
    swap_layers(model)
    if not any(map(traits.calls_interface, model.modules())):
        return
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    if not all(is_ours(x.config) for x in parts):
        _switch(model, parts)
    apply_settings(model, parts, pattern, kv_dtype)


def _switch(model: Any, parts: list[Any]) -> None:
    _unshare_configs(model)
    choice = _Choice(_switchable_configs(model, parts))
    choice.apply(ours=True)
    for layer in filter(traits.is_attention, model.modules()):
        layer._was_switched = True
    prepare(model)
    for part in parts:
        part.register_forward_pre_hook(choice)


def _unshare_configs(model: nn.Module) -> None:
    """The implementation is a field of the config, which other models may have been built from."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _switchable_configs(model: nn.Module, parts: list[Any]) -> list[Any]:
    """All but those of parts that have attention code of their own alone, whose masks must stay."""
    held = (x for module in model.modules() for x in vars(module).values())
    configs = {id(x): x for x in held if isinstance(x, PreTrainedConfig)}
    for part in parts:
        if not part._can_set_attn_implementation():
            configs.pop(id(part.config), None)
    return [x for x in configs.values() if not is_ours(x)]


def _count_own_layers(module: nn.Module) -> int:
    """The attention layers in `module` that lie in no model within it."""
    children = (x for x in module.children() if not isinstance(x, PreTrainedModel))
    return traits.calls_interface(module) + sum(map(_count_own_layers, children))


def _first_weight(module: nn.Module) -> nn.Parameter | None:
    """The first of floats among `parameters()`, whose generators would show in a decoding step."""
    for x in module._parameters.values():
        if x is not None and x.is_floating_point():
            return x
    for child in module._modules.values():
        if child is not None and (x := _first_weight(child)) is not None:
            return x
    return None


class _Choice:
    """A hook that gives the model its former implementation while that is the better one, as it is
    after a move to another device."""

    def __init__(self, configs: list[Any]) -> None:
        self.formers = [(x, x._attn_implementation) for x in configs]
        self.is_ours = False

    def __call__(self, model: Any, arguments: Any) -> None:
        weight: Any = _first_weight(model)
        # An offloaded weight says nothing of where the model runs.
        stays = weight is None or weight.is_meta or model.needs_our_attention
        reason = None if stays else reason_to_defer(weight)
        if reason is not None and is_counting():
            count_passed_over(reason, _count_own_layers(model))
        if self.is_ours != (reason is None):
            self.apply(ours=reason is None)

    def apply(self, ours: bool) -> None:
        for config, former in self.formers:
            old, new = (former, NAME) if ours else (NAME, former)
            if config._attn_implementation == old:  # Else the user has chosen another since.
                config._attn_implementation_internal = new
        self.is_ours = ours
