"""Dilated attention (LongNet, arXiv 2307.02486)."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from .. import patterns
from ..checks import check_count, check_probability
from ..patterns import Pattern
from ..patterns.pattern import join
from .cache import KVCache, PagedKVCache
from .packing import Documents, find_documents
from .padding import leading_padding
from .plain import SelfAttention, SoftmaxOptions, both, static_pattern


def _branches(layer: nn.Module, **arguments: int | Sequence[int]) -> list[list[int]]:
    """Each argument as a list with one entry for each branch; a single number serves them all."""
    lists = [list(x) if isinstance(x, Sequence) else [x] for x in arguments.values()]
    count = max(1, *map(len, lists))
    for name, values in zip(arguments, lists, strict=True):
        if len(values) not in (1, count):
            raise ValueError(
                f"{type(layer).__name__}: {name} has {len(values)} entries; "
                f"expected one for each of {count} branches, or one for all"
            )
        values[:] = [check_count(layer, name, value) for value in values]
    return [values * (count // len(values)) for values in lists]


class LongNet(SelfAttention):
    """Dilated attention in several branches that share q, k, v and one softmax.

    A branch cuts the sequence into segments of `w` tokens, counted from its first token. Head `h`
    takes every `r`-th token of a segment from offset `h mod r`, and these tokens attend to each
    other. The cache keeps every token, but a step reads no further back than the longest segment.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        dilation_rates: `r` for each branch, or one for all.
        segment_lengths: `w` for each branch, or one for all.
        causal: Whether each token sees only itself and earlier tokens.
        dropout: The probability of dropping an attention weight in training.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.LongNet(16, 2, dilation_rates=[1, 2], segment_lengths=[4, 16])
        >>> layer(torch.randn(2, 20, 16)).shape
        torch.Size([2, 20, 16])
    """

    takes_pages = takes_int8 = packs_in_place = True
    _shown = ("dilation_rates", "segment_lengths", *SelfAttention._shown)

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dilation_rates: int | Sequence[int],
        segment_lengths: int | Sequence[int],
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        super().__init__(d_model, num_heads, causal, dropout, bias, **options)
        self.dilation_rates, self.segment_lengths = _branches(
            self, dilation_rates=dilation_rates, segment_lengths=segment_lengths
        )

    def pattern(self, key_mask: Tensor | None) -> Pattern:
        lengths, rates = self.segment_lengths, self.dilation_rates
        if key_mask is None:
            return static_pattern(patterns.dilated, lengths, rates)
        return patterns.dilated(lengths, rates, origins=leading_padding(key_mask))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        *,
        pattern: Pattern | None = None,
    ) -> Tensor:
        documents = find_documents(self, pattern, key_mask, k.transpose(1, 2)) if pattern else None
        own = self.pattern(key_mask) if documents is None else self._in_documents(documents)
        return self.attend_within(both(pattern, own), q, k, v, key_mask)

    def _attend_cached(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cache: Any, **marks: Tensor
    ) -> Tensor:
        """Leaves out the keys that lie more than the longest segment before the first query."""
        lengths, rates = _branches(self, lengths=self.segment_lengths, rates=self.dilation_rates)
        reach, kind = max(lengths), type(self)
        if len(cache) <= reach or (kind.attend, kind.pattern) != (LongNet.attend, LongNet.pattern):
            return super()._attend_cached(q, k, v, mask, cache, **marks)

        def from_origins(origins: Tensor) -> Pattern:
            """A sequence that began before the first key still has its segments where they were."""
            branches = (
                patterns.dilated(
                    length, rate, origins=origins.where(origins >= 0, origins % length)
                )
                for length, rate in zip(lengths, rates, strict=True)
            )
            return reduce(partial(join, kind="branches"), branches)

        if isinstance(cache, PagedKVCache):
            skipped = cache.pages_before(reach)
            origins = (skipped * -cache.page_size).to(q.device, non_blocking=True)
            pattern, options = self._paged_arguments(from_origins(origins), q, cache)
            return cache.attend(q, k, v, mask, pattern, skipped_pages=skipped, **options)
        if not isinstance(cache, KVCache):
            return super()._attend_cached(q, k, v, mask, cache, **marks)
        k, v, key_mask = self._append(cache, {"k": k, "v": v}, mask)
        kept = reach + q.shape[2]
        key_mask = None if key_mask is None else key_mask[:, -kept:]
        pattern = from_origins(kept - cache.lengths)
        return self.attend_within(pattern, q, k[:, :, -kept:], v[:, :, -kept:], key_mask)

    def _in_documents(self, documents: Documents) -> Pattern:
        """`pattern` with segments that count from each document's first token."""
        positions, starts = documents.places()
        heads = torch.arange(self.num_heads, device=positions.device)[:, None]
        branches = []
        sizes = _branches(self, lengths=self.segment_lengths, rates=self.dilation_rates)
        for length, rate in zip(*sizes, strict=True):
            offsets = positions % length
            chosen = (offsets % rate)[:, None] == (heads % rate if rate > 1 else 0)
            segments = patterns.documents(starts + positions - offsets)
            branches.append(segments & patterns.keep(chosen, chosen))
        return reduce(partial(join, kind="branches"), branches)


class DilatedAttention(LongNet):
    """[`LongNet`][AttentionGrid.LongNet] with segments that are measured after dilation.

    Args:
        d_model: The width `C` of a token.
        num_heads: The number `H` of query heads.
        dilation_rate: A head takes every `r`-th token. A list gives one rate for each branch.
        segment_size: How many tokens a head takes from a segment, whose length is thus
            `segment_size * r`. A list gives one size for each branch.
        dropout: The probability of dropping an element of the layer's output in training.
        causal: Whether each token sees only itself and earlier tokens.
        bias: Whether the projections have a bias.
        **options: `num_kv_heads`, `head_dim`, `rotary`, `softcap` and `sinks`, as in
            [`SelfAttention`][AttentionGrid.SelfAttention].

    Examples:
        >>> layer = ag.DilatedAttention(16, 2, dilation_rate=2, segment_size=4)
        >>> layer(torch.randn(2, 20, 16)).shape
        torch.Size([2, 20, 16])
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        dilation_rate: int | Sequence[int],
        segment_size: int | Sequence[int],
        dropout: float = 0.0,
        causal: bool = False,
        bias: bool = True,
        **options: Unpack[SoftmaxOptions],
    ) -> None:
        rates, sizes = _branches(self, dilation_rate=dilation_rate, segment_size=segment_size)
        lengths = [size * rate for size, rate in zip(sizes, rates, strict=True)]
        super().__init__(d_model, num_heads, rates, lengths, causal, 0.0, bias, **options)
        self.output_dropout = nn.Dropout(check_probability(self, "dropout", dropout))

    def output(self, heads: Tensor, mask: Tensor | None) -> Tensor:
        return self.output_dropout(super().output(heads, mask))
