"""The gated delta rule, KDA, Mamba-2 and the causal convolution, for CPU tensors.

Each function takes the one that it replaces as `own`, and then that one's arguments.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.activations import ACT2FN

from ....ops import internals
from ....ops.linear import causal_conv1d, linear_attention
from ....ops.reporting import count_passed_over
from ..packing import offsets_of
from .documents import document_starts, is_packed
from .families import MAMBA_1

_MOST_TAPS = 16  # Of `causal_conv1d`.


def replacements(family: str) -> dict[str, Any]:
    """Our functions, by the names of those that they replace."""
    return {
        "causal_conv1d_forward": _unpacked_convolve if family in MAMBA_1 else _convolve,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "torch_recurrent_gated_delta_rule": _delta_rule,
        "chunk_kimi_delta_attention": _delta_rule,
        "recurrent_kimi_delta_attention": _delta_rule,
        "mamba2_scan_forward": _mamba2,
        "mamba2_split_conv1d_scan_combined": _fused_mamba2,
    }


def _keeps_own_kernels(x: Tensor, taps: int = 1) -> bool:
    """Whether the call is left to the model's own function. If so, the report gets the reason."""
    if not x.is_cpu:
        reason = f"on {x.device.type}"
    elif internals.is_exporting() or internals.has_tangents():
        reason = "that is exported, or differentiated in forward mode,"
    elif taps > _MOST_TAPS:
        reason = f"whose convolution has more than {_MOST_TAPS} taps"
    else:
        return False
    count_passed_over(f"a linear layer {reason} keeps its own kernels")
    return True


def _convolve(
    own: Any,
    conv1d: Any,
    x: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    """`x` and the result are [B, C, N]."""
    size = conv1d.kernel_size[0]
    if _keeps_own_kernels(x, size):
        return own(conv1d, x, cache, layer_idx, activation, state_idx, **kwargs)
    weight, length, starts = conv1d.weight.squeeze(1), x.shape[2], document_starts(kwargs, x.mT)
    if cache is not None:  # It puts the tokens that it remembers in front.
        x = cache.update_conv_state(x, layer_idx, state_idx=state_idx, conv_kernel_size=size)
    tokens, is_silu = x.mT.to(weight.dtype), activation in ("silu", "swish")
    options: dict[str, Any] = {"activation": "silu" if is_silu else None}
    if starts is not None:
        options["offsets"] = offsets_of(F.pad(starts, (x.shape[2] - length, 0)))
        tokens = tokens.flatten(0, 1)[None]
    out = causal_conv1d(tokens, weight, conv1d.bias, **options).reshape(x.mT.shape)
    out = out if x.shape[2] == length else out[:, -length:]
    if activation is not None and not is_silu:
        out = ACT2FN[activation](out)
    return out.to(x.dtype).mT


def _unpacked_convolve(own: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Mamba-1's scan would run across documents, so its own convolution is left to refuse them."""
    return own(*args, **kwargs) if is_packed(kwargs) else _convolve(own, *args, **kwargs)


def _recur(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, kwargs: dict[str, Any], **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` on [B, N, H, ...], and its state or None.

    A decay of -inf starts each document afresh. So a row has one state, as a cache expects.
    """
    if (starts := document_starts(kwargs, v)) is not None:
        decay = decay.masked_fill(starts.view(*starts.shape, *[1] * (decay.ndim - 2)), -math.inf)
    q, k, v, decay = (x.transpose(1, 2) for x in (q, k, v, decay))
    results = linear_attention(q, k, v, decay=decay, **options)
    out, state = results if options["return_state"] else (results, None)
    return out.transpose(1, 2), state


def _delta_rule(own: Any, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Any:
    """With a decay `g` for each head, or for each channel."""
    if _keeps_own_kernels(q):
        return own(q, k, v, **kwargs)
    options = {
        "beta": kwargs["beta"].transpose(1, 2),
        "normalize_qk": kwargs["use_qk_l2norm_in_kernel"],
        "state": _copied_state(kwargs["initial_state"], v),
        "return_state": kwargs["output_final_state"],
    }
    return _recur(q, k, v, kwargs["g"], kwargs, **options)


def _copied_state(state: Tensor | None, v: Tensor) -> Tensor | None:
    """A cache overwrites its state, which a backward pass would need."""
    dtype = torch.promote_types(v.dtype, torch.float32)
    return None if state is None else state.to(dtype, copy=torch.is_grad_enabled())


def _mamba2(
    own: Any, layer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **kwargs: Any
) -> Tensor:
    """`x` and the result are [B, N, H·P]. A cache keeps the state as [B, H, P, D]."""
    if _keeps_own_kernels(x):
        return own(layer, x, b, c, dt, cache, **kwargs)
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx, state_idx=0)
    is_step = state is not None and x.shape[1] == 1
    if not is_step and cache is not None and cache.get_recurrent_states_to_keep(layer.layer_idx):
        count_passed_over("Mamba-2 with a cache that keeps each token's state")
        return own(layer, x, b, c, dt, cache, **kwargs)
    dt = F.softplus(dt + layer.dt_bias.to(dt.dtype))
    dt = (dt if is_step else dt.clamp(*layer.time_step_limit)).float()  # As the model's own does.
    heads = x.unflatten(2, (layer.num_heads, -1)).float()
    q, k = (y.unflatten(2, (layer.n_groups, -1)).float() for y in (c, b))
    decay = -layer.A_log.float().exp() * dt
    state = _copied_state(None if state is None else state.mT, heads)
    options = {"scale": 1.0, "state": state, "return_state": cache is not None}
    out, state = _recur(q, k, heads * dt[..., None], decay, kwargs, **options)
    if state is not None:
        cache.update_recurrent_state(state.mT, layer.layer_idx)
    out = out.addcmul(heads, layer.D[:, None]).flatten(2)
    return out.to(x.dtype) if is_step else out


def _fused_mamba2(own: Any, projected: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """With None, the layer goes on to its convolution and its scan."""
    return None if projected.is_cpu else own(projected, *args, **kwargs)
