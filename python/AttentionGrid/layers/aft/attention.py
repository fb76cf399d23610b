"""An AFT layer as the attention of a model."""

from typing import Any

from torch import Tensor

from ..cache import AFTState
from ..mixer import TokenMixer
from ..padding import without_padding
from .base import AFTLayer


class AFTAttention(TokenMixer):
    """Gives an AFT layer the interface of the other attention layers, on `[B, N, C]`.

    A stack wraps an AFT layer in it by itself.

    Args:
        layer: An [`AFTSimple`][AttentionGrid.AFTSimple], [`AFTLocal`][AttentionGrid.AFTLocal] or
            [`AFTFull`][AttentionGrid.AFTFull], in either layout.

    Examples:
        >>> ag.AFTAttention(ag.AFTSimple(16, causal=True))(torch.randn(2, 5, 16)).shape
        torch.Size([2, 5, 16])
    """

    _cache_kind = AFTState

    def __init__(self, layer: AFTLayer) -> None:
        super().__init__()
        self.layer = layer
        self.d_model = layer.d_model

    @property
    def causal(self) -> bool:  # type: ignore[override]
        """Whether the wrapped layer is causal."""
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
