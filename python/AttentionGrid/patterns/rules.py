"""The rules from which patterns are made."""

from collections.abc import Sequence
from typing import Any

from .frameworks import AnyArray, framework_of
from .pattern import Pattern, join, rule, whole_number


def _integers(name: str, x: Any, rank: int, as_flags: bool = False) -> AnyArray:
    framework = framework_of(x)
    converted = None if framework is None else framework.convert(x, as_flags)
    if converted is None:
        got = type(x).__name__ if framework is None else x.dtype
        raise TypeError(
            f"{name} must be a boolean or integer tensor (strided, or a JAX array), got {got}"
        )
    return converted[(None,) * (rank - x.ndim)] if x.ndim < rank else converted


def _flags(name: str, x: AnyArray, rank: int) -> AnyArray:
    return _integers(name, x, rank, True)


def causal() -> Pattern:
    """j <= i."""
    return rule("causal")


def window(left: int, right: int = 0) -> Pattern:
    """i - left <= j <= i + right."""
    return rule(
        "window", numbers=(whole_number("window: left", left), whole_number("window: right", right))
    )


def prefix(length: "int | AnyArray") -> Pattern:
    """j < length, for one length or a tensor [B]."""
    value: Any = length
    if framework_of(value) is not None:
        return rule("prefix", _integers("prefix: length", value, 1))
    return rule("prefix", numbers=(whole_number("prefix: length", value), 0))


def padding(key_mask: AnyArray) -> Pattern:
    """key_mask[b, j], for flags [B, Nk]."""
    return rule("padding", _flags("padding: key_mask", key_mask, 2))


def documents(ids: AnyArray) -> Pattern:
    """ids[b, i] == ids[b, j], for integers [B, Nk] in any order."""
    return rule("documents", _integers("documents: ids", ids, 2))


def packed(offsets: AnyArray) -> Pattern:
    """offsets[b, s] <= i, j < offsets[b, s + 1] for some s, for rising integers [B, S + 1]."""
    return rule("packed", _integers("packed: offsets", offsets, 2))


def ragged(
    q_offsets: AnyArray, k_offsets: AnyArray, left: int | None = None, right: int | None = None
) -> Pattern:
    """Packed sequences whose queries and keys each have their own rising offsets [B, S + 1].

    The last query of a sequence sits at its last key. Each query sees the keys of its sequence from
    `left` before it to `right` after it; None is no bound, and `right=0` is causal.
    """
    return rule(
        "ragged",
        _integers("ragged: q_offsets", q_offsets, 2),
        _integers("ragged: k_offsets", k_offsets, 2),
        numbers=(
            2**31 if left is None else whole_number("ragged: left", left),
            2**31 if right is None else whole_number("ragged: right", right),
        ),
    )


def intervals(begin: AnyArray, end: AnyArray) -> Pattern:
    """begin[b, h, r] <= j < end[b, h, r] for the query in row r, for any integers [B, H, Nq]."""
    return rule(
        "intervals", _integers("intervals: begin", begin, 3), _integers("intervals: end", end, 3)
    )


def global_tokens(is_global: AnyArray) -> Pattern:
    """is_global[b, i] or is_global[b, j], for flags [B, Nk]."""
    return rule("global_tokens", _flags("global_tokens: is_global", is_global, 2))


def buckets(q_ids: AnyArray, k_ids: AnyArray) -> Pattern:
    """The query and the key have equal ids, for integers [B, H, Nq] and [B, H, Nk]."""
    return rule(
        "buckets", _integers("buckets: q_ids", q_ids, 3), _integers("buckets: k_ids", k_ids, 3)
    )


def keep(q_keep: AnyArray, k_keep: AnyArray) -> Pattern:
    """The query and the key are both kept, for flags [B, H, Nq] and [B, H, Nk]."""
    return rule("keep", _flags("keep: q_keep", q_keep, 3), _flags("keep: k_keep", k_keep, 3))


def dilated(
    segment_size: int | Sequence[int],
    rate: int | Sequence[int],
    *,
    origins: "AnyArray | None" = None,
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
        rule(
            "dilated",
            *tensors,
            numbers=(
                whole_number("dilated: segment_size", size),
                whole_number("dilated: rate", step),
            ),
        )
        for size, step in zip(sizes, rates, strict=True)
    ]
    for branch in others:
        pattern = join(pattern, branch, "branches")
    return pattern


def blocks(layout: AnyArray, block_size: int) -> Pattern:
    """layout[b, h, i // block_size, j // block_size], for flags that cover every position."""
    numbers = (whole_number("blocks: block_size", block_size), 0)
    return rule("blocks", _flags("blocks: layout", layout, 4), numbers=numbers)


def selected(indices: AnyArray, block_size: int = 1) -> Pattern:
    """j // block_size is among indices[b, h, r] for the query in row r, for integers [B, H, Nq, K].

    -1 is an empty slot. The order is free, and a repeat counts once.

    Example:
        >>> attention(q, k, v, patterns.selected(top_keys(index_q, index_k, weights, 64)[:, None]))
    """
    numbers = (whole_number("selected: block_size", block_size), 0)
    return rule("selected", _integers("selected: indices", indices, 4), numbers=numbers)


def _each_axis(name: str, x: Any, axes: int) -> list[int]:
    values = x if isinstance(x, Sequence) else [x] * axes
    if len(values) != axes:
        raise ValueError(
            f"neighborhood: {name} must be one value, or one for each of the {axes} axes, got {x}"
        )
    return [whole_number(f"neighborhood: {name}", value) for value in values]


def neighborhood(
    shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
) -> Pattern:
    """The keys lie row-major on a grid of one to three axes, and j is near i on each.

    A window shifts at a border and never shrinks. Each option is one value, or one for each axis.

    Args:
        shape: the sizes of the axes, whose product is Nk.
        kernel_size: how many positions a query sees along an axis.
        stride: so many neighbouring queries share the window of the one in their middle.
        dilation: the distance between the positions that a query sees.
        causal: on such an axis the window ends at the query, and shrinks at the start.

    Example:
        >>> attention(q, k, v, patterns.neighborhood((56, 56), 7))
    """
    axes = len(shape) if isinstance(shape, Sequence) else 1
    if not 1 <= axes <= 3:
        raise ValueError(f"neighborhood: shape must have 1 to 3 axes, got {shape}")
    options = {"shape": shape, "kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    columns = [_each_axis(name, x, axes) for name, x in (options | {"causal": causal}).items()]
    codes: tuple[int, ...] = ()
    for size, kernel, step, spacing, ordered in zip(*columns, strict=True):
        for pair in ((size, kernel), (step, spacing), (int(ordered), 0)):
            codes += rule("numbers", numbers=pair).codes
    return Pattern(codes + rule("neighborhood").codes, ())


def from_mask(mask: AnyArray) -> Pattern:
    """As given, for flags that broadcast to [B, H, Nq, Nk]."""
    return rule("mask", _flags("from_mask: mask", mask, 4))
