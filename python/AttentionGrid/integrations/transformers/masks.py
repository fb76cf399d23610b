"""The mask interface of transformers."""

from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, masking_utils

from ...layers.padding import leading_padding
from .cache_layers import InPlaceLayer
from .compact import CompactMask, dense_mask
from .request import MaskRequest
from .rules import MaskFunction, restart_chunks


class _Placed(NamedTuple):
    """Takes the place of `q_offset`, to bring more to `create_mask`."""

    q_offset: int | Tensor
    position_ids: Tensor | None
    """None if transformers has found the documents in them by itself."""
    documents: Tensor | None
    kept_sinks: int


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | _Placed = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | CompactMask | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    **kwargs: Any,
) -> CompactMask:
    """Never None, which would leave a layer to guess whether it is causal."""
    if isinstance(attention_mask, CompactMask):
        return attention_mask
    placed = q_offset if isinstance(q_offset, _Placed) else _Placed(q_offset, None, None, 0)
    offset = placed.q_offset
    request = MaskRequest(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        # A static cache advances its count in place.
        q_offset=offset.clone() if isinstance(offset, Tensor) else offset,
        kv_offset=kv_offset,
        function=restart_chunks(mask_function),
        padding=attention_mask,
        use_vmap=use_vmap,
        dtype=dtype,
        device=device,
        documents=placed.documents,
        kept_sinks=placed.kept_sinks,
    )
    if placed.position_ids is not None:
        request = request.split_at_positions(placed.position_ids)
    return CompactMask(request)


def create_dense_mask(*args: Any, **kwargs: Any) -> Tensor:
    return dense_mask(create_mask(*args, **kwargs).request)


def is_ours(config: Any) -> bool:
    builder = AttentionMaskInterface._global_mapping.get(config._attn_implementation)
    return builder is create_mask or builder is create_dense_mask


def _prepare_sinks(cache: Any, padding: Tensor | None, layer_index: int | None) -> int:
    """Tells a cache that keeps sinks where they are. Returns how many this mask's layers keep."""
    layers: list[Any] = [x for x in getattr(cache, "layers", ()) if isinstance(x, InPlaceLayer)]
    layers = [x for x in layers if x.reach is not None and x.reach.sinks]
    if not layers or cache.is_sliding[layer_index or 0]:
        return 0
    origins = None if padding is None else leading_padding(padding)
    for layer in layers:
        layer.origins = origins
    return layers[0].reach.sinks


def extend_mask_builders() -> None:
    """Wraps the step that all the mask builders of transformers start with.

    It looks for packed documents only when there is neither a cache nor a padding mask, and keeps
    the positions from the mask interface. And it takes only a tensor for a finished mask.
    """
    preprocess = masking_utils._preprocess_mask_arguments

    @wraps(preprocess)
    def extended(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 5:  # A builder from outside transformers.
            return preprocess(*args, **kwargs)
        config, _, mask, cache, position_ids = args[:5]
        if isinstance(mask, CompactMask):  # From `generate`, or from a model around this one.
            return True, mask if is_ours(config) else mask.dense(), None, None, None, None, None
        results = preprocess(*args, **kwargs)
        is_finished, padding, documents, q_length, kv_length, q_offset, kv_offset = results
        if is_finished or not is_ours(config):
            return results
        sinks = _prepare_sinks(cache, padding, args[5] if len(args) > 5 else kwargs["layer_idx"])
        if position_ids is None and not sinks:
            return results
        placed = _Placed(q_offset, position_ids if documents is None else None, documents, sinks)
        return is_finished, padding, documents, q_length, kv_length, placed, kv_offset

    masking_utils._preprocess_mask_arguments = extended
