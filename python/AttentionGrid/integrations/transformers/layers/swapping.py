"""Gives the layers of one model subclasses of their classes, as `parametrize` does."""

import inspect
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ....ops.reporting import count_passed_over
from ..loading import add_hook
from . import latent, linear, top_k
from .rebinding import globals_read, rebound


def swap_layers(module: nn.Module, owner: PreTrainedModel | None = None) -> None:
    """`owner` is the nearest model around `module`."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    # A scripted module has no Python function for its `forward`.
    is_python = inspect.isfunction(inspect.getattr_static(type(module), "forward"))
    if is_python and not hasattr(module, "is_swapped"):
        _swap_layer(module, owner)
    for child in module.children():
        swap_layers(child, owner)


def _swap_layer(layer: Any, owner: PreTrainedModel | None) -> None:
    own: Any = type(layer)
    kind, reason = _swapped_class(own)
    if kind is not own:
        layer.__class__ = kind
        for name in ("forward", "_old_forward"):  # accelerate's hooks keep the bound method.
            if getattr(vars(layer).get(name), "__func__", None) is own.forward:
                setattr(layer, name, MethodType(kind.forward, layer))
        if owner is not None and (family := _family(own.forward)) in linear.FAMILIES:
            add_hook(owner, linear.document_hook(family))
    elif hasattr(layer, "kv_b_proj"):
        reason = "its latent attention is not one that is known"
    if reason is not None:
        layer.keeps_own_code = f"{own.__name__} keeps its own code: {reason}"
        add_hook(layer, _say_why)


def _family(method: Any) -> str:
    """The folder of transformers that defines it, or else its module."""
    module = getattr(method, "__module__", None) or ""
    return module.split(".")[2] if module.startswith("transformers.models.") else module


@cache
def _swapped_class(own: Any) -> tuple[Any, str | None]:
    """The subclass, or `own` if nothing changes, and why a part of it stays as it is."""
    family, read = _family(own.forward), globals_read(own.forward)
    functions: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    is_latent = family in latent.FAMILIES and _family(getattr(own, "expand_kv", None)) == family
    # In earlier releases, a layer with an indexer builds its own mask, and caches expanded keys.
    is_early = family in top_k.SELECTING_FAMILIES and "build_attention_mask_from_topk" not in read
    if is_latent and not is_early:
        methods["expand_kv"] = latent.deferring(own.expand_kv)
    if family in top_k.SELECTING_FAMILIES:
        functions["build_attention_mask_from_topk"] = top_k.mask_of_selection
    if family in linear.FAMILIES and "causal_conv1d_forward" in read:
        functions |= linear.replacements(family)
    names: dict[str, Any] = {x: partial(f, read[x]) for x, f in functions.items() if x in read}
    if family in top_k.INDEXER_FAMILIES and read.keys() >= {"F", "select_indexer_tokens"}:
        names |= top_k.indexer_names(read["select_indexer_tokens"])
    if names:
        methods["forward"] = rebound(own.forward, names)
    reason = _reason(own, methods, read.keys() - names.keys())
    if not methods:
        return own, reason
    methods["__reduce_ex__"] = lambda layer, _: (_new_layer, (own,), layer.__getstate__())
    attributes = {"is_swapped": True, "__module__": own.__module__, "__doc__": own.__doc__}
    return type(own)(own.__name__, (own,), methods | attributes), reason


def _reason(own: Any, methods: dict[str, Any], names: set[str]) -> str | None:
    """`names` are the globals of its `forward` that stay."""
    if own.__name__.endswith("Indexer") and not methods:
        return "its indexer is not DeepSeek-V3.2's"
    if "build_attention_mask_from_topk" in names:
        return "its selection of keys is not one that is known"
    parts = ("causal_conv1d", "delta_rule", "delta_attention", "_scan")
    if others := sorted(x for x in names if any(part in x for part in parts)):
        return f"there is no replacement for its {others[0]}"
    return None


def _new_layer(own: Any) -> Any:
    """For pickle and deepcopy, which cannot find the subclass by its name."""
    return object.__new__(_swapped_class(own)[0])


def _say_why(layer: Any, args: Any, kwargs: Any) -> None:
    count_passed_over(layer.keeps_own_code)
