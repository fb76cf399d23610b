"""An AFT layer as the attention of a model."""

import torch
from torch import Tensor

from ..base import AbstractAttention
from ..checks import check_cache, check_sequences
from ..padding import leading_padding, without_padding
from .base import AFTLayer
from .state import AFTState


def _rotate(x: Tensor, shifts: Tensor) -> Tensor:
    """Moves the tokens of each sequence `shifts` [B, 1] places towards its start."""
    sources = (torch.arange(x.shape[1], device=x.device) + shifts) % max(x.shape[1], 1)
    return x.gather(1, sources if x.ndim == 2 else sources[..., None].expand_as(x))


class AFTAttention(AbstractAttention):
    """Gives an AFTSimple, AFTLocal or AFTFull the interface of the other attention layers.

    Positions count from each sequence's first token, so padding on either side changes nothing.
    """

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

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, cache: AFTState | None = None
    ) -> Tensor:
        check_sequences(self, x, mask, self.d_model)
        check_cache(self, cache, AFTState, causal=self.causal)
        x = without_padding(x, mask)
        if mask is None or self.layer.seq_len is None:
            return without_padding(self._attend(x, mask, cache), mask)
        leading = leading_padding(mask)[:, None]
        if cache is not None:
            leading = leading * (cache.positions(1, x.device) == 0)
        out = self._attend(_rotate(x, leading), _rotate(mask, leading), cache)
        return without_padding(_rotate(out, -leading), mask)

    def _attend(self, x: Tensor, mask: Tensor | None, cache: AFTState | None) -> Tensor:
        keys = None if mask is None else mask.T[None]
        if self.layer.batch_first:
            return self.layer(query=x, key=x, value=x, mask=keys, cache=cache)
        x = x.transpose(0, 1).contiguous()
        return self.layer(query=x, key=x, value=x, mask=keys, cache=cache).transpose(0, 1)
