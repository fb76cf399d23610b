"""The layers of a transformers cache that append in place."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as hf

from ...layers.cache import KVCache
from ...ops.quantize import dequantize_kv, quantize_kv
from .reach import Reach

# A bounded layer forgets this many tokens at a time, or a multiple.
_RUN = 32


class InPlaceLayer(hf.DynamicLayer):
    """Keeps `keys` and `values` as views of a `KVCache`.

    With a `reach` it forgets the tokens between the sinks and the window. The sinks then take the
    first slots, directly before the oldest token that is left.

    transformers may assign other tensors to `keys` and `values`, as it does to offload them. The
    next step takes those into a new store.
    """

    keys: Any
    values: Any
    is_initialized: bool

    def __init__(self, original: Any, reach: Reach | None, kv_dtype: torch.dtype | None) -> None:
        """Takes the place of `original`, which is empty."""
        self.__dict__.update({"record_past": False} | vars(original))
        self.pattern_reach = reach
        if self.is_sliding and (
            reach is None or reach.sinks or reach.window >= self.sliding_window
        ):
            reach = Reach(self.sliding_window - 1)
        self.reach, self.kv_dtype = reach, kv_dtype
        self._clear()

    def _clear(self) -> None:
        self.forgotten = 0
        self.origins: Tensor | None = None
        """[B]: the index of each sequence's first real token; 0 by default."""
        self._store: KVCache | None = None
        self._views: tuple[Any, Any] = (None, None)
        self._key_width: int | None = None  # Set if each key is stored beside its value.

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.kv_dtype is None:
            return self._extend(key_states, value_states)
        new = key_states, value_states
        keys, values = self._extend(*quantize_kv(*new))
        past = keys.shape[2] - key_states.shape[2]
        if not past:
            return new  # A prompt attends to itself as it is, which is exact and no slower.
        if not torch.is_grad_enabled():
            return keys, values
        widened = dequantize_kv(keys[:, :, :past], values[:, :, :past])  # int8 has no gradient.
        return tuple(torch.cat([x.to(y), y], dim=2) for x, y in zip(widened, new, strict=True))

    def _extend(self, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the slots that `get_mask_sizes` has announced."""
        if not self.is_initialized:
            self.lazy_initialization(new_keys, new_values)
        hidden = self._hidden()
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            # A backward pass reads the keys of this step, which no later step may write to.
            self._store, self._views = None, (None, None)
            self.keys = torch.cat([self.keys, new_keys], dim=2)
            self.values = torch.cat([self.values, new_values], dim=2)
        else:
            if not self._is_stored():
                self._restart(self.keys, self.values)
            self._append(new_keys, new_values)
        keys, values = self.keys, self.values
        if not self.record_past:
            self._forget()
        self.cumulative_length = self.get_seq_length()
        return (keys[:, :, hidden:], values[:, :, hidden:]) if hidden else (keys, values)

    def get_seq_length(self) -> int:
        return self.forgotten + self._slots()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        hidden = self._hidden()
        return self._slots() - hidden + query_length, self.forgotten + hidden

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on only `crop` forgets tokens, so that it can take back any number of them."""
        if isinstance(self, hf.LinearAttentionLayer):
            hf.LinearAttentionLayer.activate_past_recording(self, **kwargs)
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last `-tokens_to_remove` tokens."""
        count, spare = -int(tokens_to_remove), self._spare() if self.forgotten else self._slots()
        if count < 0:
            raise ValueError(f"crop: got {-count}; expected minus the number of tokens to remove")
        if count > spare and self.forgotten:
            raise RuntimeError(
                f"crop: got {count} tokens to remove; expected at most {spare}, since the earlier "
                "ones are forgotten. Call activate_past_recording() before those steps"
            )
        if isinstance(self, hf.LinearAttentionLayer):
            hf.LinearAttentionLayer.crop(self, tokens_to_remove)
        count = min(count, spare)
        if count and self._store is not None and self._is_stored():
            self._store.crop(count)
            self._show(self._store["k"], self._store["v"])
        elif count:
            self.keys, self.values = self.keys[:, :, :-count], self.values[:, :, :-count]
        if self.record_past:
            self._forget()
        self.cumulative_length = self.get_seq_length()

    def reset(self) -> None:
        super().reset()
        self.keys = self.values = None
        self.is_initialized = False
        self._clear()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if isinstance(self, hf.LinearAttentionLayer):
            hf.LinearAttentionLayer.reorder_cache(self, beam_idx)
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._slots():
            self.batch_select_indices(torch.arange(self.keys.shape[0]).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if not self._slots():
            return
        indices = torch.as_tensor(indices, device=self.keys.device)
        if self._store is not None and self._is_stored():
            self._store.select(indices)
            self._show(self._store["k"], self._store["v"])
        else:
            self.keys, self.values = self.keys[indices], self.values[indices]
        if self.origins is not None:
            self.origins = self.origins[indices.to(self.origins.device)]

    def _slots(self) -> int:
        return self.keys.shape[2] if self.is_initialized and self.keys.ndim == 4 else 0

    def _spare(self) -> int:
        """How many slots the next query cannot see."""
        return 0 if self.reach is None else max(self._slots() - sum(self.reach), 0)

    def _hidden(self) -> int:
        """How many of the first slots the model is not shown."""
        return 0 if self.reach is None or self.reach.sinks else self._spare()

    def _is_stored(self) -> bool:
        return self.keys is self._views[0] and self.values is self._views[1]

    def _restart(self, keys: Tensor, values: Tensor) -> None:
        self._store = KVCache()
        if keys.ndim == 4:
            self._append(keys, values)

    def _append(self, keys: Tensor, values: Tensor) -> None:
        assert self._store is not None
        is_latent = keys.shape[1] == 1 and keys.shape[3] != values.shape[3]
        if is_latent and keys.dtype == values.dtype and self.kv_dtype is None:
            # A latent and its rotary key, which absorbed attention reads as one vector.
            self._key_width = keys.shape[3]
            keys, values = torch.cat([keys, values], dim=3), values[..., :0]
        self._show(*self._store.append(keys, values)[:2])

    def _show(self, keys: Any, values: Any) -> None:
        if self._key_width is not None:
            keys, values = keys[..., : self._key_width], keys[..., self._key_width :]
        self.keys, self.values = self._views = keys, values

    def _forget(self) -> None:
        """It waits for a quarter of the window, so that the copy costs O(1) a token."""
        count = self._spare() // _RUN * _RUN
        if self.reach is None or count <= self.reach.window // 4:
            return
        device = self.keys.device
        origins = torch.zeros(1, dtype=torch.int64) if self.origins is None else self.origins
        slots = kept_slots(origins.to(device) - self.forgotten, self.reach.sinks, count)
        rows = torch.arange(self.keys.shape[0], device=device)[:, None]
        keys, values = (
            torch.cat([x[rows, :, slots].transpose(1, 2), x[:, :, count + slots.shape[1] :]], dim=2)
            for x in (self.keys, self.values)
        )
        if self._is_stored():
            self._restart(keys, values)
        else:
            self.keys, self.values = keys, values
        self.forgotten += count


def kept_slots(origins: Tensor, sinks: int, forgotten: int) -> Tensor:
    """[B, sinks]: where the first slots come from when a layer forgets so many tokens.

    A sequence whose padding is longer than that loses only padding.
    """
    return origins.clamp(0, forgotten)[:, None] + torch.arange(sinks, device=origins.device)


class InPlaceSlidingLayer(InPlaceLayer, hf.DynamicSlidingWindowLayer):
    """For a layer with a window of its own."""


class InPlaceHybridLayer(InPlaceLayer, hf.LinearAttentionAndFullAttentionLayer):
    """For a layer that has a recurrent state too."""


class InPlaceHybridSlidingLayer(InPlaceLayer, hf.LinearAttentionAndSlidingWindowAttentionLayer):
    """For a layer with both."""


IN_PLACE: dict[type, type[InPlaceLayer]] = {
    hf.DynamicLayer: InPlaceLayer,
    hf.DynamicSlidingWindowLayer: InPlaceSlidingLayer,
    hf.LinearAttentionAndFullAttentionLayer: InPlaceHybridLayer,
    hf.LinearAttentionAndSlidingWindowAttentionLayer: InPlaceHybridSlidingLayer,
}
"""What takes the place of each kind of layer. Other kinds, subclasses too, stay as they are."""
