"""Runs Hugging Face transformers models on our kernels."""

from functools import cache

from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attention_forward
from .caching import extend_generation
from .loading import prepare_models_on_loading
from .masks import create_dense_mask, create_mask, extend_mask_builders

__all__ = ["register"]


def register(name: str = "attentiongrid", *, compact_masks: bool = True) -> None:
    """Makes `attn_implementation=name` available.

    Args:
        name: must not contain "flash", which transformers takes for a kernel on the Hub.
        compact_masks: builds a mask's dense tensor only when a model's own code reads it. False
            always builds it.
    """
    if "flash" in name:
        raise ValueError(f'register: name must not contain "flash", got {name!r}')
    AttentionInterface.register(name, attention_forward)
    AttentionMaskInterface.register(name, create_mask if compact_masks else create_dense_mask)
    _extend_transformers()


@cache
def _extend_transformers() -> None:
    """What its two interfaces leave out. It acts only on models that name our implementation."""
    extend_mask_builders()
    extend_generation()
    prepare_models_on_loading()
