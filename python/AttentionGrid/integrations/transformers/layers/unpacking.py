"""Runs the documents of a packed batch apart, for a model whose layers cannot keep them so."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from ..packing import offsets_of


class _Rows(NamedTuple):
    """A document in each row. Padding repeats its last token."""

    slots: Tensor
    """[S, L], the place of each token in the flattened batch."""
    excess: Tensor
    """[S, L], how far each lies past the last token."""

    @staticmethod
    def of(firsts: Tensor, lengths: Tensor, width: int) -> "_Rows":
        columns = torch.arange(width, device=firsts.device)
        excess = (columns - lengths[:, None] + 1).clamp(min=0)
        return _Rows(firsts[:, None] + columns - excess, excess)


def run_separately(
    model: Any, forward: Callable[..., Any], given: dict[str, Any], starts: Tensor
) -> Any:
    """`forward(model, **given)`, with a document from each token that `starts` [B, N] flags.

    Documents of one length share a call, so none is padded. The ranks of a sharded model must all
    run its layers equally often, so there all documents share one call. They are padded on the
    right, which no token of a causal model sees.
    """
    _check_arguments(model, forward, given, starts.shape)
    offsets = offsets_of(starts)
    lengths = offsets.diff()
    widths = lengths.max().expand_as(lengths) if _is_sharded(model) else lengths
    groups = [
        _Rows.of(offsets[:-1][widths == n], lengths[widths == n], n)
        for n in widths.unique().tolist()
    ]
    results = [
        forward(model, **{name: _select(name, x, rows, starts.shape) for name, x in given.items()})
        for rows in groups
    ]
    places = [torch.where(rows.excess > 0, starts.numel(), rows.slots) for rows in groups]
    order = torch.cat([x.flatten() for x in places]).argsort()[: starts.numel()]

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0]
        if parts[0].ndim == 2:  # The logits of a router have one axis for all the tokens.
            return torch.cat(parts)[order.to(parts[0].device)]
        tokens = torch.cat([x.flatten(0, 1) for x in parts])
        return tokens[order.to(tokens.device)].unflatten(0, starts.shape)

    return tree_map(join, *results)


def _is_sharded(model: Any) -> bool:
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def _select(name: str, x: Any, rows: _Rows, shape: torch.Size) -> Any:
    """An argument for these rows."""
    if name == "position_ids" and x is not None:
        positions = x.expand(*x.shape[:-2], *shape).flatten(-2)[..., rows.slots.to(x.device)]
        return positions + rows.excess.to(x)
    return x.flatten(0, 1)[rows.slots.to(x.device)] if _is_by_token(x, shape) else x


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
