"""Which keys each query sees. Combine patterns with `&` and `|`.

Each function says when the query at position i sees key j. Flags are boolean or integer tensors, in
which 0 is false. A batch axis B or a head axis H may have size 1, and leading ones may be left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _native

__all__ = [
    "Pattern",
    "blocks",
    "buckets",
    "causal",
    "dilated",
    "documents",
    "from_mask",
    "global_tokens",
    "keep",
    "packed",
    "padding",
    "prefix",
    "window",
]

_KINDS = {name: code for code, name in enumerate(_native.PATTERN_KINDS)}


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """An expression over visibility rules. It refers to its tensors and does not copy them."""

    codes: tuple[int, ...]
    """Four for each node, in postfix order: its kind, two numbers and how many tensors it takes."""
    tensors: tuple[Tensor, ...]
    """Each has a leading batch axis."""

    def __and__(self, other: "Pattern") -> "Pattern":
        return self._join(other, "both") if isinstance(other, Pattern) else NotImplemented

    def __or__(self, other: "Pattern") -> "Pattern":
        return self._join(other, "either") if isinstance(other, Pattern) else NotImplemented

    def _join(self, other: "Pattern", kind: str) -> "Pattern":
        return Pattern(self.codes + other.codes + _rule(kind).codes, self.tensors + other.tensors)


def _rule(kind: str, *tensors: Tensor, numbers: tuple[int, int] = (0, 0)) -> Pattern:
    return Pattern((_KINDS[kind], *numbers, len(tensors)), tensors)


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
    return _rule("causal")


def window(left: int, right: int = 0) -> Pattern:
    """i - left <= j <= i + right."""
    return _rule("window", numbers=(left, right))


def prefix(length: int | Tensor) -> Pattern:
    """j < length, for one length or a tensor [B]."""
    if isinstance(length, Tensor):
        return _rule("prefix", _integers("prefix: length", length, 1))
    return _rule("prefix", numbers=(length, 0))


def padding(key_mask: Tensor) -> Pattern:
    """key_mask[b, j], for flags [B, Nk]."""
    return _rule("padding", _flags("padding: key_mask", key_mask, 2))


def documents(ids: Tensor) -> Pattern:
    """ids[b, i] == ids[b, j], for integers [B, Nk] in any order."""
    return _rule("documents", _integers("documents: ids", ids, 2))


def packed(offsets: Tensor) -> Pattern:
    """offsets[b, s] <= i, j < offsets[b, s + 1] for some s, for rising integers [B, S + 1]."""
    return _rule("packed", _integers("packed: offsets", offsets, 2))


def global_tokens(is_global: Tensor) -> Pattern:
    """is_global[b, i] or is_global[b, j], for flags [B, Nk]."""
    return _rule("global_tokens", _flags("global_tokens: is_global", is_global, 2))


def buckets(q_ids: Tensor, k_ids: Tensor) -> Pattern:
    """The query and the key have equal ids, for integers [B, H, Nq] and [B, H, Nk]."""
    return _rule(
        "buckets", _integers("buckets: q_ids", q_ids, 3), _integers("buckets: k_ids", k_ids, 3)
    )


def keep(q_keep: Tensor, k_keep: Tensor) -> Pattern:
    """The query and the key are both kept, for flags [B, H, Nq] and [B, H, Nk]."""
    return _rule("keep", _flags("keep: q_keep", q_keep, 3), _flags("keep: k_keep", k_keep, 3))


def dilated(
    segment_size: int | Sequence[int], rate: int | Sequence[int], *, origins: Tensor | None = None
) -> Pattern:
    """i and j lie in one segment, at offsets that both equal the head's index modulo `rate`.

    Lists give several branches under one softmax, in which a pair counts once for each branch that
    holds it. They can be intersected with other patterns but not united. With `origins` [B],
    segments start at origins[b] and earlier tokens are hidden.
    """
    sizes = list(segment_size) if isinstance(segment_size, Sequence) else None
    rates = list(rate) if isinstance(rate, Sequence) else [rate] * len(sizes or [0])
    if not isinstance(segment_size, Sequence):
        sizes = [segment_size] * len(rates)
    if not sizes or len(sizes) != len(rates):
        raise ValueError(
            "dilated: segment_size and rate must have the same positive length, "
            f"got {segment_size} and {rate}"
        )
    tensors = () if origins is None else (_integers("dilated: origins", origins, 1),)
    pattern, *others = [
        _rule("dilated", *tensors, numbers=x) for x in zip(sizes, rates, strict=True)
    ]
    for branch in others:
        pattern = pattern._join(branch, "branches")
    return pattern


def blocks(layout: Tensor, block_size: int) -> Pattern:
    """layout[b, h, i // block_size, j // block_size], for flags that cover every position."""
    return _rule("blocks", _flags("blocks: layout", layout, 4), numbers=(block_size, 0))


def from_mask(mask: Tensor) -> Pattern:
    """As given, for flags that broadcast to [B, H, Nq, Nk]."""
    return _rule("mask", _flags("from_mask: mask", mask, 4))
