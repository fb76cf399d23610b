"""What the code of a model's modules does, read from their classes."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@cache
def _names(kind: type) -> frozenset[str]:
    """The globals, attributes and variables in the methods that the class adds to its bases."""
    methods = (
        inspect.unwrap(function).__code__
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if function is not getattr(PreTrainedModel, name, None) and name != "__init__"
    )
    return frozenset(name for code in methods for name in code.co_names + code.co_varnames)


@cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def mentions(module: Any, *names: str) -> bool:
    return not _names(module.__class__).isdisjoint(names)


def parameters(module: Any) -> tuple[str, ...]:
    """The names that its `forward` takes, in order."""
    return _parameters(module.__class__)


def arguments(module: Any) -> frozenset[str]:
    return frozenset(parameters(module))


def calls_interface(module: nn.Module) -> bool:
    return mentions(module, "ALL_ATTENTION_FUNCTIONS")


def is_attention(module: nn.Module) -> bool:
    """Whether it computes softmax attention, through the interface or by itself."""
    has_softmax = mentions(module, "softmax", "Softmax", "scaled_dot_product_attention")
    return calls_interface(module) or (has_softmax and "Attention" in type(module).__name__)


def has_indexer(module: nn.Module) -> bool:
    return getattr(module, "indexer", None) is not None


def selects_blocks(layer: nn.Module) -> bool:
    return mentions(layer, "block_indices") and has_indexer(layer)


def decoder_of(model: Any) -> Any:
    """In some models, what transformers takes for the decoder is the output layer."""
    decoder = model.get_decoder()
    return model.base_model if isinstance(decoder, nn.Linear) else decoder


def text_layers(module: nn.Module, owner: Any) -> Iterator[nn.Module]:
    """The layers in which text tokens attend to text. `owner` is the model around `module`."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    config = getattr(module, "config", owner.config)
    if calls_interface(module) and hasattr(config, "vocab_size"):
        is_cross = "Cross" in type(module).__name__ and not owner.config.is_encoder_decoder
        if not is_cross and arguments(owner) & {"input_ids", "inputs_embeds"}:
            yield module
    for child in module.children():
        yield from text_layers(child, owner)


def other_towers(module: nn.Module, text: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest parts that can be called and that have attention, but none of it in `text`."""
    layers = set(filter(calls_interface, module.modules()))
    if layers and not layers & text and type(module).forward is not nn.Module.forward:
        yield module
    elif layers - text:
        for child in module.children():
            yield from other_towers(child, text)
