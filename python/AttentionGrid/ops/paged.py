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
    """Computes [`attention`][AttentionGrid.attention] over keys and values that lie in pages.

    The pool has P pages of S tokens. The call can first write new tokens into them, in place. It
    has no gradient, so tensors that require one are taken only under `torch.no_grad()`.

    Args:
        q: The queries, `[B, H, Nq, D]`.
        k_pages: The pool of keys, `[P, Hkv, S, D]`.
        v_pages: The pool of values, `[P, Hkv, S, Dv]`. The pages and the new tokens may be rows
            from [`quantize_kv`][AttentionGrid.quantize_kv].
        page_table: Integers `[B, M]`. Key j of sequence b is row `j % S` of the page
            `page_table[b, j // S]`, and Nk is `M * S`. With None, page b holds all of sequence b.
        kv_lengths: The number of keys of each sequence, the new ones included, `[B]`. None stands
            for Nk.
        pattern: Which keys each query sees, from `AttentionGrid.patterns`.
        new_k: Keys `[B, Hkv, n, D]` that are written into the pages as the last n of each sequence.
        new_v: Their values, `[B, Hkv, n, Dv]`.
        new_lengths: Integers `[B]`. Of each sequence's n new rows, only the last so many are
            written.
        causal: Whether to hide the keys after each query's position.
        **scores: `scale`, `softcap`, `bias`, `relative_bias`, `alibi_slopes` and `sinks`, as for
            [`attention`][AttentionGrid.attention].

    Returns:
        The output `[B, H, Nq, Dv]` and the log-sum-exp `[B, H, Nq]`.

    Examples:
        >>> k_pages, v_pages = torch.zeros(2, 4, 1, 16, 8)
        >>> table, lengths = torch.tensor([[3, 0]]), torch.tensor([17])
        >>> q, k, v = torch.ones(3, 1, 1, 1, 8)
        >>> out, lse = ag.paged_attention(q, k_pages, v_pages, table, lengths, new_k=k, new_v=v)
        >>> k_pages[0, 0, :2, 0]  # The 17th token is the first of the sequence's second page.
        tensor([1., 0.])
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
