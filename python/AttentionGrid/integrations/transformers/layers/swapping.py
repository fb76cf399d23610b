"""Decides which methods of a model's layers are replaced, and replaces them."""

import inspect
from functools import cache, partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ....ops.reporting import count_passed_over
from ...subclasses import change_class, own_class, subclass
from .. import traits
from ..loading import add_hook
from . import families, latent, linear, top_k
from .documents import Packing, keeping_documents_apart
from .families import family_of
from .rebinding import globals_read, rebound


def swap_layers(model: nn.Module) -> None:
    """Swaps the layers of `model`, and the models in it that hand them packed documents."""
    # A scripted module has no Python function for its `forward`.
    modules = [
        x for x in model.modules() if inspect.isfunction(inspect.getattr_static(type(x), "forward"))
    ]
    for module in reversed(modules):  # A model follows its layers.
        if hasattr(module, "is_swapped"):
            continue
        if not isinstance(module, PreTrainedModel):
            _swap_layer(module)
        elif (packing := _packing_of(module)) is not None:
            vars(module)["packing"] = packing
            change_class(module, _swapped_class(own_class(module)))


def _swap_layer(layer: Any) -> None:
    own = own_class(layer)
    methods, reason = _replacements(own)
    if methods:
        change_class(layer, _swapped_class(own))
    elif hasattr(layer, "kv_b_proj"):
        reason = "its latent attention is not one that is known"
    if reason is not None:
        layer.keeps_own_code = f"{own.__name__} keeps its own code: {reason}"
        add_hook(layer, _say_why)


def _packing_of(model: Any) -> Packing | None:
    """None unless it is the stack of text layers of a known family, or must pass marks to one."""
    family = next((x for x in map(family_of, type(model).__mro__) if x in families.ALL), None)
    if family is None or not {"input_ids", "use_cache"} <= traits.arguments(model):
        return None
    if not hasattr(model, "layers"):
        return Packing.IN_BASE_MODEL if family in families.DROP_KEYWORDS else None
    # Qwen4's n-gram layers have a dilated convolution of their own.
    has_n_grams = bool(getattr(model.config, "ple_layer_ids", None))
    keeps_own_layers = not any(hasattr(x, "is_swapped") for x in model.modules())
    if family in families.READ_NO_MARKS or has_n_grams or keeps_own_layers:
        return Packing.NONE
    return Packing.ONE_ROW if family in families.SELECTING else Packing.ANY_BATCH


@cache
def _swapped_class(own: Any) -> Any:
    members = _replacements(own)[0] | {"is_swapped": True}
    return subclass((own,), members, partial(_swapped_class, own))


@cache
def _replacements(own: Any) -> tuple[dict[str, Any], str | None]:
    """The methods that change, and why a part of the class stays as it is."""
    if issubclass(own, PreTrainedModel):
        return {"forward": keeping_documents_apart(own.forward)}, None
    family, read = family_of(own.forward), globals_read(own.forward)
    functions: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    is_latent = family in families.LATENT and family_of(getattr(own, "expand_kv", None)) == family
    # In earlier releases, a layer with an indexer builds its own mask, and caches expanded keys.
    is_early = family in families.SELECTING and "build_attention_mask_from_topk" not in read
    if is_latent and not is_early:
        methods["expand_kv"] = latent.deferring(own.expand_kv)
    if family in families.SELECTING:
        functions["build_attention_mask_from_topk"] = top_k.mask_of_selection
    if family in families.LINEAR and "causal_conv1d_forward" in read:
        functions |= linear.replacements(family)
    names: dict[str, Any] = {x: partial(f, read[x]) for x, f in functions.items() if x in read}
    if family in families.DEEPSEEK_INDEXER and read.keys() >= {"F", "select_indexer_tokens"}:
        names |= top_k.indexer_names(read["select_indexer_tokens"])
    if names:
        methods["forward"] = rebound(own.forward, names)
    return methods, _reason(own, methods, read.keys() - names.keys())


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


def _say_why(layer: Any, args: Any, kwargs: Any) -> None:
    count_passed_over(layer.keeps_own_code)
