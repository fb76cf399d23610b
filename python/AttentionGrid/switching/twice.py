"""Attention with a second derivative.

PyTorch's own has one wherever it forms all the weights, as it does for dropout and learned biases,
so a gradient penalty would otherwise stop working when a model is switched.
"""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..ops import autograd, sdpa
from ..ops.operator import Operator
from ..ops.tensors import Items, accumulator_dtype

_COLUMNS = 512


class _TwiceDifferentiable(Operator):
    """`op`, whose backward pass under `create_graph=True` is made of PyTorch's operators."""

    def __init__(self, op: Operator) -> None:
        vars(self).update(vars(op))
        self._function = autograd.differentiable(self)

    def gradients(
        self,
        tensors: Items,
        options: Items,
        results: Items,
        upstream: Items,
        needed: tuple[bool, ...],
    ) -> Items:
        if not torch.is_grad_enabled():
            return super().gradients(tensors, options, results, upstream, needed)
        # One tensor may be q, k and v at once, and has a gradient as each.
        inputs = [x.view_as(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        call: dict[str, Any] = dict(zip_longest((x.name for x in self.schema.inputs), inputs))
        call |= {x[0]: value for x, value in zip(self.schema.options, options, strict=True)}
        q, k, v = (call[x].to(accumulator_dtype(call["q"].dtype)) for x in "qkv")
        logits = {x: call[x] for x in ("causal", "top_left", "scale", "mask", "bias")}
        gains = self._gains(q, k, call["dropout"], call["seed"]) if call["dropout"] else None
        with torch.autocast("cpu", enabled=False):
            out = reference.attention(q, k, v, gains=gains, **logits).to(upstream[0].dtype)
        wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(out, wanted, upstream[0], create_graph=True))
        return tuple(next(found) if need else None for need in needed)

    def _gains(self, q: Tensor, k: Tensor, dropout: float, seed: Tensor) -> Tensor:
        """What dropout multiplied each weight by: even weights on one-hot values show it."""
        (batch, heads, nq, _), nk = q.shape, k.shape[2]
        positions, parts = torch.arange(nk), []
        for columns in positions.split(_COLUMNS):
            v = (positions[:, None] == columns).to(q.dtype).expand(batch, heads, -1, -1)
            call = {"q": q.new_zeros(batch, heads, nq, 1), "k": q.new_zeros(batch, heads, nk, 1)}
            arguments = self.bind(call | {"v": v, "dropout": dropout, "seed": seed})
            parts.append(self.run_forward(*arguments, 1)[0])
        return (torch.cat(parts, -1) > 0).to(q.dtype) * (1 / (1 - dropout) if dropout < 1 else 0)


attention_op = _TwiceDifferentiable(sdpa.attention_op)
