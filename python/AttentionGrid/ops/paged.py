"""Attention over a cache that is kept in pages."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..patterns import Pattern
from .checks import (
    in_own_words,
    name_bad_input,
    require_one_device,
    require_operands,
    require_pattern,
    require_tensors,
)
from .internals import is_observed
from .tensors import Items, accumulator_dtype, autocast_all, cast, empty_output

_OPTIONAL = ("page_table", "new_k", "new_v", "new_lengths", "kv_lengths", "alibi_slopes", "sinks")
_SCHEMA = (
    "(Tensor q, Tensor(a!) k_pages, Tensor(b!) v_pages, "
    + "".join(f"Tensor? {name}, " for name in _OPTIONAL)
    + "Tensor[] more, SymInt[] pattern, bool causal, float? scale, float? softcap)"
    + " -> (Tensor, Tensor)"
)
_NAME = "paged_attention"
_TENSORS = ("q", "k_pages", "v_pages", *_OPTIONAL)
_DECLARED = len(_TENSORS)


def _allocate(q: Tensor, v_pages: Tensor) -> tuple[Tensor, Tensor]:
    return empty_output(q, v_pages), q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype))


def _allocate_only(*arguments: Any) -> tuple[Tensor, Tensor]:
    require_one_device(_NAME, _TENSORS, (*arguments[:_DECLARED], *arguments[_DECLARED]))
    return _allocate(arguments[0], arguments[2])


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = (*arguments[:_DECLARED], *arguments[_DECLARED]), arguments[_DECLARED + 1 :]
    try:
        results = _allocate(tensors[0], tensors[2])
    except Exception:
        name_bad_input(_native.paged_attention, tensors, options)
        raise
    _native.paged_attention(tensors, options, results)
    return results


_op = torch.library.custom_op(
    "attentiongrid::paged_attention",
    _run,
    mutates_args=("k_pages", "v_pages"),
    schema=_SCHEMA,
    tags=(torch.Tag.needs_exact_strides,),
)
_op.register_fake(_allocate_only)


@in_own_words(k="k_pages", v="v_pages")
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor | None,
    kv_lengths: Tensor | None,
    pattern: Pattern | None = None,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    new_lengths: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention` over keys and values that lie in P pages of S tokens. It has no gradient.

    Args:
        q: [B, H, Nq, D].
        k_pages: [P, Hkv, S, D].
        v_pages: [P, Hkv, S, Dv].
        page_table: integers [B, M]. Key j of sequence b is row j % S of page
            page_table[b, j // S], and Nk = M * S. With None, page b holds all of sequence b.
        kv_lengths: integers [B], the new tokens included; None is Nk.
        new_k: [B, Hkv, n, D], written into the pages as the last n keys of each sequence.
        new_v: [B, Hkv, n, Dv], likewise.
        new_lengths: integers [B]; only the last so many of the n rows are written.

    Returns:
        The output [B, H, Nq, Dv] and the log-sum-exp [B, H, Nq].
    """
    require_tensors(_NAME, q=q)
    if pattern is not None:
        require_pattern(_NAME, pattern)
    q, new_k, new_v = autocast_all(q, new_k, new_v)
    real = accumulator_dtype(q.dtype)
    tensors: Items = (q, k_pages, v_pages, page_table, new_k, new_v, new_lengths, kv_lengths)
    tensors += (cast(alibi_slopes, real), cast(sinks, real))
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        raise ValueError(
            "paged_attention: has no gradient, so it must run under torch.no_grad(), "
            "got a tensor that requires one"
        )
    more, codes = ((), ()) if pattern is None else (pattern.tensors, pattern.codes)
    arguments = (*tensors, list(more), codes, causal, scale, softcap)
    if is_observed() or _native.plain_requires_grad(tensors + more, 3) is None:
        require_operands(_NAME, _TENSORS, 3, tensors + more)
        out, lse = _op(*arguments)
        return out, lse
    results = _run(*arguments)
    if new_k is not None:
        torch.autograd.graph.increment_version((k_pages, v_pages))
    return results
