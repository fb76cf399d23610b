"""The rules from which patterns are made."""

from collections.abc import Sequence
from functools import reduce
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
    """Shows each query the keys up to its own position: `j <= i`.

    Returns:
        The pattern.

    Examples:
        >>> ag.patterns.causal().to_dense(3, 3)[0, 0].int().tolist()
        [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    """
    return rule("causal")


def window(left: int, right: int = 0) -> Pattern:
    """Shows each query a sliding window of keys: `i - left <= j <= i + right`.

    Args:
        left: How many keys before its own position a query sees.
        right: How many keys after it. The default makes the window causal.

    Returns:
        The pattern.

    Examples:
        >>> ag.patterns.window(1).to_dense(3, 3)[0, 0].int().tolist()
        [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """
    return rule(
        "window", numbers=(whole_number("window: left", left), whole_number("window: right", right))
    )


def prefix(length: "int | AnyArray") -> Pattern:
    """Shows the first keys to every query: `j < length`.

    Args:
        length: One integer, or a tensor `[B]` with one for each sequence.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.prefix(2) | ag.patterns.causal()
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 0], [1, 1, 0], [1, 1, 1]]
    """
    value: Any = length
    if framework_of(value) is not None:
        return rule("prefix", _integers("prefix: length", value, 1))
    return rule("prefix", numbers=(whole_number("prefix: length", value), 0))


def padding(key_mask: AnyArray) -> Pattern:
    """Hides the same keys from every query of a sequence.

    Args:
        key_mask: Flags `[B, Nk]` that are true for the keys that stay visible.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.padding(torch.tensor([True, True, False]))
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 0], [1, 1, 0], [1, 1, 0]]
    """
    return rule("padding", _flags("padding: key_mask", key_mask, 2))


def documents(ids: AnyArray) -> Pattern:
    """Keeps each query within its document: `ids[b, i] == ids[b, j]`.

    Args:
        ids: The document of each token, as integers `[B, Nk]` in any order.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.documents(torch.tensor([7, 7, 3]))
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    return rule("documents", _integers("documents: ids", ids, 2))


def packed(offsets: AnyArray) -> Pattern:
    """Keeps each query within its sequence, among several that are packed end to end.

    A query sees a key if `offsets[b, s] <= i, j < offsets[b, s + 1]` for some s.

    Args:
        offsets: Where each sequence starts and the last one ends, as rising integers `[B, S + 1]`,
            like `cu_seqlens`.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.packed(torch.tensor([0, 2, 3]))
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    return rule("packed", _integers("packed: offsets", offsets, 2))


