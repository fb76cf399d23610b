"""`swap_attention`."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import nn

from ..integrations.subclasses import change_class, own_class, subclass
from ..layers.multihead import MultiheadAttention, adopt
from ..patterns import Pattern
from .callers import callers
from .idle import warn_if_idle
from .scope import scoped_forward

_Model = TypeVar("_Model", bound=nn.Module)


def swap_attention(
    model: _Model, *, pattern: Pattern | None = None, kv_dtype: torch.dtype | None = None
) -> _Model:
    """Switches the attention of a model to our kernels, in place.

    It covers transformers models, `nn.MultiheadAttention` and calls of
    `F.scaled_dot_product_attention`, anywhere in the module. Parameters, hooks, optimisers and
    checkpoints carry over, and other models are untouched. A call that we cannot do, or are not
    known to do faster, stays with PyTorch, and [`report`][AttentionGrid.report] shows why.

    Args:
        model: Any module.
        pattern: Narrows what each causal self-attention layer of a transformers model sees.
            Positions count from each sequence's first real token.
        kv_dtype: `torch.int8` makes a transformers model cache its keys and values in 8 bits.

    Returns:
        `model` itself.

    Raises:
        ValueError: If no part of `model` can apply `pattern` and `kv_dtype`. The model is then
            unchanged.

    Examples:
        >>> layer = ag.swap_attention(torch.nn.TransformerEncoderLayer(16, 2, batch_first=True))
        >>> with ag.report() as r:
        ...     out = layer(torch.randn(2, 10, 16))
        >>> r.calls["attention"]
        1
    """
    for name, value, kind in (
        ("model", model, nn.Module),
        ("pattern", pattern, Pattern),
        ("kv_dtype", kv_dtype, torch.dtype),
    ):
        if not isinstance(value, kind) and (value is not None or name == "model"):
            raise TypeError(
                f"swap_attention: {name} must be a {kind.__name__}, got {type(value).__name__}"
            )
    _swap_transformers(model, pattern, kv_dtype)
    modules = [x for x in model.modules() if "_swapped_from" not in vars(own_class(x))]
    scoped = set(map(id, callers(modules)))
    for module in modules:
        if isinstance(module, nn.TransformerEncoder) and not _takes_nested(module):
            module.use_nested_tensor = False
        is_theirs = isinstance(module, nn.MultiheadAttention)
        is_theirs = is_theirs and not isinstance(module, MultiheadAttention)
        if is_theirs or id(module) in scoped:
            change_class(module, _swapped_class(own_class(module), id(module) in scoped))
        if is_theirs:
            adopt(module)
    warn_if_idle(model)
    return model


def _takes_nested(encoder: nn.TransformerEncoder) -> bool:
    """PyTorch's fused layer never calls its attention module, so a subclass has seen no such."""
    plain = (nn.MultiheadAttention, MultiheadAttention)
    found = (x for x in encoder.modules() if isinstance(x, nn.MultiheadAttention))
    return all(type(x) in plain and x.bias_k is None and not x.add_zero_attn for x in found)


@cache
def _swapped_class(kind: Any, scoped: bool) -> Any:
    """A subclass of PyTorch's attention module keeps its own methods, and its calls to
    `super().forward` reach ours."""
    if kind is nn.MultiheadAttention:
        return MultiheadAttention
    is_theirs = issubclass(kind, nn.MultiheadAttention) and not issubclass(kind, MultiheadAttention)
    members = {"_swapped_from": kind} | ({"forward": scoped_forward(kind)} if scoped else {})
    bases = (kind, MultiheadAttention) if is_theirs else (kind,)
    return subclass(bases, members, partial(_swapped_class, kind, scoped))


def _swap_transformers(
    model: nn.Module, pattern: Pattern | None, kv_dtype: torch.dtype | None
) -> None:
    """A part that refuses the options, as an image encoder does, is switched without them."""
    parts = list({id(x): x for x in _outermost_transformers(model)}.values())
    given = [x for x, y in (("pattern", pattern), ("kv_dtype", kv_dtype)) if y is not None]
    if not parts:
        if given:
            raise ValueError(
                f"swap_attention: {' and '.join(given)} can only be applied to a transformers "
                f"decoder, and {type(model).__name__} holds none"
            )
        return
    from ..integrations.transformers.swap import swap

    aliases, refused = list(_config_aliases(model, parts)), []
    for part in parts:
        try:
            swap(part, pattern=pattern, kv_dtype=kv_dtype)
        except ValueError:
            refused.append(part)
            if not given or len(refused) == len(parts):
                raise
    for part in refused:
        swap(part, pattern=None, kv_dtype=None)
    for wrapper, name, part in aliases:
        vars(wrapper)[name] = part.config


def _config_aliases(
    model: nn.Module, parts: list[nn.Module]
) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """Where a module around a part holds the part's config, which the switch replaces by a copy."""
    by_config = {id(x.config): x for x in parts}
    for module in model.modules():
        for name, x in vars(module).items():
            part = by_config.get(id(x))
            if part is not None and part is not module and part in module.modules():
                yield module, name, part


def _outermost_transformers(module: nn.Module) -> Iterator[nn.Module]:
    """A process that has such a model has imported its base class."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and isinstance(module, library.PreTrainedModel):
        yield module
    elif library is not None:
        for child in module.children():
            yield from _outermost_transformers(child)
