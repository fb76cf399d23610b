"""An AFT layer as the attention of a model."""

from typing import Any

from torch import Tensor

from ..cache import AFTState
from ..mixer import TokenMixer
from ..padding import without_padding
from .base import AFTLayer


class AFTAttention(TokenMixer):
    """Gives an AFTSimple, AFTLocal or AFTFull the interface of the other attention layers.

    Positions count from each sequence's first token, so padding changes nothing.
    """

    _cache_kind = AFTState

    def __init__(self, layer: AFTLayer) -> None:
        super().__init__()
        self.layer = layer
        self.d_model = layer.d_model

    @property
    def causal(self) -> bool:  # type: ignore[override]
        return self.layer.causal

    def new_cache(self, capacity: int | None = None) -> AFTState:
        return AFTState(capacity=capacity)

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        x, batch_first = without_padding(x, mask), self.layer.batch_first
        x = x if batch_first else x.transpose(0, 1).contiguous()
        keys = None if mask is None else mask.T[None]
        out = self.layer(query=x, key=x, value=x, mask=keys, cache=cache)
        return without_padding(out if batch_first else out.transpose(0, 1), mask)

    _mix_padded = _mix  # The layer passes over padding wherever it lies.
