"""Attention over a cache that is kept in pages."""

from typing import Unpack

from torch import Tensor

from ..patterns import Pattern
from .attention import ScoreOptions
from .operator import InPlaceOperator

_paged = InPlaceOperator("paged_attention", lowered=("q", "new_k", "new_v")).called(
    "paged_attention", k="k_pages", v="v_pages"
)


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
    **scores: Unpack[ScoreOptions],
) -> tuple[Tensor, Tensor]:
    """`attention` over keys and values that lie in P pages of S tokens. It has no gradient.

    Args:
        q: [B, H, Nq, D].
        k_pages: [P, Hkv, S, D].
        v_pages: [P, Hkv, S, Dv]. The pages and the new tokens may be rows from `quantize_kv`.
        page_table: integers [B, M]. Key j of sequence b is row j % S of page
            page_table[b, j // S], and Nk = M * S. With None, page b holds all of sequence b.
        kv_lengths: integers [B], the new tokens included; None is Nk.
        new_k: [B, Hkv, n, D], written into the pages as the last n keys of each sequence.
        new_v: [B, Hkv, n, Dv], likewise.
        new_lengths: integers [B]; only the last so many of the n rows are written.
        scores: `scale`, `softcap`, `sinks`, `alibi_slopes` and the biases, as for `attention`.

    Returns:
        The output [B, H, Nq, Dv] and the log-sum-exp [B, H, Nq].
    """
    arguments = _paged.bind(
        q=q,
        k=k_pages,
        v=v_pages,
        page_table=page_table,
        kv_lengths=kv_lengths,
        pattern=pattern,
        new_k=new_k,
        new_v=new_v,
        new_lengths=new_lengths,
        causal=causal,
        **scores,
    )
    out, lse = _paged.call(arguments)
    return out, lse
