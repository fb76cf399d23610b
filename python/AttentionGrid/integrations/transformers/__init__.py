"""Runs Hugging Face transformers models on our kernels."""

from functools import cache

from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attention_forward
from .caching import extend_generation
from .loading import prepare_models_on_loading
from .masks import create_dense_mask, create_mask, extend_mask_builders

__all__ = ["register"]


def register(name: str = "attentiongrid", *, compact_masks: bool = True) -> None:
    """Makes our attention available to transformers models as `attn_implementation=name`.

    [`swap_attention`][AttentionGrid.swap_attention] does this by itself. It also gives a model our
    cache, and reaches its latent, top-k and linear layers.

    Args:
        name: The name of the implementation. It must not contain "flash", which transformers takes
            for a kernel on the Hub.
        compact_masks: Whether a mask's dense tensor is built only when the model's own code reads
            it. With False it is always built.

    Raises:
        ValueError: If `name` contains "flash".

    Examples:
        >>> from transformers import AutoModel, GPT2Config
        >>> ag.integrations.transformers.register()
        >>> config = GPT2Config(n_layer=1, n_embd=16, n_head=2)
        >>> model = AutoModel.from_config(config, attn_implementation="attentiongrid")
        >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 16])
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