def ragged(
    q_offsets: AnyArray, k_offsets: AnyArray, left: int | None = None, right: int | None = None
) -> Pattern:
    """Is like `packed`, for sequences whose queries and keys have different lengths.

    The last query of a sequence sits at its last key.

    Args:
        q_offsets: The offsets of the queries, as rising integers `[B, S + 1]`.
        k_offsets: The offsets of the keys, in the same form.
        left: How many keys before its own position a query sees. None is no bound.
        right: How many keys after it. None is no bound, and 0 is causal.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.ragged(torch.tensor([0, 1, 2]), torch.tensor([0, 2, 3]))
        >>> pattern.to_dense(2, 3)[0, 0].int().tolist()
        [[1, 1, 0], [0, 0, 1]]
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
    """Shows the query in row r one run of keys: `begin[b, h, r] <= j < end[b, h, r]`.

    Args:
        begin: The first key of each query, as integers `[B, H, Nq]` of any value.
        end: The key after its last, in the same form.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.intervals(torch.tensor([0, 1]), torch.tensor([1, 3]))
        >>> pattern.to_dense(2, 3)[0, 0].int().tolist()
        [[1, 0, 0], [0, 1, 1]]
    """
    return rule(
        "intervals", _integers("intervals: begin", begin, 3), _integers("intervals: end", end, 3)
    )


def global_tokens(is_global: AnyArray) -> Pattern:
    """Lets some tokens see, and be seen by, all others: `is_global[b, i] or is_global[b, j]`.

    Args:
        is_global: Flags `[B, Nk]` that are true for the global tokens.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.global_tokens(torch.tensor([True, False, False]))
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 1], [1, 0, 0], [1, 0, 0]]
    """
    return rule("global_tokens", _flags("global_tokens: is_global", is_global, 2))


def buckets(q_ids: AnyArray, k_ids: AnyArray) -> Pattern:
    """Shows each query the keys that have its id, as hash attention does.

    Args:
        q_ids: The bucket of each query, as integers `[B, H, Nq]`.
        k_ids: The bucket of each key, as integers `[B, H, Nk]`.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.buckets(torch.tensor([5, 9]), torch.tensor([9, 5, 9]))
        >>> pattern.to_dense(2, 3)[0, 0].int().tolist()
        [[0, 1, 0], [1, 0, 1]]
    """
    return rule(
        "buckets", _integers("buckets: q_ids", q_ids, 3), _integers("buckets: k_ids", k_ids, 3)
    )


def keep(q_keep: AnyArray, k_keep: AnyArray) -> Pattern:
    """Shows a pair if both its query and its key are kept, as QK-sparse attention does.

    Args:
        q_keep: Flags `[B, H, Nq]` that are true for the queries to keep.
        k_keep: Flags `[B, H, Nk]` that are true for the keys to keep.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.keep(torch.tensor([1, 0]), torch.tensor([1, 0, 1]))
        >>> pattern.to_dense(2, 3)[0, 0].int().tolist()
        [[1, 0, 1], [0, 0, 0]]
    """
    return rule("keep", _flags("keep: q_keep", q_keep, 3), _flags("keep: k_keep", k_keep, 3))


def dilated(
    segment_size: int | Sequence[int],
    rate: int | Sequence[int],
    *,
    origins: "AnyArray | None" = None,
) -> Pattern:
    """Cuts the tokens into segments, and lets every `rate`-th token of one see the others.

    A query sees a key if both lie in one segment, at offsets that equal the head's index modulo
    `rate`. Lists give several branches under one softmax, as in LongNet, where a pair counts once
    for each branch that holds it. Branches can be intersected with other patterns but not united.

    Args:
        segment_size: The length of a segment, or one for each branch.
        rate: The dilation, or one for each branch.
        origins: Integers `[B]`. Segments then start at `origins[b]`, and earlier tokens are hidden.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.dilated(4, 2)
        >>> pattern.to_dense(4, 4)[0, 0].int().tolist()
        [[1, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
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
    branches = []
    for size, step in zip(sizes, rates, strict=True):
        numbers = whole_number("dilated: segment_size", size), whole_number("dilated: rate", step)
        branches.append(rule("dilated", *tensors, numbers=numbers))
    return reduce(lambda a, b: join(a, b, "branches"), branches)


def blocks(layout: AnyArray, block_size: int) -> Pattern:
    """Shows square blocks of pairs: `layout[b, h, i // block_size, j // block_size]`.

    Args:
        layout: Flags `[B, H, rows, columns]` that cover every position.
        block_size: The side of a block, in tokens.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.blocks(torch.tensor([[1, 0], [0, 1]]), 2)
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    numbers = (whole_number("blocks: block_size", block_size), 0)
    return rule("blocks", _flags("blocks: layout", layout, 4), numbers=numbers)


def selected(indices: AnyArray, block_size: int = 1) -> Pattern:
    """Shows each query the keys, or the blocks of keys, that are listed for it.

    The query in row r sees key j if `j // block_size` is among `indices[b, h, r]`.
    [`top_keys`][AttentionGrid.top_keys] makes such lists.

    Args:
        indices: Integers `[B, H, Nq, K]`. The order is free, a repeat counts once, and -1 is an
            empty slot. Any other index that names no key is an error on the CPU, and selects
            nothing on CUDA.
        block_size: How many keys an index stands for.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.selected(torch.tensor([[2, 0], [1, -1]]))
        >>> pattern.to_dense(2, 3)[0, 0].int().tolist()
        [[1, 0, 1], [0, 1, 0]]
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
    """Shows each query a window around it on a grid of one to three axes.

    The keys lie on the grid in row-major order. A window shifts at a border and never shrinks. Each
    option is one value, or one for each axis.

    Args:
        shape: The sizes of the axes, whose product is Nk.
        kernel_size: How many positions a query sees along an axis. Times `dilation`, it must fit
            the axis.
        stride: How many neighbouring queries share the window of the one in their middle. It is at
            most `kernel_size`.
        dilation: The distance between the positions that a query sees.
        causal: On such an axis the window ends at the query, and shrinks at the start.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.neighborhood(4, 3)
        >>> pattern.to_dense(4, 4)[0, 0].int().tolist()
        [[1, 1, 1, 0], [1, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 1]]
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
    """Shows the pairs that a dense mask marks.

    Args:
        mask: Flags that broadcast to `[B, H, Nq, Nk]` and are true for visible pairs.

    Returns:
        The pattern.

    Examples:
        >>> pattern = ag.patterns.from_mask(torch.eye(3, dtype=torch.bool))
        >>> pattern.to_dense(3, 3)[0, 0].int().tolist()
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    """
    return rule("mask", _flags("from_mask: mask", mask, 4))
