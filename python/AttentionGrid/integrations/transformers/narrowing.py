"""Applies the pattern of `swap_attention` to the causal layers of a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...patterns import Pattern
from ...patterns.pattern import kinds_of
from .packing import is_tracing
from .placement import RELATIVE, Placement
from .reach import Reach
from .request import MaskRequest
from .rotation import Rotation
from .visibility import Mask, narrowed, request_for

Part = tuple[Tensor, dict[str, Any]]
"""Queries, and the keywords of `attention` for them. The parts of a call share one softmax."""


class _Step(NamedTuple):
    """What all the layers with one mask have in common."""

    pattern: Pattern
    sinks: Pattern | None = None
    """The sinks, for the queries that see them moved up. `pattern` hides them from those."""
    shifts: Tensor | None = None
    """[B, Nq]: by how many positions."""


@dataclass(eq=False)
class Narrowing:
    """One for each model, which its attention layers share."""

    pattern: Pattern
    reach: Reach | None
    trained_length: int | None
    rotations: dict[Any, Rotation | None] | None
    decoder_layers: frozenset[Any]
    """With a mask they are causal whatever their `is_causal` says, which not all models set."""

    def parts(
        self, layer: Any, query: Tensor, options: Any, nk: int, mask: Mask, kwargs: Any
    ) -> list[Part]:
        request = request_for(query, nk, mask, kwargs)
        is_causal = kwargs.get("is_causal")
        if is_causal is None:
            is_masked_decoder = mask is not None and layer in self.decoder_layers
            is_causal = is_masked_decoder or getattr(layer, "is_causal", False)
        if request is None:
            if is_causal:
                self._check_without_request(layer, mask is None or query.shape[2] == nk)
            return [(query, narrowed(options, self.pattern) if is_causal else options)]
        if not (request.is_causal or (is_causal and request.has_rules)):
            return [(query, options)]

        key = (self, query.shape[1])
        if key not in request.narrowed:
            placement = Placement(request, query.shape[1])
            request.narrowed[key] = self._step(placement, kwargs.get("position_ids"))
        step, options = request.narrowed[key], options | request.alignment()
        parts = [(query, narrowed(options, step.pattern))]
        if step.sinks is None:
            return parts
        if self.rotations is None or layer not in self.rotations:
            raise NotImplementedError(
                f"attentiongrid: {type(layer).__name__} cannot keep sinks past its trained length, "
                f"{self.trained_length}: only plain rotary embedding lets them move up. "
                "Use a window without a prefix, or fewer tokens"
            )
        if (rotation := self.rotations[layer]) is not None:
            query = rotation.turn(query, rotation.angles(-step.shifts.to(query.device)))
        return [*parts, (query, narrowed(options, step.sinks) | {"sinks": None})]

    def _check_without_request(self, layer: Any, is_aligned: bool) -> None:
        """`is_aligned` says that the last query is known to stand at the last key."""
        if not (is_aligned and kinds_of(self.pattern) <= RELATIVE):
            raise NotImplementedError(
                f"attentiongrid: the pattern needs the places of the tokens, which the mask of "
                f"{type(layer).__name__} does not tell: it is missing, has four axes, or was "
                "changed by the model. With such a mask only a window works, and with no cache"
            )

    def _step(self, placement: Placement, position_ids: Any) -> _Step:
        request, reach = placement.request, self.reach
        if reach is not None and reach.sinks and self.trained_length is not None:
            first_to_move = max(self.trained_length, sum(reach) + 1)
            if request.kv_offset + request.kv_length > first_to_move:
                distances = _distances(placement, position_ids)
                moves = distances >= first_to_move
                if is_tracing(moves) or moves.any():
                    # As in StreamingLLM, the sinks then stand directly before the window.
                    shifts = (distances - sum(reach)) * moves
                    sinks = placement.prefix(reach.sinks, moves)
                    return _Step(placement.place(self.pattern, ~moves), sinks, shifts)
        return _Step(placement.place(self.pattern))


def _distances(placement: Placement, position_ids: Any) -> Tensor:
    """[B, Nq]: from the first token to each query, as the rotary embedding has counted them."""
    request: MaskRequest = placement.request
    if request.padding is None or request.documents is not None:
        return placement.query_positions
    # `generate` skips the padding within a sequence, and the model's default positions count it.
    tokens = placement.query_slots + request.kv_offset
    counted = (request.padding.cumsum(1)[:, tokens] - 1).clamp(min=0)
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 2:
        return counted
    return torch.where(position_ids == tokens, placement.query_positions, counted)
