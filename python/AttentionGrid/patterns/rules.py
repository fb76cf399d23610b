"""The rules from which patterns are made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .pattern import Pattern, join, rule


def _whole_numbers(name: str, x: Tensor, rank: int) -> Tensor:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a boolean or integer tensor, got {got}")
    return x[(None,) * (rank - x.ndim)] if x.ndim < rank else x


def _flags(name: str, x: Tensor, rank: int) -> Tensor:
    return _whole_numbers(name, x, rank).bool()


def _integers(name: str, x: Tensor, rank: int) -> Tensor:
    x = _whole_numbers(name, x, rank)
    return x if x.dtype is torch.int32 else x.long()


def causal() -> Pattern:
    """j <= i."""
    return rule("causal")


def window(left: int, right: int = 0) -> Pattern:
    """i - left <= j <= i + right."""
    return rule("window", numbers=(left, right))


def prefix(length: int | Tensor) -> Pattern:
    """j < length, for one length or a tensor [B]."""
    if isinstance(length, Tensor):
        return rule("prefix", _integers("prefix: length", length, 1))
    return rule("prefix", numbers=(length, 0))


def padding(key_mask: Tensor) -> Pattern:
    """key_mask[b, j], for flags [B, Nk]."""
    return rule("padding", _flags("padding: key_mask", key_mask, 2))


def documents(ids: Tensor) -> Pattern:
    """ids[b, i] == ids[b, j], for integers [B, Nk] in any order."""
    return rule("documents", _integers("documents: ids", ids, 2))


def packed(offsets: Tensor) -> Pattern:
    """offsets[b, s] <= i, j < offsets[b, s + 1] for some s, for rising integers [B, S + 1]."""
    return rule("packed", _integers("packed: offsets", offsets, 2))


def ragged(
    q_offsets: Tensor, k_offsets: Tensor, left: int | None = None, right: int | None = None
) -> Pattern:
    """Packed sequences whose queries and keys each have their own rising offsets [B, S + 1].

    The last query of a sequence sits at its last key. Each query sees the keys of its sequence from
    `left` before it to `right` after it; None is no bound, and `right=0` is causal.
    """
    return rule(
        "ragged",
        _integers("ragged: q_offsets", q_offsets, 2),
        _integers("ragged: k_offsets", k_offsets, 2),
        numbers=(2**31 if left is None else left, 2**31 if right is None else right),
    )


def global_tokens(is_global: Tensor) -> Pattern:
    """is_global[b, i] or is_global[b, j], for flags [B, Nk]."""
    return rule("global_tokens", _flags("global_tokens: is_global", is_global, 2))


def buckets(q_ids: Tensor, k_ids: Tensor) -> Pattern:
    """The query and the key have equal ids, for integers [B, H, Nq] and [B, H, Nk]."""
    return rule(
        "buckets", _integers("buckets: q_ids", q_ids, 3), _integers("buckets: k_ids", k_ids, 3)
    )


def keep(q_keep: Tensor, k_keep: Tensor) -> Pattern:
    """The query and the key are both kept, for flags [B, H, Nq] and [B, H, Nk]."""
    return rule("keep", _flags("keep: q_keep", q_keep, 3), _flags("keep: k_keep", k_keep, 3))


def dilated(
    segment_size: int | Sequence[int], rate: int | Sequence[int], *, origins: Tensor | None = None
) -> Pattern:
    """i and j lie in one segment, at offsets that both equal the head's index modulo `rate`.

    Lists give several branches under one softmax, in which a pair counts once for each branch that
    holds it. They can be intersected with other patterns but not united. With `origins` [B],
    segments start at origins[b] and earlier tokens are hidden.
    """
    count = max([len(x) for x in (segment_size, rate) if isinstance(x, Sequence)] or [1])
    sizes = segment_size if isinstance(segment_size, Sequence) else [segment_size] * count
    rates = rate if isinstance(rate, Sequence) else [rate] * count
    if not sizes or len(sizes) != len(rates):
        raise ValueError(
            "dilated: segment_size and rate must have the same positive length, "
            f"got {segment_size} and {rate}"
        )
    tensors = () if origins is None else (_integers("dilated: origins", origins, 1),)
    pattern, *others = [
        rule("dilated", *tensors, numbers=x) for x in zip(sizes, rates, strict=True)
    ]
    for branch in others:
        pattern = join(pattern, branch, "branches")
    return pattern


def blocks(layout: Tensor, block_size: int) -> Pattern:
    """layout[b, h, i // block_size, j // block_size], for flags that cover every position."""
    return rule("blocks", _flags("blocks: layout", layout, 4), numbers=(block_size, 0))


def from_mask(mask: Tensor) -> Pattern:
    """As given, for flags that broadcast to [B, H, Nq, Nk]."""
    return rule("mask", _flags("from_mask: mask", mask, 4))
