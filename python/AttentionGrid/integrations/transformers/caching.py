"""Gives a swapped model a cache that appends in place, wherever it would make one for itself."""

import inspect
from functools import wraps
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers.cache_utils import CacheLayerMixin

from . import traits
from .cache_layers import IN_PLACE, InPlaceLayer
from .loading import add_hook
from .masks import is_ours
from .reach import Reach

# The keyword was renamed between transformers 5.17 and 5.27.
_PREPARES = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
KEYWORD = "cache" if "cache" in _PREPARES else "past_key_values"


class CacheSettings(NamedTuple):
    reach: Reach | None
    kv_dtype: torch.dtype | None


def use_in_place_caches(models: list[Any], settings: CacheSettings) -> None:
    """For `generate`, and for a call that asks for a cache and brings none."""
    for model in models:
        model.cache_settings = settings
        is_decoder_only = not model.config.is_encoder_decoder
        is_decoder_only &= not traits.mentions(model, "EncoderDecoderCache")
        takes_cache = {KEYWORD, "use_cache"} <= traits.arguments(model)
        if is_decoder_only and takes_cache and traits.mentions(model, "DynamicCache"):
            add_hook(model, _pass_cache)
        add_hook(model, _check_cache)


def appends_in_place(model: Any) -> bool:
    """Whether all the keys and values of `model` would go into our layers."""
    if model.can_generate() and not model._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(x) in IN_PLACE for x in layers if isinstance(x, CacheLayerMixin))


def extend_generation() -> None:
    """Wraps the step in which `generate` chooses its cache."""
    prepare = GenerationMixin._prepare_cache_for_generation

    @wraps(prepare)
    def extended(
        model: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kw: Any
    ) -> Any:
        is_chosen = model_kwargs.get(KEYWORD) is not None or generation_config.cache_implementation
        result = prepare(model, generation_config, model_kwargs, *args, **kw)
        cache = model_kwargs.get(KEYWORD)
        cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        if not is_chosen and type(cache) is DynamicCache and _uses_our_cache(model):
            for layer in _convert(cache, model.cache_settings).layers:
                if generation_config.is_assistant and isinstance(layer, InPlaceLayer):
                    layer.record_past = True  # Its drafts may be taken back.
        return result

    GenerationMixin._prepare_cache_for_generation = extended  # type: ignore[method-assign,assignment]


def _uses_our_cache(model: Any) -> bool:
    return hasattr(model, "cache_settings") and is_ours(model.config.get_text_config(decoder=True))


def _convert(cache: DynamicCache, settings: CacheSettings) -> DynamicCache:
    cache.layers = [
        IN_PLACE[type(x)](x, *settings) if type(x) in IN_PLACE else x for x in cache.layers
    ]
    return cache


def _check_cache(model: Any, args: Any, kwargs: Any) -> None:
    """A cache that is bounded for one pattern would be wrong for another."""
    for layer in getattr(kwargs.get(KEYWORD), "layers", ()):
        reach = getattr(layer, "pattern_reach", None)
        if reach is not None and reach != model.cache_settings.reach:
            raise ValueError(
                f"attentiongrid: the cache forgets tokens that this model sees: it keeps "
                f"{reach.sinks} sinks and a window of {reach.window}. Let the model make its own"
            )


def _pass_cache(model: Any, args: Any, kwargs: Any) -> Any:
    """Training and compiled code keep the model's own cache, since they gain nothing from ours."""
    if kwargs.get(KEYWORD) is not None or model.training or torch.compiler.is_compiling():
        return None
    use_cache = kwargs.get("use_cache")
    use_cache = getattr(model.config, "use_cache", False) if use_cache is None else use_cache
    is_positional = KEYWORD in traits.parameters(model)[: len(args)]
    if not use_cache or is_positional or not _uses_our_cache(model):
        return None
    cache: Any = _convert(DynamicCache(config=model.config), model.cache_settings)
    cache.is_implicit = True  # Unlike the caller's own, a packed call may leave it out.
    return args, kwargs | {KEYWORD: cache}
