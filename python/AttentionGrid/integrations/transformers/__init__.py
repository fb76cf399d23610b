"""Runs Hugging Face transformers models on our kernels."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from .attention import attention_forward
from .masks import create_mask

__all__ = ["register"]


def register(name: str = "attentiongrid", *, compact_masks: bool = True) -> None:
    """Makes `attn_implementation=name` available.

    Args:
        name: must not contain "flash", which transformers takes for a kernel on the Hub.
        compact_masks: hands masks to the layers as patterns. False hands over dense additive
            tensors, for a model whose own code reads or changes its mask.
    """
    if "flash" in name:
        raise ValueError(f'register: name must not contain "flash", got {name!r}')
    AttentionInterface.register(name, attention_forward)
    AttentionMaskInterface.register(name, create_mask if compact_masks else eager_mask)
