"""How a stack turns its `attention=` and `feed_forward=` into layers."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..layers.aft import AFTAttention, AFTLayer
from ..layers.colt5 import Colt5Attention
from ..layers.mixer import AbstractAttention

Factory = Callable[..., nn.Module]
Factories = Factory | Sequence[Factory | None] | None


def by_layer(owner: str, name: str, given: Factories, default: Factory, depth: int) -> list[Any]:
    """One factory for each layer; None stands for `default`."""
    factories = list(given) if isinstance(given, list | tuple) else [given] * depth
    if len(factories) != depth:
        raise ValueError(
            f"{owner}: {name} has {len(factories)} entries; expected one for each of {depth} layers"
        )
    for factory in factories:
        if isinstance(factory, nn.Module) or not (factory is None or callable(factory)):
            raise TypeError(
                f"{owner}: {name} got an instance of {type(factory).__name__}; expected a class, "
                "a functools.partial of one or a function, which makes a new layer at each call"
            )
    return [default if factory is None else factory for factory in factories]


def split_keywords(owner: str, keywords: dict[str, Any], *prefixes: str) -> list[dict[str, Any]]:
    """The keywords that start with each prefix, without it."""
    for name in keywords:
        if not name.startswith(prefixes):
            raise TypeError(
                f"{owner}: got the keyword {name!r}; expected one of its own, or one for a "
                f"sublayer that starts with {' or '.join(prefixes)}"
            )
    return [
        {name.removeprefix(p): value for name, value in keywords.items() if name.startswith(p)}
        for p in prefixes
    ]


def build_attention(
    owner: str, factory: Factory, dim: int, heads: int, causal: bool, keywords: dict[str, Any]
) -> AbstractAttention:
    """`factory(dim, heads, causal=causal, **keywords)`, adapted to the classes that differ."""
    target, preset = (factory.func, factory.keywords) if type(factory) is partial else (factory, {})
    kind = target if isinstance(target, type) else object
    arguments, defaults = [dim], dict[str, Any](causal=causal)
    if name := next(iter({"heads", "num_heads"} & {*inspect.signature(factory).parameters}), None):
        defaults[name] = heads
    elif issubclass(kind, AFTLayer):
        defaults["batch_first"] = True
    elif not issubclass(kind, Colt5Attention):
        arguments.append(heads)

    layer = factory(*arguments, **(defaults | preset | keywords))
    if isinstance(layer, AFTLayer):
        layer = AFTAttention(layer)
    if not isinstance(layer, AbstractAttention):
        raise TypeError(
            f"{owner}: attention made a {type(layer).__name__}; expected an AbstractAttention"
        )
    if layer.causal != causal:
        raise ValueError(
            f"{owner}: attention made a {type(layer).__name__} with causal={layer.causal}; "
            f"expected causal={causal}"
        )
    return layer
