"""What `torch.onnx.export` records in place of our operators: their formulas, with all logits."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..schema import Items
from .onnx_patterns import pair_counts
from .tensors import accumulator_dtype

if TYPE_CHECKING:
    from .operator import Operator


def apply(op: "Operator", tensors: Items, options: Items, count: int) -> Sequence[Tensor]:
    if op.name not in _FORMULAS:
        raise NotImplementedError(f"{op.caller}: cannot be exported to ONNX")
    more = tensors[len(op.schema.inputs) :]
    call = SimpleNamespace(op=op.caller, more=more, count=count, **op.named(tensors, options))
    if not torch.jit.is_tracing():  # There, sizes are tensors.
        op.fake_results(tensors, options)  # It checks the arguments.
    return _FORMULAS[op.name](call)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // x.shape[1]
    x = x if group == 1 else x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)
    return x.to(accumulator_dtype(q.dtype))


def _logits(call: Any) -> Tensor:
    """[B, H, Nq, Nk], and -inf where a key is hidden."""
    q, k = call.q, call.k
    if k.dtype is not q.dtype:
        raise NotImplementedError(f"{call.op}: {k.dtype} keys cannot be exported to ONNX")
    h, i, j = (torch.arange(n, device=q.device) for n in (q.shape[1], q.shape[2], k.shape[2]))
    h, i = h[:, None, None], i[None, None, :, None]
    lengths = k.shape[2] if call.kv_lengths is None else call.kv_lengths[:, None, None, None]
    i = i if call.top_left else i + (lengths - q.shape[2])

    scale = q.shape[3] ** -0.5 if call.scale is None else call.scale
    logits = (_for_each_head(q, q) * scale) @ _for_each_head(k, q).transpose(2, 3)
    if call.softcap is not None:
        logits = call.softcap * (logits / call.softcap).tanh()
    if call.bias is not None:
        logits = logits + call.bias
    if call.relative_bias is not None:
        radius = call.relative_bias.shape[1] // 2
        logits = logits + call.relative_bias[h, (j - i).clamp(-radius, radius) + radius]
    if call.alibi_slopes is not None:
        logits = logits - call.alibi_slopes[..., None, None] * (j - i).abs()
    masks = [call.mask, j <= i if call.causal else None]
    masks.append(None if call.kv_lengths is None else j < lengths)
    if call.pattern:
        counts = pair_counts(call.op, call.pattern, call.more, h, i, j)
        if counts.dtype is not torch.bool:
            logits, counts = logits + counts.to(logits.dtype).log(), counts > 0
        masks.append(counts)
    for mask in masks:
        logits = logits if mask is None else logits.where(mask, -torch.inf)
    return logits


def _weights(call: Any) -> list[Tensor]:
    """The probabilities, and the log-sum-exp if it is wanted."""
    logits = _logits(call)
    if call.sinks is not None:
        logits = torch.cat([logits, call.sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    sees = logits.amax(-1, keepdim=True) != -torch.inf
    weights = logits.softmax(-1).where(sees, 0)
    lse = [logits.logsumexp(-1).where(sees[..., 0], -torch.inf)] if call.count > 1 else []
    return [weights if call.sinks is None else weights[..., :-1], *lse]


def _attention(call: Any) -> list[Tensor]:
    if call.dropout:
        raise NotImplementedError(f"{call.op}: dropout cannot be exported to ONNX (call .eval())")
    weights, *lse = _weights(call)
    return [(weights @ _for_each_head(call.v, call.q)).to(call.q.dtype), *lse]


def _rotary(call: Any) -> list[Tensor]:
    x, positions = call.x, call.positions
    if positions is None:
        positions = torch.arange(x.shape[2], device=x.device)
    positions = positions.reshape(-1, 1, x.shape[2])
    if hasattr(call, "cosines"):
        cos, sin = (table[positions + call.offset] for table in (call.cosines, call.sines))
    else:
        angles = (positions.double() + call.offset)[..., None] * _frequencies(call)
        # Whole turns are taken out in float64, in which ONNX Runtime has no cosine.
        angles = ((angles - angles.round()).to(accumulator_dtype(x.dtype))) * torch.tensor(
            2 * torch.pi, dtype=accumulator_dtype(x.dtype), device=x.device
        )
        cos, sin = (y * getattr(call, "magnitude", 1.0) for y in (angles.cos(), angles.sin()))
    pairs = cos.shape[-1]
    if call.interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], 4 if call.interleaved else 3)
    return [torch.cat([turned.flatten(3).to(x.dtype), x[..., 2 * pairs :]], 3)]


def _frequencies(call: Any) -> Tensor:
    """In turns for each position."""
    pairs = int(call.rotary_dim) // 2
    turns = [call.base ** (-p / pairs) / (2 * torch.pi) for p in range(pairs)]
    for p in range(pairs if hasattr(call, "factor") else 0):
        ramp = min(max((p - call.ramp_start) / (call.ramp_end - call.ramp_start), 0), 1)
        turns[p] *= 1 - ramp + ramp / call.factor
    return torch.tensor(turns, dtype=torch.float64, device=call.x.device)


_FORMULAS: dict[str, Callable[[Any], list[Tensor]]] = {
    "attention": _attention,
    "attention_weights": _weights,
    "rotary_embedding": _rotary,
    "rotary_scaled": _rotary,
    "rotary_by_tables": _rotary,
}
