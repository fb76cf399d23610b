"""Ring attention: its arguments, and what all ranks must agree on."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.attention import attention
from ..ops.tensors import accumulator_dtype, as_stored, autocast, cast, draw_seed
from .ranks import Ranks, never_compiled
from .ring import Ring, RingAttention
from .schedule import Visibility
from .sharding import collect
from .split import Layout, Split, check_layout

_OP = "ring_attention"
_UNBOUNDED = 2**62


def _check_shards(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not isinstance(x, Tensor):
            raise TypeError(f"{_OP}: {name} must be a tensor, got {type(x).__name__}")
        if x.ndim != 4:
            raise ValueError(f"{_OP}: {name} must have shape [B, H, N, D], got {list(x.shape)}")
    if k.shape[2] != q.shape[2]:
        raise ValueError(f"{_OP}: k must have the {q.shape[2]} tokens of q, got {k.shape[2]}")
    try:
        with torch.no_grad():
            attention(q[:, :, :0], k, v, **options)  # With no queries, this only checks.
    except (TypeError, ValueError) as error:
        raise type(error)(f"{_OP}: {str(error).removeprefix('attention: ')}") from None


def _describe_tokens(name: str, x: Tensor | None, q: Tensor) -> str:
    """Checks one integer or flag for each token."""
    if x is None:
        return "None"
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{_OP}: {name} must be a boolean or integer tensor, got {got}")
    as_stored(_OP, name, x)
    batch, _, length, _ = q.shape
    if x.shape not in ((batch, length), (1, length), (length,)) or x.device != q.device:
        raise ValueError(
            f"{_OP}: {name} must be this rank's shard, [B={batch} or 1, N={length}] on {q.device}, "
            f"got {list(x.shape)} on {x.device}"
        )
    return f"[{len(torch.atleast_2d(x))}, N]"


def _bounds(window: int | tuple[int, int] | None) -> tuple[int, int]:
    if window is None:
        return _UNBOUNDED, _UNBOUNDED
    pair = window if isinstance(window, tuple | list) else (window, 0)
    if len(pair) != 2 or not all(type(x) is int and x >= 0 for x in pair):
        raise ValueError(
            f"{_OP}: window must be left or (left, right), integers of 0 or more, got {window!r}"
        )
    return min(pair[0], _UNBOUNDED), min(pair[1], _UNBOUNDED)


@never_compiled
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    causal: bool = False,
    window: int | tuple[int, int] | None = None,
    documents: Tensor | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    layout: Layout = "zigzag",
) -> Tensor:
    """Computes attention over a sequence that is split among the ranks of a group.

    Each rank passes its shard of n tokens, as [`shard`][AttentionGrid.distributed.shard] cuts it,
    and gets its shard of what [`attention`][AttentionGrid.attention] would give. Every rank must
    make the call, and must run its backward pass. The sequence may have any length, even one that
    leaves some ranks no token.

    Args:
        q: This rank's queries, `[B, H, n, D]`.
        k: Its keys, `[B, Hkv, n, D]`, where Hkv divides H.
        v: Its values, `[B, Hkv, n, Dv]`.
        group: The ranks that share the sequence. By default these are all ranks.
        causal: Whether to hide the keys after each query.
        window: `left` or `(left, right)`, as in [`window`][AttentionGrid.patterns.window].
        documents: This rank's shard of integer ids, `[B or 1, n]`. A query sees the keys with its
            id.
        key_mask: This rank's shard of flags, `[B or 1, n]`. False hides a key, such as padding.
        scale: The factor of q·k, which is 1 / sqrt(D) by default.
        softcap: Turns each score s into `softcap * tanh(s / softcap)`.
        sinks: One more logit in each row's denominator, `[H]`, the same on all ranks. As for any
            shared parameter, its gradient is the sum of those on the ranks.
        dropout: The probability of dropping a weight. The mask is not the one that a single process
            would draw.
        layout: How the sequence is cut, "zigzag" or "contiguous". Give the same one to every
            function.

    Returns:
        This rank's output `[B, H, n, Dv]`, in the memory order of q.

    Raises:
        ValueError: On every rank, if the ranks differ in shapes or options, or if one has bad
            input. The group stays usable.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> q, k, v = ag.distributed.shard(torch.randn(3, 1, 2, 8, 4), dim=3)
        >>> ag.distributed.ring_attention(q, k, v, causal=True).shape
        torch.Size([1, 2, 8, 4])
        >>> dist.destroy_process_group()
    """
    ranks = Ranks(_OP, group, q)
    q, k, v = autocast(q), autocast(k), autocast(v)

    def describe() -> tuple[dict[str, Any], int]:
        nonlocal q, k, v, sinks
        named = {"q": q, "k": k, "v": v, "sinks": sinks}
        q, k, v, sinks = (as_stored(_OP, name, x) for name, x in named.items())
        _check_shards(q, k, v, scale=scale, softcap=softcap, sinks=sinks, dropout=dropout)
        check_layout(_OP, layout)
        ranks.check_device("q", q)
        needs_gradient = any(x is not None and x.requires_grad for x in (q, k, v, sinks))
        facts = {
            f"the shape of {name}": "[{0}, {1}, N, {3}]".format(*x.shape)
            for name, x in zip("qkv", (q, k, v), strict=True)
        } | {
            "the dtype": str(q.dtype),
            "the device": q.device.type,
            "causal": bool(causal),
            "window": None if window is None else _bounds(window),
            "documents": _describe_tokens("documents", documents, q),
            "key_mask": _describe_tokens("key_mask", key_mask, q),
            "scale": None if scale is None else float(scale),
            "softcap": None if softcap is None else float(softcap),
            "sinks": None if sinks is None else "[H]",
            "dropout": float(dropout),
            "layout": layout,
            "the need for a gradient": torch.is_grad_enabled() and needs_gradient,
        }
        return facts, q.shape[2]

    lengths, call = ranks.agree(describe)
    split = Split.of_shards(_OP, lengths, layout)

    def whole(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return None if x is None else collect(torch.atleast_2d(x).to(dtype), 1, ranks, split)

    left, right = (min(bound, split.length) for bound in _bounds(window))
    visibility = Visibility(
        left, 0 if causal else right, whole(documents, torch.int64), whole(key_mask, torch.bool)
    )
    seed = draw_seed(q.device) if dropout else None
    ring = Ring(ranks, call, split, visibility, scale, softcap, dropout, seed)
    return RingAttention.apply(ring, q, k, v, cast(sinks, accumulator_dtype(q.dtype)))
