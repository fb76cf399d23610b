"""Stacks of residual layers: `Encoder`, `Decoder` and `CrossAttender`."""

import inspect
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Step
from ..checks import check_count, check_probability
from ..layers.cache import PAGE_SIZE, PagedKVCache, atomic, check_kv_dtype
from ..layers.checks import check_cache, check_sequences
from ..layers.mixer import AbstractAttention
from ..layers.packing import only_packs
from ..layers.padding import without_padding
from ..layers.rotary import Rotary
from ..rotary_scaling import RotaryScaling
from .attention import Attention
from .base import AbstractDecoder, AbstractEncoder, AbstractStack
from .block import Block, Residual
from .cache import ModelCache, PagedModelCache
from .factories import Factories, build_attention, by_layer, split_keywords
from .feed_forward import FeedForward

# These hide keys. One layer that ignored them would leak what they hide.
_FOR_EVERY_LAYER = ("attn_mask", "pattern")


class Stack(AbstractStack):
    """Blocks of attention and a feed-forward layer. `Encoder` describes the arguments."""

    only_cross = False

    def __init__(
        self,
        dim: int,
        depth: int,
        heads: int = 8,
        cross_attend: bool = False,
        pre_norm: bool = True,
        use_rmsnorm: bool = False,
        rotary_pos_emb: bool | Rotary = False,
        alibi_pos_bias: bool = False,
        attention: Factories = None,
        *,
        feed_forward: Factories = None,
        residual_dropout: float = 0.0,
        rotary_interpolation_factor: float = 1.0,
        **keywords: Any,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        self.dim = dim = check_count(self, "dim", dim)
        self.depth = check_count(self, "depth", depth)
        self.cross_attend = bool(cross_attend or self.only_cross)
        self.has_positions = bool(rotary_pos_emb or alibi_pos_bias)
        check_count(self, "heads", heads)
        if rotary_pos_emb not in (None, False, True) and not isinstance(rotary_pos_emb, Rotary):
            raise TypeError(
                f"{owner}: rotary_pos_emb is {rotary_pos_emb!r}; expected True, False or a Rotary()"
            )
        if rotary_interpolation_factor != 1:
            rotary_pos_emb = _interpolated(owner, rotary_pos_emb, rotary_interpolation_factor)
        check_probability(self, "residual_dropout", residual_dropout)
        attn, cross_attn, ff = split_keywords(owner, keywords, "attn_", "cross_attn_", "ff_")
        if cross_attn and not self.cross_attend:
            raise ValueError(f"{owner}: got cross_attn_ keywords; expected cross_attend=True")
        if self.only_cross and self.has_positions:
            raise ValueError(f"{owner}: got rotary or ALiBi; expected neither across sequences")
        if self.only_cross:
            cross_attn = attn | cross_attn
        elif attention is None:
            cross_attn = {x: y for x, y in attn.items() if x != "max_attend_past"} | cross_attn

        norm = partial(nn.RMSNorm, dim, 1e-6) if use_rmsnorm else partial(nn.LayerNorm, dim)

        def residual(layer: nn.Module) -> Residual:
            return Residual(layer, norm(), pre_norm, residual_dropout)

        self.layers = nn.ModuleList()
        mechanisms: list[AbstractAttention] = []
        for make_attention, make_feed_forward in zip(
            by_layer(owner, "attention", attention, Attention, depth),
            by_layer(owner, "feed_forward", feed_forward, FeedForward, depth),
            strict=True,
        ):
            own = cross = None
            if not self.only_cross:
                layer = build_attention(owner, make_attention, dim, heads, self.causal, attn)
                own = residual(layer)
                mechanisms.append(layer)
            if self.cross_attend:
                make_cross = make_attention if self.only_cross else Attention
                layer = build_attention(owner, make_cross, dim, heads, False, cross_attn)
                cross = residual(self._checked_cross(layer))
            mixer = self._checked_feed_forward(make_feed_forward(dim, **ff))
            self.layers.append(Block(own, cross, residual(mixer)))
        for layer in [x for x in mechanisms if not x.is_recurrent] or mechanisms:
            if rotary_pos_emb:
                layer.use_rotary(rotary_pos_emb if isinstance(rotary_pos_emb, Rotary) else Rotary())
            if alibi_pos_bias:
                layer.use_alibi()
        self.final_norm = norm() if pre_norm else nn.Identity()

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        *,
        cache: ModelCache | None = None,
        **options: Any,
    ) -> Tensor:
        """Passes the tokens through all blocks.

        Args:
            x: The tokens, `[B, N, C]`.
            context: The tokens `[B, M, C]` that cross attention reads.
            mask: Booleans `[B, N]`, False for padding.
            context_mask: Booleans `[B, M]`, False for the padding of `context`.
            attn_mask: Booleans that broadcast to `[B, heads, N, N]`, True for the pairs that
                self-attention sees. Every layer must take it.
            cache: In a decoder, a cache from `new_cache` or `new_paged_cache`, which is updated in
                place.
            **options: Keywords such as `global_mask` or `is_mem`, which go to the self-attention
                layers that take them. A `pattern` goes to every layer, and all of them take packed
                documents.

        Returns:
            The output, `[B, N, C]`, whose padded rows are 0.
        """
        options = {x: y for x, y in {**options, "attn_mask": attn_mask}.items() if y is not None}
        self._check(x, context, mask, context_mask, options)
        batch, length, _ = x.shape
        parts_each = 1 + self.cross_attend
        if cache is not None:
            self._check_cache(cache, parts_each * len(self.layers), options)
            cache.check_room(batch, length)
        x = without_padding(x, mask)
        with atomic(cache), nullcontext() if torch.compiler.is_compiling() else Step():
            for i, block in enumerate(self.layers):
                x = block(x, context, mask, context_mask, cache, i * parts_each, options)
            if cache is not None:
                cache.advance(batch, length, mask, x.device)
            return without_padding(self.final_norm(x), mask)

    def _check(
        self,
        x: Tensor,
        context: Tensor | None,
        mask: Tensor | None,
        context_mask: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        owner = type(self).__name__
        check_sequences(self, x, mask, self.dim)
        if self.cross_attend and context is None:
            raise ValueError(f"{owner}: context is None; expected [B, M, C] for cross attention")
        if not self.cross_attend and (context is not None or context_mask is not None):
            raise ValueError(f"{owner}: got a context; expected cross_attend=True for one")
        for name, value in options.items():
            if name == "pattern" and only_packs(value) and not self.only_cross:
                continue
            blocks: Any = self.layers
            takes = [b.attention is not None and name in b.attention.keywords for b in blocks]
            if not (all(takes) if name in _FOR_EVERY_LAYER else any(takes)):
                raise TypeError(
                    f"{owner}: got {name}, which the self-attention of layer "
                    f"{takes.index(False)} does not take"
                )

    def _check_cache(self, cache: ModelCache, parts: int, options: dict[str, Any]) -> None:
        owner = type(self).__name__
        if not self.causal:
            raise ValueError(f"{owner}: got a cache; expected a Decoder for one")
        check_cache(self, cache, ModelCache)
        if options.keys() & _FOR_EVERY_LAYER:
            raise ValueError(f"{owner}: got attn_mask or pattern; expected neither with a cache")
        if len(cache.parts) != parts:
            raise ValueError(
                f"{owner}: got a cache of {len(cache.parts)} parts; "
                f"expected the {parts} that its own new_cache() gives"
            )

    def _checked_cross(self, layer: AbstractAttention) -> AbstractAttention:
        if "context" not in inspect.signature(layer.forward).parameters:
            raise TypeError(
                f"{type(self).__name__}: attention made a {type(layer).__name__}; expected a layer "
                "that takes a context, such as Attention or CrossAttention"
            )
        return layer

    def _checked_feed_forward(self, layer: nn.Module) -> nn.Module:
        if not isinstance(layer, nn.Module):
            raise TypeError(
                f"{type(self).__name__}: feed_forward made a {type(layer).__name__}; "
                "expected an nn.Module"
            )
        for part in layer.modules():
            if self.causal and not getattr(part, "causal", True):
                raise ValueError(
                    f"{type(self).__name__}: feed_forward made a {type(part).__name__}, in which "
                    "a token depends on later ones; expected a causal layer"
                )
        return layer


def _interpolated(owner: str, rotary: bool | Rotary, factor: float) -> Rotary:
    scaled = copy(rotary) if isinstance(rotary, Rotary) else Rotary()
    if not rotary or scaled.scaling is not None:
        raise ValueError(
            f"{owner}: got rotary_interpolation_factor beside rotary_pos_emb={rotary!r}; "
            "expected True, or a Rotary() with no scaling of its own"
        )
    scaled.scaling = RotaryScaling("linear", factor)
    return scaled


class Encoder(Stack, AbstractEncoder):
    """A stack of blocks, each of bidirectional attention and a feed-forward layer.

    Args:
        dim: The width `C` of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        cross_attend: Whether each block also has an [`Attention`][AttentionGrid.Attention] over a
            context.
        pre_norm: Whether each sublayer's input and the last output are normalised. Otherwise each
            residual sum is.
        use_rmsnorm: Whether to use RMSNorm in place of LayerNorm.
        rotary_pos_emb: True rotates whole queries and keys, as Llama does. A
            [`Rotary`][AttentionGrid.Rotary] gives other settings.
        alibi_pos_bias: Whether to add ALiBi, with the published slopes.
        attention: What makes each block's mechanism, which is
            [`Attention`][AttentionGrid.Attention] by default. It is called as
            `attention(dim, heads, causal=...)`, and any mechanism's class or a `functools.partial`
            of one will do. A list has an entry for each block, with None for the default.
        feed_forward: The same for the feed-forward layers, called as `feed_forward(dim)`. The
            default is [`FeedForward`][AttentionGrid.FeedForward].
        residual_dropout: The probability of dropping an element of a sublayer's output in training.
        rotary_interpolation_factor: What divides the positions of the rotary embedding.
        **keywords: Those that start with `attn_`, `cross_attn_` or `ff_` go to those sublayers,
            without the prefix. With the default attention, `attn_` reaches cross attention too.

    Examples:
        >>> from functools import partial
        >>> local = partial(ag.LocalAttention, window_size=2)
        >>> encoder = ag.Encoder(16, depth=2, heads=2, attention=[local, None], ff_mult=2)
        >>> encoder(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """


class Decoder(Stack, AbstractDecoder):
    """A stack of causal blocks, which can decode from a cache.

    It takes the arguments of [`Encoder`][AttentionGrid.Encoder], which describes them in full.

    Args:
        dim: The width `C` of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        cross_attend: Whether each block also attends to a context.
        pre_norm: Whether to normalise the sublayers' inputs, and not the residual sums.
        use_rmsnorm: Whether to use RMSNorm in place of LayerNorm.
        rotary_pos_emb: True or a [`Rotary`][AttentionGrid.Rotary], for rotary embedding.
        alibi_pos_bias: Whether to add ALiBi.
        attention: What makes each block's mechanism, which must be causal.
        feed_forward: What makes each block's feed-forward layer, which must be causal.
        residual_dropout: The probability of dropping an element of a sublayer's output in training.
        rotary_interpolation_factor: What divides the positions of the rotary embedding.
        **keywords: Those that start with `attn_`, `cross_attn_` or `ff_` go to those sublayers.

    Examples:
        >>> decoder = ag.Decoder(16, depth=2, heads=2, rotary_pos_emb=True)
        >>> cache = decoder.new_cache()
        >>> prompt = decoder(torch.randn(2, 5, 16), cache=cache)
        >>> decoder(torch.randn(2, 1, 16), cache=cache).shape
        torch.Size([2, 1, 16])
    """

    @property
    def reach(self) -> int | None:
        blocks: Any = self.layers
        reaches = [getattr(block.attention.layer, "reach", None) for block in blocks]
        return None if None in reaches else sum(x or 0 for x in reaches)

    def new_cache(
        self, capacity: int | None = None, *, kv_dtype: torch.dtype | None = None
    ) -> ModelCache:
        """Makes an empty cache for incremental decoding.

        Args:
            capacity: The most tokens that it takes, padding included. By default there is no limit.
            kv_dtype: With `torch.int8`, keys and values are kept in int8, which takes little more
                than half the memory of 16 bits.

        Returns:
            The state to pass as `cache` with each piece of the sequences.
        """
        check_kv_dtype(self, kv_dtype)
        blocks: Any = self.layers
        return ModelCache(
            [x for block in blocks for x in block.new_cache(capacity, kv_dtype)], capacity
        )

    def new_paged_cache(
        self,
        num_pages: int | None = None,
        page_size: int = PAGE_SIZE,
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> PagedModelCache:
        """Makes an empty cache with a `PagedKVCache` for each layer.

        Args:
            num_pages: The number of pages in each layer's pool. By default a pool doubles whenever
                it is full.
            page_size: The number of tokens in a page.
            kv_dtype: With `torch.int8`, keys and values are kept in int8, which takes little more
                than half the memory of 16 bits.

        Returns:
            The state to pass as `cache`. It also has the `add` and `pages_in_use` of a
                [`PagedKVCache`][AttentionGrid.PagedKVCache].

        Raises:
            ValueError: If the decoder has cross attention, or a layer cannot read pages.
        """
        blocks: Any = self.layers
        if self.cross_attend:
            raise ValueError("Decoder: cross_attend is True; expected False for a paged cache")
        for i, layer in enumerate(block.attention.layer for block in blocks):
            if not layer.takes_pages:
                raise ValueError(
                    f"Decoder: the {type(layer).__name__} of layer {i} cannot read a paged cache; "
                    "expected layers that are no more than a pattern, or new_cache()"
                )
        return PagedModelCache(
            [PagedKVCache(num_pages, page_size, kv_dtype=kv_dtype) for _ in blocks]
        )


class CrossAttender(Stack, AbstractEncoder):
    """A stack of blocks that attend to a context, and have no self-attention.

    It takes the arguments of [`Encoder`][AttentionGrid.Encoder], which describes them in full.

    Args:
        dim: The width `C` of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        cross_attend: Every block attends to the context, whatever this says.
        pre_norm: Whether to normalise the sublayers' inputs, and not the residual sums.
        use_rmsnorm: Whether to use RMSNorm in place of LayerNorm.
        rotary_pos_emb: It must be False, since two sequences share no positions.
        alibi_pos_bias: It must be False too.
        attention: What makes the layers that read the context, such as
            [`CrossAttention`][AttentionGrid.CrossAttention].
        feed_forward: What makes each block's feed-forward layer.
        residual_dropout: The probability of dropping an element of a sublayer's output in training.
        rotary_interpolation_factor: It must be 1.
        **keywords: Those that start with `attn_`, `cross_attn_` or `ff_` go to the sublayers.

    Examples:
        >>> stack = ag.CrossAttender(16, depth=1, heads=2)
        >>> stack(torch.randn(2, 5, 16), context=torch.randn(2, 9, 16)).shape
        torch.Size([2, 5, 16])
    """

    only_cross = True
