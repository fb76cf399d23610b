"""The mask that a model asked for."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import masking_utils

from ... import patterns
from ...layers.padding import leading_padding
from .cache_layers import kept_slots
from .packing import is_tracing, starts_from_positions
from .rules import MaskFunction, conjuncts, restart_chunks, translate


@dataclass
class MaskRequest:
    """Query i stands at token q_offset + i, and key j at kv_offset + j."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    function: MaskFunction
    padding: Tensor | None
    use_vmap: bool
    dtype: torch.dtype
    device: torch.device | str
    has_read_positions: bool = False
    documents: Tensor | None = None
    """[B, Nk]: a number that changes where a packed document starts."""
    kept_sinks: int = 0
    """How many of the first keys are sinks, which the cache has kept in place of later tokens."""

    def __post_init__(self) -> None:
        functions = conjuncts(self.function)
        self.is_causal = masking_utils.causal_mask_function in functions
        self.has_rules = bool(functions)
        self.options = self._options(functions)
        self.wants_weights = False
        self.packed: tuple[Any, MaskRequest | None] | None = None  # None in place of itself.
        self.narrowed: dict[Any, Any] = {}  # What a pattern comes to, found once for all layers.

    @property
    def origins(self) -> Tensor | None:
        """[B]: the index of each sequence's first real token; None if they are known to be 0."""
        padding = self.padding
        if padding is None or (not is_tracing(padding) and padding[:, 0].all()):
            return None
        return leading_padding(padding)

    def alignment(self) -> dict[str, Tensor]:
        """The keyword of `attention` that ends the keys at the last query, if they go on."""
        filled = self.q_offset + (self.q_length - self.kv_offset)
        if not isinstance(filled, Tensor) and filled == self.kv_length:
            return {}
        zeros = torch.zeros(self.batch_size, dtype=torch.int64, device=self.device)
        return {"kv_lengths": zeros + filled}

    def dense(self) -> Tensor:
        """As `eager` gets it: [B, 1, Nq, Nk], 0 where visible and the lowest number elsewhere."""
        return self._evaluate(masking_utils.eager_mask)

    def split(self, starts: Tensor | None) -> "MaskRequest":
        """With a document from each query that `starts` [B, Nq] flags, if the cache was empty."""
        if starts is None:
            return self
        starts = F.pad(starts & (self.q_offset == 0), (0, self.kv_length - self.q_length))
        ids = starts.cumsum(1).expand(self.batch_size, -1)
        documents = masking_utils.packed_sequence_mask_function(ids)
        function = restart_chunks(masking_utils.and_masks(self.function, documents))
        ids = ids if self.documents is None else ids + self.documents
        return replace(self, function=function, documents=ids)

    def split_at_positions(self, position_ids: Any) -> "MaskRequest":
        """With a document from each return to 0."""
        is_first_piece = isinstance(self.q_offset, Tensor) or self.q_offset == 0
        holds_queries = self.is_causal or self.kv_length == self.q_length
        can_be_packed = self.q_length > 1 and is_first_piece and holds_queries
        if self.has_read_positions or not can_be_packed or self.kv_offset:
            return self
        starts = starts_from_positions(position_ids, self.batch_size, self.q_length, self.padding)
        request = self.split(starts)
        request.has_read_positions = True
        return request

    def _options(self, functions: list[MaskFunction]) -> dict[str, Any]:
        """The keywords of `attention` that show each query the same keys."""
        rules = [translate(function, self.kv_offset, self.kv_length) for function in functions]
        # Our queries end where the keys do. A static cache has spare slots after that point, which
        # `kv_lengths` cuts off; that is the same mask only if it is causal.
        filled = self.q_offset + (self.q_length - self.kv_offset)
        is_aligned = not rules or (not isinstance(filled, Tensor) and filled == self.kv_length)
        can_cut = self.is_causal and (isinstance(filled, Tensor) or filled <= self.kv_length)
        if self.use_vmap or any(x is None for x in rules) or not (is_aligned or can_cut):
            return {"pattern": patterns.from_mask(self._evaluate(masking_utils.sdpa_mask))}

        pattern = self._padding_pattern()
        for rule in rules:
            pattern = rule if pattern is None or rule is None else pattern & rule
        if is_aligned:
            return {} if pattern is None else {"pattern": pattern}
        return {"pattern": pattern, **self.alignment()}

    def _padding_of_keys(self) -> Tensor | None:
        """`padding`, in which any kept sinks bring their own flags to the places that they took."""
        mask = masking_utils.prepare_padding_mask(self.padding, self.kv_length, self.kv_offset)
        if mask is None or not (self.kept_sinks and self.kv_offset):
            return mask
        sinks = mask.gather(1, kept_slots(leading_padding(mask), self.kept_sinks, self.kv_offset))
        return mask.slice_scatter(sinks, 1, self.kv_offset, self.kv_offset + self.kept_sinks)

    def _padding_pattern(self) -> patterns.Pattern | None:
        if (mask := self._padding_of_keys()) is None:
            return None
        mask = mask.narrow(1, self.kv_offset, self.kv_length).contiguous()
        return None if not is_tracing(mask) and mask.all() else patterns.padding(mask)

    def _evaluate(self, builder: Any) -> Tensor:
        return builder(
            batch_size=self.batch_size,
            q_length=self.q_length,
            kv_length=self.kv_length,
            q_offset=self.q_offset,
            kv_offset=self.kv_offset,
            mask_function=self.function,
            attention_mask=self._padding_of_keys(),
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            dtype=self.dtype,
            device=self.device,
        )
