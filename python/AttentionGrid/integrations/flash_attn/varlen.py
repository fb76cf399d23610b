"""flash-attn's functions for sequences that lie one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import patterns
from ...ops.internals import is_observed
from ...ops.paged import paged_attention
from .conventions import (
    Result,
    attend,
    band,
    check_axes,
    check_deterministic,
    check_integers,
    logits,
    reach,
)

_OP = "flash_attn_varlen_func"


def _can_read(offsets: Tensor) -> bool:
    return offsets.is_cpu and not is_observed()


@dataclass(frozen=True)
class _Batch:
    """Packed sequences as the rows of a batch. Places outside a sequence repeat other tokens."""

    starts: Tensor
    lengths: Tensor
    longest: int

    @staticmethod
    def of(side: str, offsets: Tensor, longest: int, total: int | None) -> "_Batch":
        lengths = offsets.diff()
        if _can_read(offsets):
            if offsets[0] < 0 or (lengths < 0).any() or offsets[-1] > (total or offsets[-1]):
                raise ValueError(
                    f"{_OP}: cu_seqlens_{side} must never fall and stay within the tokens of "
                    f"{side}, got {offsets}"
                )
            if lengths.max() > longest:
                raise ValueError(
                    f"{_OP}: max_seqlen_{side} must be at least {lengths.max()}, got {longest}"
                )
        return _Batch(offsets[:-1], lengths, longest)

    def only(self, rows: Tensor) -> "_Batch":
        lengths = self.lengths[rows]
        return _Batch(self.starts[rows], lengths, max(int(lengths.max()), 1))

    def pad(self, x: Tensor, at_end: bool) -> Tensor:
        """[total, ...] as [B, longest, ...], each sequence at the start or the end of its row."""
        first = self.starts + self.lengths - self.longest if at_end else self.starts
        return x[
            (first[:, None] + torch.arange(self.longest, device=x.device)).clamp(0, len(x) - 1)
        ]

    def gather(self, pages: Tensor, table: Tensor) -> Tensor:
        """Pages [P, S, ...] as [B, slots, ...], each sequence at the start of its row."""
        size = pages.shape[1]
        table = table[:, : -(-self.longest // size)]
        in_use = torch.arange(table.shape[1], device=table.device) * size < self.lengths[:, None]
        rows = pages.index_select(0, table.where(in_use, 0).flatten())
        return rows.unflatten(0, table.shape).flatten(1, 2)

    def ends(self) -> Tensor:
        """[B, longest]: where `pad(at_end=True)` puts tokens."""
        return torch.arange(-self.longest, 0, device=self.lengths.device) >= -self.lengths[:, None]

    def unpad(self, x: Tensor, row_ends: Tensor, total: int, fill: float) -> Tensor:
        """The tokens that lie before `row_ends` [B] in `x`. Those of no sequence get `fill`."""
        tokens, ends = torch.arange(total, device=x.device), self.starts + self.lengths
        row = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
        packed = x[(tokens - ends[row] + row_ends[row]).clamp(0, len(x) - 1)]
        inside = (self.starts[0] <= tokens) & (tokens < ends[-1])
        return packed.where(inside.view(-1, *[1] * (packed.ndim - 1)), fill)


def _of_like_lengths(
    queries: _Batch, keys: _Batch, pads_keys: bool
) -> Iterator[tuple[Tensor | slice, _Batch, _Batch]]:
    """Groups of sequences, with their indices, in which padding at most doubles the tokens."""
    sides = (queries, keys) if pads_keys else (queries,)
    if not (_can_read(queries.lengths) and _can_read(keys.lengths)) or all(
        len(x.lengths) * x.longest <= 2 * x.lengths.sum() for x in sides
    ):
        yield slice(None), queries, keys
        return
    powers = torch.stack([x.lengths.clamp(min=1).double().log2().ceil() for x in sides], 1)
    for group in powers.unique(dim=0):
        rows = (powers == group).all(1).nonzero()[:, 0]
        yield rows, queries.only(rows), keys.only(rows)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Computes attention within each of B sequences that lie one after another.

    The last query of each sequence sits at its last key.

    Args:
        q: The queries of all the sequences, `[total_q, H, D]`.
        k: The keys, `[total_k, Hkv, D]`, or with `block_table` pages `[P, S, Hkv, D]`.
        v: The values, in the layout of `k`.
        cu_seqlens_q: `[B + 1]` integers: where the queries of each sequence start, and where the
            last end.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: An upper bound on the number of queries in a sequence.
        max_seqlen_k: An upper bound on the number of keys in a sequence.
        dropout_p: As in [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.
        block_table: The pages of each sequence, `[B, M]`. They are read in place unless a gradient
            is needed, and allow no dropout.

    Returns:
        The output `[total_q, H, D]`. With `return_attn_probs`, a tuple of the output, the
        log-sum-exp `[H, total_q]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_varlen_func
        >>> q, k, v = torch.randn(3, 10, 4, 16)
        >>> offsets = torch.tensor([0, 4, 10], dtype=torch.int32)
        >>> flash_attn_varlen_func(q, k, v, offsets, offsets, 6, 6, causal=True).shape
        torch.Size([10, 4, 16])
    """
    check_axes(_OP, "total, H, D", q=q)
    check_axes(_OP, "total, H, D" if block_table is None else "P, S, H, D", k=k, v=v)
    check_integers(_OP, "B + 1", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if len(cu_seqlens_k) != len(cu_seqlens_q):
        raise ValueError(
            f"{_OP}: cu_seqlens_k must have the {len(cu_seqlens_q)} entries of cu_seqlens_q, "
            f"got {len(cu_seqlens_k)}"
        )
    check_deterministic(_OP, deterministic, q)
    if len(q) == 0 or len(k) == 0 or len(cu_seqlens_q) < 2:  # No pair is visible.
        if block_table is not None:
            k, v, cu_seqlens_k = k.flatten(0, 1), v.flatten(0, 1), torch.zeros_like(cu_seqlens_k)
        alibi_slopes = block_table = None
    options = logits(softmax_scale, softcap, alibi_slopes)

    # In one packed row, ALiBi finds the right distances only where queries and keys line up.
    if block_table is None and (
        alibi_slopes is None
        or (alibi_slopes.ndim == 1 and cu_seqlens_q is cu_seqlens_k and len(q) == len(k))
    ):
        pattern = patterns.ragged(cu_seqlens_q, cu_seqlens_k, *reach(_OP, causal, window_size))
        out, lse = attend(
            q[None], k[None], v[None], pattern, return_attn_probs, dropout=dropout_p, **options
        )
        out = out.squeeze(0).contiguous()
        return out if lse is None else (out, lse.squeeze(0), None)

    all_queries = _Batch.of("q", cu_seqlens_q, max(int(max_seqlen_q), 1), len(q))
    total_keys = len(k) if block_table is None else None
    all_keys = _Batch.of("k", cu_seqlens_k, int(max_seqlen_k), total_keys)
    count = len(all_queries.lengths)
    if block_table is not None:
        check_integers(_OP, f"{count}, M", block_table=block_table)
        if dropout_p:
            raise ValueError(f"{_OP}: dropout_p must be 0 with a block_table, got {dropout_p}")
    if alibi_slopes is not None and alibi_slopes.ndim == 2 and len(alibi_slopes) not in (1, count):
        raise ValueError(
            f"{_OP}: alibi_slopes must have shape [H] or [{count}, H], "
            f"got {list(alibi_slopes.shape)}"
        )
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    pads_keys = block_table is None or needs_gradient

    outs, lses, row_ends, size = [], [], torch.zeros(count, dtype=torch.int64, device=q.device), 0
    for rows, queries, keys in _of_like_lengths(all_queries, all_keys, pads_keys):
        pattern = band(_OP, causal, window_size)
        pattern &= patterns.from_mask(queries.ends()[:, None, :, None])
        padded = queries.pad(q, at_end=True)
        table = None if block_table is None else block_table[rows]
        if alibi_slopes is not None and alibi_slopes.shape[:-1] == (count,):
            options["alibi_slopes"] = alibi_slopes[rows]
        if pads_keys:
            pair = (keys.pad(x, False) if table is None else keys.gather(x, table) for x in (k, v))
            options |= {"kv_lengths": keys.lengths, "dropout": dropout_p}
            out, lse = attend(padded, next(pair), next(pair), pattern, return_attn_probs, **options)
        else:
            padded, k_pages, v_pages = (x.transpose(1, 2) for x in (padded, k, v))
            out, lse = paged_attention(
                padded, k_pages, v_pages, table, keys.lengths, pattern, **options
            )
            out = out.transpose(1, 2)
        outs.append(out.flatten(0, 1))
        lses += [lse.mT.flatten(0, 1)] if lse is not None and return_attn_probs else []
        row_ends[rows] = size + queries.longest * torch.arange(1, len(out) + 1, device=q.device)
        size += len(outs[-1])

    def packed(parts: list[Tensor], fill: float) -> Tensor:
        return all_queries.unpad(
            torch.cat(parts) if parts[1:] else parts[0], row_ends, len(q), fill
        )

    if not return_attn_probs:
        return packed(outs, 0)
    return packed(outs, 0), packed(lses, -torch.inf).T.contiguous(), None


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes attention within each sequence, from keys and values stacked in one tensor.

    Args:
        q: The queries of all the sequences, `[total_q, H, D]`.
        kv: The keys and the values, `[total_k, 2, Hkv, D]`.
        cu_seqlens_q: `[B + 1]` integers: where the queries of each sequence start, and where the
            last end.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: An upper bound on the number of queries in a sequence.
        max_seqlen_k: An upper bound on the number of keys in a sequence.
        dropout_p: As in [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        The output `[total_q, H, D]`. With `return_attn_probs`, a tuple of the output, the
        log-sum-exp `[H, total_q]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_varlen_kvpacked_func
        >>> q, kv = torch.randn(10, 4, 16), torch.randn(10, 2, 4, 16)
        >>> offsets = torch.tensor([0, 4, 10], dtype=torch.int32)
        >>> flash_attn_varlen_kvpacked_func(q, kv, offsets, offsets, 6, 6).shape
        torch.Size([10, 4, 16])
    """
    check_axes("flash_attn_varlen_kvpacked_func", "total, 2, H, D", kv=kv)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Computes self-attention within each sequence, from one stacked tensor.

    Args:
        qkv: The queries, the keys and the values, `[total, 3, H, D]`.
        cu_seqlens: `[B + 1]` integers: where each sequence starts, and where the last ends.
        max_seqlen: An upper bound on the length of a sequence.
        dropout_p: As in [`flash_attn_func`][AttentionGrid.integrations.flash_attn.flash_attn_func].
        softmax_scale: As in `flash_attn_func`.
        causal: As in `flash_attn_func`.
        window_size: As in `flash_attn_func`.
        softcap: As in `flash_attn_func`.
        alibi_slopes: As in `flash_attn_func`.
        deterministic: As in `flash_attn_func`.
        return_attn_probs: As in `flash_attn_func`.

    Returns:
        The output `[total, H, D]`. With `return_attn_probs`, a tuple of the output, the log-sum-exp
        `[H, total]` and None.

    Examples:
        >>> from AttentionGrid.integrations.flash_attn import flash_attn_varlen_qkvpacked_func
        >>> offsets = torch.tensor([0, 4, 10], dtype=torch.int32)
        >>> flash_attn_varlen_qkvpacked_func(torch.randn(10, 3, 4, 16), offsets, 6).shape
        torch.Size([10, 4, 16])
    """
    check_axes("flash_attn_varlen_qkvpacked_func", "total, 3, H, D", qkv=qkv)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
