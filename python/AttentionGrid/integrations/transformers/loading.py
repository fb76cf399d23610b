"""Prepares a model when it is built with our implementation, or switched to it."""

import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from . import keywords, traits
from .compact import densify
from .masks import is_ours


def prepare_models_on_loading() -> None:
    _run_after("__init__", _extend_tables)
    _run_after("post_init", prepare)
    _run_after("set_attn_implementation", prepare)


def prepare(model: Any) -> None:
    """Fits the parts of `model` that name our implementation, and warns of what cannot use it."""
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel) and is_ours(x.config)]
    if not models:
        return
    modules = dict.fromkeys(x for each in models for x in each.modules())
    layers = [x for x in modules if traits.is_attention(x)]
    taken = frozenset().union(*map(traits.arguments, model.modules())) - keywords.NEVER_IRRELEVANT
    for layer in layers:
        _prepare_layer(layer, taken)
    for each in models:
        add_hook(each, _refuse_pattern)
    if text := set(traits.text_layers(model, model)):
        for tower in traits.other_towers(model, text):
            add_hook(tower, _drop_marks)
    if not _is_a_part(model):
        _leave_block_selection_to_eager(layers)
        _warn(model, layers)


def _prepare_layer(layer: Any, taken: frozenset[str]) -> None:
    """`taken` are the keywords that some module of the model names."""
    if traits.mentions(layer, "Tensor", "is_tensor"):
        add_hook(layer, _pass_tensors)
    if traits.calls_interface(layer):
        layer.keywords_of_other_modules = taken - traits.arguments(layer)
        if {"output_attentions", "kwargs"} <= traits.arguments(layer):
            add_hook(layer, _pass_output_attentions)


def _run_after(name: str, action: Callable[[Any], None]) -> None:
    method = getattr(PreTrainedModel, name)

    @wraps(method)
    def extended(model: Any, *args: Any, **kwargs: Any) -> None:
        method(model, *args, **kwargs)
        action(model)

    setattr(PreTrainedModel, name, extended)


def _extend_tables(model: Any) -> None:
    """Some models pick their attention class from a table of their own, by the name."""
    configs = [model.config, *(getattr(model.config, x, None) for x in model.config.sub_configs)]
    for name in {x._attn_implementation for x in configs if x is not None and is_ours(x)}:
        for kind in type(model).__mro__:
            for key, table in getattr(sys.modules.get(kind.__module__), "__dict__", {}).items():
                if key.endswith("ATTENTION_CLASSES") and "eager" in table:
                    table.setdefault(name, table["eager"])


def _is_a_part(model: Any) -> bool:
    """Whether the constructor of another model is building it. That one is prepared in turn."""
    frames = (x for x, _ in traceback.walk_stack(None) if x.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(x, PreTrainedModel) and x is not model for x in owners)


def _leave_block_selection_to_eager(layers: list[Any]) -> None:
    """MiniMax-M3 takes padding out of its selected blocks only for the built-in back ends."""
    for layer in layers:
        if traits.selects_blocks(layer):
            layer.config._attn_implementation_internal = "eager"


def _warn(model: Any, layers: list[Any]) -> None:
    ours = [x for x in layers if traits.calls_interface(x)]
    ours = [x for x in ours if not hasattr(x, "config") or is_ours(x.config)]
    swapped = (x for x in layers if getattr(x, "_was_switched", False))
    ours += [x for x in swapped if traits.mentions(x, "scaled_dot_product_attention")]
    others = ", ".join(sorted({type(x).__name__ for x in set(layers) - set(ours)}))
    if not ours:
        finding = "does not use our kernels: it has no layer that can call them"
    elif others:
        finding = f"uses our kernels in part: {others} cannot call them"
    else:
        return
    warnings.warn(f"attentiongrid: {type(model).__name__} {finding}", stacklevel=4)


def add_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def _pass_tensors(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """For a layer that tests the type of its mask, and would pass over a compact one."""
    return tuple(map(densify, args)), {name: densify(x) for name, x in kwargs.items()}


def _pass_output_attentions(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """For a layer that takes the keyword and keeps it, since `eager` always returns the weights."""
    is_wanted = kwargs.get("output_attentions")
    return (args, kwargs | {"layer_output_attentions": True}) if is_wanted else None


def _drop_marks(tower: nn.Module, args: Any, kwargs: Any) -> Any:
    """A model hands its keywords to every tower, but these count the tokens of its text."""
    return args, {name: x for name, x in kwargs.items() if name not in keywords.MARKS}


def _refuse_pattern(model: Any, args: Any, kwargs: Any) -> None:
    """Not every model hands its keywords on to its attention."""
    if kwargs.get("pattern") is not None and is_ours(model.config):
        keywords.refuse(model, "pattern")
