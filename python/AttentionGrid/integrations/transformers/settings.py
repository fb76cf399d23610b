"""The cache and the pattern that `swap_attention` gives to a transformers model."""

from typing import Any

import torch

from ...layers.cache.dtypes import check_kv_dtype
from ...patterns import Pattern
from ...patterns.pattern import kinds_of
from . import traits
from .caching import KEYWORD, CacheSettings, appends_in_place, use_in_place_caches
from .loading import add_hook
from .masks import is_ours
from .narrowing import Narrowing
from .placement import PLACEABLE
from .reach import reach_of
from .rotation import find_rotations, restore_rotations

# Names in the layers that work on the cached keys or values before they attend, as latent ones do.
_READ_THE_CACHE = ("kv_b_proj", "dt_proj", "lambda_q1", "cross_key_size")


def check_settings(model: Any, pattern: Pattern | None, kv_dtype: torch.dtype | None) -> None:
    """Raises unless `model` can apply both. It changes nothing."""
    if pattern is not None:
        _check_decoder(model, "a pattern")
        _check_pattern(model, pattern)
    if check_kv_dtype("swap_attention", kv_dtype) is not None:
        _check_decoder(model, "kv_dtype")
        _check_int8(model)


def apply_settings(
    model: Any, parts: list[Any], pattern: Pattern | None, kv_dtype: torch.dtype | None
) -> None:
    """For a model that names our implementation, and the models in it. It replaces earlier ones."""
    for part in parts:
        is_set = pattern is not None or kv_dtype is not None
        part.needs_our_attention = is_set and is_ours(part.config)
        add_hook(part, _keep_settings)
    layers = [x for x in model.modules() if traits.calls_interface(x)]
    restore_rotations(model)
    narrowing = None if pattern is None else _narrowing(model, pattern)
    for layer in layers:
        layer.narrowing = narrowing
    reach = narrowing.reach if narrowing is not None and _can_forget(model, layers) else None
    use_in_place_caches(parts, CacheSettings(reach, kv_dtype))


def _check_decoder(model: Any, setting: str) -> None:
    start = f"swap_attention: {type(model).__name__} cannot take {setting}, since"
    decoder = traits.decoder_of(model)
    layers = [x for x in decoder.modules() if traits.is_attention(x)]
    # MiniMax-M3's selection of blocks runs under `eager`.
    own = [x for x in layers if not traits.calls_interface(x) or traits.selects_blocks(x)]
    if own or (layers and not getattr(decoder, "_can_set_attn_implementation", lambda: True)()):
        raise ValueError(f"{start} {type((own or layers)[0]).__name__} runs code of its own")
    is_causal = any(getattr(x, "is_causal", False) for x in layers)
    if not (is_causal or (layers and _generates(model))):
        raise ValueError(f"{start} it has no causal self-attention")


def _generates(model: Any) -> bool:
    """An encoder may have a head that generates, which needs a setting to make it causal."""
    config = model.config.get_text_config(decoder=True)
    says_no = any(
        getattr(x, "is_causal", None) is False for x in traits.decoder_of(model).modules()
    )
    is_encoder = says_no and not getattr(config, "is_decoder", True)
    is_decoder = model.config.is_encoder_decoder or not is_encoder
    keeps_keys = model.can_generate() and KEYWORD in traits.arguments(model)  # Unlike a CTC model.
    return bool(keeps_keys and is_decoder and getattr(config, "is_causal", True))


def _check_pattern(model: Any, pattern: Pattern) -> None:
    if selecting := next(filter(traits.has_indexer, traits.decoder_of(model).modules()), None):
        raise ValueError(
            f"swap_attention: {type(model).__name__} cannot take a pattern, since the indexer of "
            f"{type(selecting).__name__} would go on selecting keys that the pattern hides"
        )
    if others := kinds_of(pattern) - PLACEABLE:
        raise ValueError(
            f"swap_attention: the pattern must hold for every length and step, got {min(others)}, "
            "which describes the rows of one call"
        )


def _check_int8(model: Any) -> None:
    start = f"swap_attention: {type(model).__name__} cannot take kv_dtype, since"
    for layer in filter(traits.calls_interface, traits.decoder_of(model).modules()):
        if traits.mentions(layer, *_READ_THE_CACHE):
            raise ValueError(f"{start} {type(layer).__name__} computes with what the cache holds")
        if isinstance(width := getattr(layer, "head_dim", None), int) and width % 8:
            raise ValueError(f"{start} its heads are {width} wide; expected a multiple of 8")
    if not appends_in_place(model):
        raise ValueError(f"{start} it has a cache of its own kind")


def _narrowing(model: Any, pattern: Pattern) -> Narrowing:
    reach, config = reach_of(pattern), model.config.get_text_config(decoder=True)
    trained, decoder = getattr(config, "max_position_embeddings", None), traits.decoder_of(model)
    can_stream = reach is not None and not model.config.is_encoder_decoder
    rotations = find_rotations(decoder, trained) if can_stream and trained else None
    is_crossed = model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False)
    layers = traits.text_layers(decoder, model) if _generates(model) and not is_crossed else ()
    return Narrowing(pattern, reach, trained, rotations, frozenset(layers))


def _can_forget(model: Any, layers: list[Any]) -> bool:
    """Not if a layer computes something from the number of keys that it gets from the cache."""
    counts_keys = any(traits.mentions(x, "position_bias", "alibi") for x in layers)
    return not counts_keys and not model.config.is_encoder_decoder


def _keep_settings(model: Any, args: Any, kwargs: Any) -> None:
    if model.needs_our_attention and not is_ours(model.config):
        raise ValueError(
            f"attentiongrid: {type(model).__name__} has a pattern or a kv_dtype, which its "
            f"attention implementation, {model.config._attn_implementation!r}, would ignore. "
            "Switch back, or first remove them with swap_attention(model)"
        )
