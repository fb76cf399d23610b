"""What the models of transformers run on a CPU in place of their linear-attention kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..workload import Form

_DELTA = {  # By whether the decay is per channel: the model, its chunked form and its step.
    False: ("qwen3_5", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    True: ("kimi_linear", "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}


def _function(model: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)


def delta_rule(per_channel: bool, chunk_size: int, state: Tensor | None) -> Form:
    """Of q, k, v, decay and beta with their heads first. With a `state` it is the step."""
    model, chunked, recurrent = _DELTA[per_channel]
    function = _function(model, chunked if state is None else recurrent)
    options = {"chunk_size": chunk_size, "initial_state": state, "output_final_state": True}
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs), **options)[0].transpose(
        1, 2
    )


def mamba2(chunk_size: int) -> Form:
    """Of q, k, v and decay. With A = -1 its steps are -decay, by which it multiplies x."""
    scan = _function("mamba2", "mamba2_chunk_scan")

    def form(q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> Tensor:
        c, b, x = (y.transpose(1, 2) for y in (q, k, v / -decay[..., None]))
        out = scan(x, -decay.mT, -decay.new_ones(decay.shape[1]), b, c, chunk_size)
        return (out if isinstance(out, Tensor) else out[0]).transpose(1, 2)

    return form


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
