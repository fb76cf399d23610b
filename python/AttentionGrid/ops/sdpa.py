"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

from . import attention
from .checks import require_flags, require_tensor, require_tensors

_NAME = "scaled_dot_product_attention"
attention_op = attention.attention_op.called(
    _NAME,
    q="query",
    k="key",
    v="value",
    mask="attn_mask",
    bias="attn_mask",
    dropout="dropout_p",
    causal="is_causal",
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replaces `torch.nn.functional.scaled_dot_product_attention`, with the same arguments.

    It broadcasts as PyTorch's function does, and has its causal rule. It differs in three ways:
    `attn_mask` and `is_causal` may be given together, dropout draws other random numbers, and
    jagged nested tensors work on the CPU too.

    Args:
        query: The queries, `[..., Nq, D]`.
        key: The keys, `[..., Nk, D]`.
        value: The values, `[..., Nk, Dv]`.
        attn_mask: Booleans in which True is visible, or floats that are added to the logits,
            broadcast to `[..., Nq, Nk]`. It may also be a `CausalBias` of
            `torch.nn.attention.bias`.
        dropout_p: The probability of dropping a weight after the softmax.
        is_causal: Whether query i sees only the keys up to i, however many keys there are. With
            `Nq != Nk` this differs from `causal` of [`attention`][AttentionGrid.attention].
        scale: The factor of q·k. The default is `1 / sqrt(D)`.
        enable_gqa: Whether groups of query heads share a key and value head. The heads are the
            third axis from the end.

    Returns:
        The output `[..., Nq, Dv]`.

    Examples:
        >>> q, k, v = torch.randn(3, 2, 4, 10, 16)
        >>> ours = ag.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> torch.allclose(ours, theirs, atol=1e-5)
        True
    """
    top_left = True
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        top_left = attn_mask.variant.name == "UPPER_LEFT"  # type: ignore[attr-defined]
        if is_causal:
            raise ValueError(f"{_NAME}: is_causal must be False beside a CausalBias, got True")
        attn_mask, is_causal = None, True

    if attn_mask is not None:
        require_tensor(_NAME, "attn_mask", attn_mask)
    if enable_gqa is not False:
        require_flags(_NAME, enable_gqa=enable_gqa)
    try:
        q, k, v = query.size(), key.size(), value.size()
    except (AttributeError, RuntimeError, TypeError):
        require_tensors(_NAME, query=query, key=key, value=value)
        raise
    leading = None
    if not (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    ):
        require_tensors(_NAME, query=query, key=key, value=value)
        leading = _leading_shape(query, key, value, enable_gqa)
        query, key, value, attn_mask = _with_four_axes(leading, query, key, value, attn_mask)

    mask, bias = None, attn_mask
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        mask, bias = attn_mask, None
    arguments = attention_op.bind(
        q=query,
        k=key,
        v=value,
        mask=mask,
        bias=bias,
        causal=is_causal,
        top_left=top_left,
        scale=scale,
        dropout=dropout_p,
    )
    out = attention_op.call(arguments)[0]
    return out if leading is None else out.view(*leading, *out.shape[2:])


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """All but the last two axes of the output."""
    least = 3 if grouped else 2
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < least:
            raise ValueError(
                f"{_NAME}: {name} must have at least {least} axes, got {list(x.shape)}"
            )
    shapes = [query.shape[:-2]]
    for name, x in (("key", key), ("value", value)):
        shape = (*x.shape[:-3], 1) if grouped else x.shape[:-2]
        pairs = [pair for other in shapes for pair in zip(shape[::-1], other[::-1], strict=False)]
        uneven = grouped and (x.shape[-3] == 0 or query.shape[-3] % x.shape[-3] != 0)
        if uneven or any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ValueError(
                f"{_NAME}: the leading axes of {name} must broadcast with the others (with "
                "enable_gqa=True, its heads must divide the query's), got query "
                f"{list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
            )
        shapes.append(torch.Size(shape))
    return tuple(torch.broadcast_shapes(*shapes))


def _with_four_axes(
    leading: tuple[int, ...], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The last leading axis becomes the heads, and the others together the batch."""
    batch, heads = leading[:-1], leading[-1] if leading else 1

    def heads_of(x: Tensor) -> int:
        return x.shape[-3] if x.ndim > 2 else 1

    def flatten(x: Tensor, count: int) -> Tensor:
        if heads_of(x) not in (1, count):
            x = x.repeat_interleave(count // heads_of(x), dim=-3)
        tail = (count, *x.shape[-2:])
        return x.expand(*batch, *tail).reshape(math.prod(batch), *tail)

    if mask is not None and mask.ndim > len(leading) + 2:
        raise ValueError(
            f"{_NAME}: attn_mask must have at most {len(leading) + 2} axes, got {list(mask.shape)}"
        )
    if mask is not None and mask.ndim > 3 and len(batch) > 1:
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else flatten(mask, heads_of(mask))
    fewer, more = heads_of(key), heads_of(value)
    if fewer > more:
        fewer, more = more, fewer
    kv_heads = more if fewer > 0 and more % fewer == 0 else heads
    return flatten(query, heads), flatten(key, kv_heads), flatten(value, kv_heads), mask
