"""Sorting and compacting tokens [B, N, H, D] by flags or ids [B, N, H]."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .checks import in_own_words
from .labels import as_flags, as_ids, check_labels
from .operator import Operator
from .tensors import Items


def _integers_like(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.int64)


class CompactionIndex(Operator):
    name = "compaction_index"
    required = ("keep",)
    residuals = ("index", "counts")
    batch_ranks: ClassVar = {"keep": 3}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        (keep,) = tensors
        return _integers_like(keep, *keep.shape), _integers_like(keep, *keep.shape[::2])


class SortBuckets(Operator):
    name = "sort_buckets"
    required = ("ids",)
    residuals = ("sorted_ids", "index")
    batch_ranks: ClassVar = {"ids": 3}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        (ids,) = tensors
        return _integers_like(ids, *ids.shape), _integers_like(ids, *ids.shape)


class PadIndex(Operator):
    name = "pad_index"
    required = ("index", "counts")
    options = ("int pad",)
    residuals = ("out",)
    batch_ranks: ClassVar = {"index": 3, "counts": 2}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        return (_integers_like(tensors[0], *tensors[0].shape),)


class MergePositions(Operator):
    name = "merge_positions"
    required = ("q_positions", "k_positions")
    options = ("int keys_first",)
    residuals = ("queries", "keys", "slots")
    batch_ranks: ClassVar = {"q_positions": 3, "k_positions": 3}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        q, k = tensors
        batch, queries, heads = q.shape
        lengths = (queries + k.shape[1], queries + k.shape[1], queries)
        return tuple(_integers_like(q, batch, length, heads) for length in lengths)


class GatherTokens(Operator):
    name = "gather_tokens"
    required = ("x", "index")
    results = ("out",)
    batch_ranks: ClassVar = {"x": 4, "index": 3}

    def allocate(self, tensors: Items, options: Items, count: int) -> Items:
        x, index = tensors
        return (x.new_empty((*index.shape, *x.shape[3:])),)

    def select_gradients(self, needed: Sequence[bool]) -> list[int]:
        return [0]


_compaction_index = CompactionIndex()
_sort_buckets = SortBuckets()
_pad_index = PadIndex()
_merge_positions = MergePositions()
_gather_tokens = GatherTokens()


def gather_tokens(x: Tensor, index: Tensor) -> Tensor:
    """x[b, index[b, m, h], h] as [B, M, H, D], with zeros where the index is negative."""
    return _gather_tokens((x, index), ())[0]


def merge_positions(q_positions: Tensor, k_positions: Tensor, keys_first: bool) -> Sequence[Tensor]:
    """Puts queries and keys on one axis, in the order of their positions [B, N, H].

    Returns the query and the key in each slot, or -1, and the slot of each query.
    """
    return _merge_positions((q_positions, k_positions), (1 if keys_first else 0,), 3)


@in_own_words()
def compact(
    x: Tensor, keep_tensor: Tensor, index: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Moves the kept tokens of each head to the front, and cuts off what no head needs.

    Args:
        x: [B, N, H, D].
        keep_tensor: [B, N, H], 1 for a token that is kept and 0 for one that is dropped.
        index: the index from an earlier call with the same flags, to order `x` in the same way.

    Returns:
        The tokens [B, M, H, D], their positions [B, M, H] and how many are kept [B, H]. M is the
        largest count; a head that keeps fewer is filled up with its earliest dropped tokens.
    """
    check_labels("compact", "keep_tensor", keep_tensor, "x", x)
    order, counts = _compaction_index((as_flags("compact", "keep_tensor", keep_tensor),), (), 2)
    if index is None:
        longest = counts.max().item() if counts.numel() else 0
        index = order.narrow(1, 0, longest)  # type: ignore[arg-type]
    return gather_tokens(x, as_ids("compact", "index", index)), index, counts


@in_own_words(counts="indices_per_head")
def pad_index(index: Tensor, indices_per_head: Tensor, pad_idx: int = -1) -> Tensor:
    """A copy of `index` [B, M, H] with `pad_idx` in the slots past each count [B, H]."""
    counts = as_ids("pad_index", "indices_per_head", indices_per_head)
    return _pad_index((as_ids("pad_index", "index", index), counts), (pad_idx,))[0]


@in_own_words(x="qkv", ids="qkv_bucket_idx")
def sort_bucketed_attention(qkv: Tensor, qkv_bucket_idx: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the tokens [B, N, H, D] of each head by their buckets [B, N, H], stably.

    Returns the sorted tokens, their buckets and their original positions.
    """
    op = "sort_bucketed_attention"
    check_labels(op, "qkv_bucket_idx", qkv_bucket_idx, "qkv", qkv)
    ids, index = _sort_buckets((as_ids(op, "qkv_bucket_idx", qkv_bucket_idx),), (), 2)
    return gather_tokens(qkv, index), ids.to(qkv_bucket_idx.dtype), index
