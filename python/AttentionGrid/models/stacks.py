"""Stacks of residual layers: `Encoder`, `Decoder` and `CrossAttender`."""

import inspect
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_count, check_probability
from ..layers.cache import PAGE_SIZE, PagedKVCache, atomic, check_kv_dtype
from ..layers.checks import check_cache, check_sequences
from ..layers.mixer import AbstractAttention
from ..layers.packing import only_packs
from ..layers.padding import without_padding
from ..layers.rotary import Rotary
from ..patterns.plans import one_step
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
    """`depth` blocks of attention and a feed-forward layer. Padded rows of the output are 0.

    Args:
        dim: the width of a token.
        cross_attend: adds to each block an `Attention` over a context.
        pre_norm: normalises each sublayer's input and the last output; otherwise each sum.
        use_rmsnorm: RMSNorm in place of LayerNorm.
        rotary_pos_emb: rotates queries and keys, half-split; a `Rotary` gives other settings.
        alibi_pos_bias: adds ALiBi.
        attention: what makes each block's mechanism, or a list with an entry for each block. It is
            called as `attention(dim, heads, causal=...)`; every mechanism's class will do.
        feed_forward: the same for the feed-forward layers, called as `feed_forward(dim)`.
        residual_dropout: the probability of dropping an element of a sublayer's output.
        rotary_interpolation_factor: divides the positions of the rotary embedding.
        keywords: those that start with `attn_`, `cross_attn_` or `ff_` go to the sublayers.
    """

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
        """`attn_mask` and `options`, such as `pattern` or `global_mask`, go to self-attention."""
        options = {x: y for x, y in {**options, "attn_mask": attn_mask}.items() if y is not None}
        self._check(x, context, mask, context_mask, options)
        batch, length, _ = x.shape
        parts_each = 1 + self.cross_attend
        if cache is not None:
            self._check_cache(cache, parts_each * len(self.layers), options)
            cache.check_room(batch, length)
        x = without_padding(x, mask)
        with atomic(cache), nullcontext() if torch.compiler.is_compiling() else one_step():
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
    """A `Stack` of attention that looks both ways."""


class Decoder(Stack, AbstractDecoder):
    """A `Stack` of causal attention, which can decode from a cache."""

    @property
    def reach(self) -> int | None:
        blocks: Any = self.layers
        reaches = [getattr(block.attention.layer, "reach", None) for block in blocks]
        return None if None in reaches else sum(x or 0 for x in reaches)

    def new_cache(
        self, capacity: int | None = None, *, kv_dtype: torch.dtype | None = None
    ) -> ModelCache:
        """With `kv_dtype=torch.int8` each layer keeps its keys and values in int8."""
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
    """A `Stack` with no self-attention. `attention` makes the layers that read the context."""

    only_cross = True
