"""What the models of transformers run on a CPU in place of their linear-attention kernels."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_DELTA = {  # By whether the decay is per channel: the model, its chunked form and its step.
    False: ("qwen3_5", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    True: ("kimi_linear", "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}


@cache
def _function(model: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)


def recurrence(chunk_size: int, state: Tensor | None, *inputs: Tensor) -> Tensor:
    """Of q, k, v, decay and perhaps beta, with their heads first. With a `state` it is the step."""
    q, k, v, decay, *beta = (x.transpose(1, 2) for x in inputs)
    if beta:
        model, chunked, recurrent = _DELTA[decay.ndim == 4]
        options = {"chunk_size": chunk_size, "initial_state": state, "output_final_state": True}
        function = _function(model, chunked if state is None else recurrent)
        out = function(q, k, v, decay, *beta, **options)
    else:  # Mamba-2 with A = -1. Its steps are -decay, by which it multiplies x.
        scan, rates = _function("mamba2", "mamba2_chunk_scan"), -decay.new_ones(decay.shape[2])
        out = scan(v / -decay[..., None], -decay, rates, k, q, chunk_size)
    return (out if isinstance(out, Tensor) else out[0]).transpose(1, 2)


def qwen_layer(layer: Any) -> torch.nn.Module:
    """Qwen3.5's linear layer with the weights of a `GatedDeltaNet`."""
    from transformers import Qwen3_5TextConfig

    config = Qwen3_5TextConfig(
        hidden_size=layer.d_model,
        linear_num_key_heads=layer.num_heads,
        linear_num_value_heads=layer.num_heads,
        linear_key_head_dim=layer.head_dim,
        linear_value_head_dim=layer.head_dim,
    )
    theirs = _function("qwen3_5", "Qwen3_5GatedDeltaNet")(config, 0)
    names = {"qkv_proj": "qkv", "gate_proj": "z", "beta_proj": "b", "decay_proj": "a"}
    weights = dict(layer.state_dict())
    for ours, letters in names.items():
        weights[f"in_proj_{letters}.weight"] = weights.pop(f"{ours}.weight")
    weights["conv1d.weight"] = weights.pop("conv_weight")[:, None]
    theirs.load_state_dict(weights)
    return theirs
