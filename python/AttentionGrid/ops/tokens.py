"""Sorting and compacting tokens [B, N, H, D] by flags or ids [B, N, H]."""

from collections.abc import Sequence

from torch import Tensor

from .labels import as_flags, as_ids, check_labels
from .operator import Operator

gather_op = Operator("gather_tokens")
_merge_positions = Operator("merge_positions")
_compaction_index = Operator("compaction_index").called("compact", keep="keep_tensor")
_gather_kept = gather_op.called("compact")
_pad_index = Operator("pad_index").called("pad_index", counts="indices_per_head", pad="pad_idx")
_sort = Operator("sort_buckets").called("sort_bucketed_attention", ids="qkv_bucket_idx")
_gather_sorted = gather_op.called("sort_bucketed_attention", x="qkv")


def gather_tokens(x: Tensor, index: Tensor, op: Operator = gather_op) -> Tensor:
    """x[b, index[b, m, h], h] as [B, M, H, D], with zeros where the index is negative."""
    return op(x=x, index=index)[0]


def merge_positions(q_positions: Tensor, k_positions: Tensor, keys_first: bool) -> Sequence[Tensor]:
    """Puts queries and keys on one axis, in the order of their positions [B, N, H].

    Returns the query and the key in each slot, or -1, and the slot of each query.
    """
    return _merge_positions(
        3, q_positions=q_positions, k_positions=k_positions, keys_first=bool(keys_first)
    )


def compact(
    x: Tensor, keep_tensor: Tensor, index: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Moves the kept tokens of each head to the front, and cuts off the slots that no head needs.

    Args:
        x: The tokens, `[B, N, H, D]`.
        keep_tensor: 1 for a token that is kept and 0 for one that is dropped, `[B, N, H]` in any
            dtype.
        index: The positions from an earlier call with the same flags, to order `x` in the same way.

    Returns:
        The tokens `[B, M, H, D]`, their original positions `[B, M, H]`, and how many each head
        keeps, `[B, H]`. M is the largest count. A head that keeps fewer is filled up with its
        earliest dropped tokens.

    Examples:
        >>> x, keep = torch.randn(1, 4, 1, 8), torch.tensor([0, 1, 0, 1]).view(1, 4, 1)
        >>> kept, index, counts = ag.compact(x, keep)
        >>> index.flatten(), counts
        (tensor([1, 3]), tensor([[2]]))
    """
    check_labels("compact", "keep_tensor", keep_tensor, "x", x)
    order, counts = _compaction_index(2, keep=as_flags("compact", "keep_tensor", keep_tensor))
    if index is None:
        longest = counts.max().item() if counts.numel() else 0
        index = order.narrow(1, 0, longest)  # type: ignore[arg-type]
    return gather_tokens(x, as_ids("compact", "index", index), _gather_kept), index, counts


def pad_index(index: Tensor, indices_per_head: Tensor, pad_idx: int = -1) -> Tensor:
    """Marks the slots past each head's count as padding.

    Args:
        index: The positions from [`compact`][AttentionGrid.compact], `[B, M, H]`.
        indices_per_head: The counts from it, `[B, H]`.
        pad_idx: The value for the slots past each count.

    Returns:
        A copy of `index` with those slots replaced.

    Examples:
        >>> ag.pad_index(torch.tensor([1, 3, 0]).view(1, 3, 1), torch.tensor([[2]])).flatten()
        tensor([ 1,  3, -1])
    """
    counts = as_ids("pad_index", "indices_per_head", indices_per_head)
    return _pad_index(index=as_ids("pad_index", "index", index), counts=counts, pad=pad_idx)[0]


def sort_bucketed_attention(qkv: Tensor, qkv_bucket_idx: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the tokens of each head by their buckets, and keeps their order within a bucket.

    Args:
        qkv: The queries, keys or values, `[B, N, H, D]`.
        qkv_bucket_idx: Their buckets, `[B, N, H]`, as whole numbers of any dtype.

    Returns:
        The sorted tokens `[B, N, H, D]`, and their buckets and original positions, `[B, N, H]`
        each.

    Examples:
        >>> x, buckets = torch.randn(1, 4, 1, 8), torch.tensor([1, 0, 1, 0]).view(1, 4, 1)
        >>> x, buckets, index = ag.sort_bucketed_attention(x, buckets)
        >>> buckets.flatten(), index.flatten()
        (tensor([0, 0, 1, 1]), tensor([1, 3, 0, 2]))
    """
    op = "sort_bucketed_attention"
    check_labels(op, "qkv_bucket_idx", qkv_bucket_idx, "qkv", qkv)
    ids, index = _sort(2, ids=as_ids(op, "qkv_bucket_idx", qkv_bucket_idx))
    return gather_tokens(qkv, index, _gather_sorted), ids.to(qkv_bucket_idx.dtype), index
