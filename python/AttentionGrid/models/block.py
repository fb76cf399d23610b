"""One block of a stack: its attention and feed-forward layers, each with a residual."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.cache import Cache, kv_dtype_keyword
from ..layers.checks import check_takes_int8
from ..layers.packing import document_rule, each_document
from ..patterns.pattern import rule
from .cache import ModelCache


class Residual(nn.Module):
    """x + layer(norm(x)), or norm(x + layer(x)).

    A layer that takes no `pattern` gets packed documents as the rows of a padded batch.
    """

    def __init__(self, layer: nn.Module, norm: nn.Module, pre_norm: bool, dropout: float) -> None:
        super().__init__()
        self.norm, self.layer, self.dropout = norm, layer, nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "layer":
            parameters = inspect.signature(value.forward).parameters
            # A wrapper that passes everything on takes what the layer before it took.
            passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
            if not (passes_on and hasattr(self, "keywords")):
                self.keywords = tuple(parameters)

    def forward(self, x: Tensor, **keywords: Any) -> Tensor:
        y = self.norm(x) if self.pre_norm else x
        if "pattern" in keywords and "pattern" not in self.keywords:
            y = each_document(self.layer, self.layer, x=y, **keywords)
        else:
            y = self.layer(y, **keywords)
        y = x + self.dropout(y)
        return y if self.pre_norm else self.norm(y)


class Block(nn.Module):
    """Self-attention, cross attention and a feed-forward layer; either attention may be absent."""

    def __init__(
        self, attention: Residual | None, cross: Residual | None, feed_forward: Residual
    ) -> None:
        super().__init__()
        self.attention, self.cross, self.feed_forward = attention, cross, feed_forward

    def new_cache(self, capacity: int | None, kv_dtype: torch.dtype | None) -> list[Cache]:
        """The state of each attention. That of a context does not grow."""
        parts: list[tuple[Any, int | None]] = [(self.attention, capacity), (self.cross, None)]
        layers = [(part.layer, size) for part, size in parts if part is not None]
        for layer, _ in layers if kv_dtype is not None else ():
            check_takes_int8(layer)
        return [layer.new_cache(size, **kv_dtype_keyword(kv_dtype)) for layer, size in layers]

    def forward(
        self,
        x: Tensor,
        context: Tensor | None,
        mask: Tensor | None,
        context_mask: Tensor | None,
        cache: ModelCache | None,
        first_part: int,
        options: dict[str, Any],
    ) -> Tensor:
        """The block's own states are those of `cache` from `first_part` on."""
        if self.attention is not None:
            taken = (*self.attention.keywords, "pattern")
            keywords = {name: y for name, y in options.items() if name in taken}
            if cache is not None:
                keywords["cache"] = cache.part(first_part)
            x = self.attention(x, mask=mask, **keywords)
        if self.cross is not None:
            name = "context_mask" if "context_mask" in self.cross.keywords else "mask"
            state = None if cache is None else cache.part(first_part + 1)
            x = self.cross(x, context=context, cache=state, **{name: context_mask})
        if "mask" not in self.feed_forward.keywords:
            return self.feed_forward(x)
        # A layer that needs the mask mixes tokens, and so must not mix documents.
        if (packing := document_rule(options.get("pattern"))) is not None:
            return self.feed_forward(x, mask=mask, pattern=rule(*packing))
        return self.feed_forward(x, mask=mask)
