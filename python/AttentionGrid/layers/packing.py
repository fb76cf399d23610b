"""The documents that a pattern keeps apart, and how a layer gives each what it gives alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._native import PATTERN_KINDS
from ..checks import name_of
from ..patterns import Pattern
from .checks import check_kind
from .padding import without_padding

_NO_DOCUMENT = torch.iinfo(torch.int64).max
# Documents whose lengths differ by less than this factor share a padded batch.
_MOST_PADDING = 1.5


def check_pattern(owner: object, pattern: Pattern) -> Pattern:
    expected = "one from AttentionGrid.patterns, such as from_mask(mask)"
    check_kind(owner, "pattern", pattern, Pattern, expected)
    return pattern


def document_rule(pattern: Pattern | None) -> tuple[str, Tensor] | None:
    """The kind and tensor of a `packed` or `documents` rule that holds for all of `pattern`."""
    if not (isinstance(pattern, Pattern) and pattern.tensors):
        return None
    stack: list[tuple[str, Tensor] | None] = []
    used = 0
    for start in range(0, len(pattern.codes), 4):
        kind = PATTERN_KINDS[pattern.codes[start]]
        if kind in ("both", "either", "branches"):
            second, first = stack.pop(), stack.pop()
            stack.append((second if first is None else first) if kind == "both" else None)
        elif kind != "numbers":
            stack.append((kind, pattern.tensors[used]) if kind in ("packed", "documents") else None)
        used += pattern.codes[start + 3]
    return stack[0]


def only_packs(pattern: Pattern | None) -> bool:
    """Whether `pattern` keeps documents apart and hides nothing else."""
    return pattern is not None and document_rule(pattern) is not None and len(pattern.codes) == 4


class Documents(NamedTuple):
    """The documents in the rows of a batch."""

    ids: Tensor
    """[B, N], equal within a document. Padding has the largest."""
    offsets: Tensor | None
    """Those of `patterns.packed`, if they gave the ids."""

    @property
    def mask(self) -> Tensor:
        """[B, N], False for padding and for the tokens of no document."""
        return self.ids != _NO_DOCUMENT

    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's position in its document, and a start for that which leaves it room."""
        ids, order = self.ids.sort(dim=1, stable=True)
        starts = torch.searchsorted(ids, self.ids)
        return (order.argsort(1) - starts).where(self.mask, 0), starts


def find_documents(
    owner: object, pattern: Pattern | None, mask: Tensor | None, tokens: Tensor
) -> Documents | None:
    """Those of `pattern` among `tokens` [B, N, ...], or None if it keeps none apart."""
    if (rule := document_rule(pattern)) is None:
        return None
    (kind, given), (batch, length) = rule, tokens.shape[:2]
    fits = given.ndim == 2 and len(given) in (1, batch) and given.device == tokens.device
    if not (fits and (given.shape[1] > 0 if kind == "packed" else given.shape[1] == length)):
        raise ValueError(
            f"{name_of(owner)}: {kind} got shape {list(given.shape)} on {given.device}; "
            f"expected [{batch} or 1, {'S + 1' if kind == 'packed' else length}] on {tokens.device}"
        )
    ids = given.long().expand(batch, -1).contiguous()
    if kind == "packed":
        slots = torch.arange(length, device=ids.device).repeat(batch, 1)
        ids = torch.searchsorted(ids, slots, right=True)
        ids = ids.where((ids > 0) & (ids < given.shape[1]), _NO_DOCUMENT)
    ids = ids if mask is None else ids.where(mask, _NO_DOCUMENT).contiguous()
    return Documents(ids, given if kind == "packed" else None)


def each_document(
    owner: object,
    function: Callable[..., Tensor],
    pattern: Pattern,
    x: Tensor,
    mask: Tensor | None,
    **per_token: Tensor,
) -> Tensor:
    """`function(x, mask=mask, **per_token)` on [B, N, C], with each document a sequence of its own.

    It reads the lengths on the host, and makes one call for each class of similar lengths.
    """
    documents = find_documents(owner, pattern, mask, x)
    assert documents is not None
    _check(owner, documents.offsets, x, per_token)
    ids, order = documents.ids.sort(dim=1, stable=True)
    slots = torch.arange(x.shape[1], device=x.device)
    order = (order + torch.arange(len(x), device=x.device)[:, None] * x.shape[1]).flatten()
    is_first = (torch.searchsorted(ids, ids) == slots) & (ids != _NO_DOCUMENT)
    starts = is_first.flatten().nonzero()
    if len(starts) == 0:
        return without_padding(x, documents.mask)
    lengths = (torch.searchsorted(ids, ids, right=True) - slots).flatten()[starts]
    classes = (lengths[:, 0].double().log() / math.log(_MOST_PADDING)).floor()

    masks, sources = [], []
    for members in classes == classes.unique()[:, None]:
        columns = slots[: int(lengths[members].max())]
        masks.append(columns < lengths[members])
        sources.append(order[starts[members] + columns * masks[-1]].flatten())
    # One gather and one scatter for all classes, whose gradients then take one pass each.
    places, sizes = torch.cat(sources), [len(y) for y in sources]
    gathered = (y.flatten(0, 1).index_select(0, places) for y in (x, *per_token.values()))
    outputs = []
    for valid, *pieces in zip(masks, *(y.split(sizes) for y in gathered), strict=True):
        tokens, *others = (y.unflatten(0, valid.shape) for y in pieces)
        keywords = dict(zip(per_token, others, strict=True))
        out = function(without_padding(tokens, valid), mask=valid, **keywords)
        outputs.append(out.flatten(0, 1))
    is_token = torch.cat([valid.flatten() for valid in masks])
    rows = torch.full_like(order, len(places))
    rows[places[is_token]] = is_token.nonzero()[:, 0]
    return pad(torch.cat(outputs), (0, 0, 0, 1)).index_select(0, rows).unflatten(0, x.shape[:2])


def check_offsets(owner: object, offsets: Tensor, length: int) -> None:
    """It reads them on the host."""
    if (pad(pad(offsets, (1, 0)), (0, 1), value=length).diff() < 0).any():
        raise ValueError(
            f"{name_of(owner)}: the offsets of packed are {offsets}; "
            f"expected them never to fall and to stay between 0 and N={length}"
        )


def _check(owner: object, offsets: Tensor | None, x: Tensor, per_token: dict[str, Tensor]) -> None:
    """What the kernels would check, if the pattern reached them."""
    if offsets is not None:
        check_offsets(owner, offsets, x.shape[1])
    for name, y in per_token.items():
        if not isinstance(y, Tensor) or y.shape[:2] != x.shape[:2]:
            raise ValueError(
                f"{name_of(owner)}: got {name} with packed documents; "
                f"expected only tensors that start with the axes {list(x.shape[:2])} of the tokens"
            )
