"""Runs the documents of a packed batch apart, for a model whose layers cannot keep them so."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..packing import offsets_of


def run_separately(
    model: Any, forward: Callable[..., Any], given: dict[str, Any], starts: Tensor
) -> Any:
    """`forward(model, **given)`, with a document from each token that `starts` [B, N] flags.

    Documents of one length share a call, so none is padded.
    """
    _check_arguments(model, forward, given, starts.shape)
    offsets = offsets_of(starts)
    lengths = offsets.diff()
    groups = [
        offsets[:-1][lengths == n, None] + torch.arange(n, device=starts.device)
        for n in lengths.unique().tolist()
    ]
    results = [
        forward(model, **{name: _select(name, x, slots, starts.shape) for name, x in given.items()})
        for slots in groups
    ]
    order = torch.cat([slots.flatten() for slots in groups]).argsort()

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        if parts[0].ndim == 2:  # The logits of a router have one axis for all the tokens.
            return torch.cat(parts)[order.to(parts[0].device)]
        tokens = torch.cat([x.flatten(0, 1) for x in parts])
        return tokens[order.to(tokens.device)].unflatten(0, starts.shape)

    return tree_map(join, *results)


def _select(name: str, x: Any, slots: Tensor, shape: torch.Size) -> Any:
    """An argument for the tokens at `slots` [S, L] of the flattened batch."""
    if name == "position_ids" and x is not None:
        return x.expand(*x.shape[:-2], *shape).flatten(-2)[..., slots.to(x.device)]
    return x.flatten(0, 1)[slots.to(x.device)] if _is_by_token(x, shape) else x


def _is_by_token(x: Any, shape: torch.Size) -> bool:
    return isinstance(x, Tensor) and x.shape[:2] == shape


def _check_arguments(
    model: Any, forward: Callable[..., Any], given: dict[str, Any], shape: torch.Size
) -> None:
    """Refuses those that cannot be divided among the documents."""
    names = inspect.signature(forward).parameters.keys() & given.keys() - {"position_ids"}
    refused = [
        name
        for name in sorted(names)
        if not _is_by_token(given[name], shape)
        and any(isinstance(x, Tensor) for x in tree_leaves(given[name]))
    ]
    if given.get("output_attentions", model.config.output_attentions):
        refused.append("output_attentions")
    if refused:
        raise NotImplementedError(
            f"attentiongrid: {type(model).__name__} runs packed documents one by one, and cannot "
            f"then take {refused[0]}. Give each document a row of its own"
        )
