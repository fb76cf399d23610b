"""An AFT layer as the attention of a model."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from ..cache import AFTState
from ..mixer import TokenMixer
from ..padding import without_padding
from .base import AFTLayer


class AFTAttention(TokenMixer):
    """Gives an AFTSimple, AFTLocal or AFTFull the interface of the other attention layers.

    Positions count from each sequence's first token, so padding changes nothing.
    """

    _starts_at_slot_0 = True
    _cache_kinds = (AFTState,)

    def __init__(self, layer: AFTLayer) -> None:
        super().__init__()
        self.layer = layer
        self.d_model = layer.d_model

    @property
    def causal(self) -> bool:  # type: ignore[override]
        return self.layer.causal

    def new_cache(self, capacity: int | None = None) -> AFTState:
        """Its size does not depend on `capacity`."""
        return AFTState()

    def _mix(self, x: Tensor, mask: Tensor | None, cache: Any, **per_token: Any) -> Tensor:
        x, limit = without_padding(x, mask), self.layer.seq_len
        # Padding takes no position, so the sequences may still fit. This waits for the device.
        if mask is not None and limit and x.shape[1] > limit and not mask[:, limit:].any():
            out = self._mix(x[:, :limit], mask[:, :limit], cache)
            return pad(out, (0, 0, 0, x.shape[1] - limit))
        return without_padding(self._attend(x, mask, cache), mask)

    def _attend(self, x: Tensor, mask: Tensor | None, cache: AFTState | None) -> Tensor:
        keys = None if mask is None else mask.T[None]
        if self.layer.batch_first:
            return self.layer(query=x, key=x, value=x, mask=keys, cache=cache)
        x = x.transpose(0, 1).contiguous()
        return self.layer(query=x, key=x, value=x, mask=keys, cache=cache).transpose(0, 1)
