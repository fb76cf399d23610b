"""One of our layers beside the same weights in plain PyTorch."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from AttentionGrid.bench.case import Peer, Trial
from AttentionGrid.bench.reference import worst_error
from AttentionGrid.bench.workload import Attend, Spec, Step, in_fp32

# (layer, x) -> out
Run = Callable[[Any, Tensor], Tensor]


def layer_step(layer: nn.Module, x: Tensor, dout: Tensor | None, run: Run | None = None) -> Step:
    """Returns the output and the gradient of `x`; those of the parameters are computed too."""
    layer.to(x).train(dout is not None).requires_grad_(dout is not None)
    call = partial(run, layer) if run else layer
    if dout is None:
        return lambda: (call(x),)
    leaves = [x.detach().requires_grad_(), *layer.parameters()]

    def train() -> tuple[Tensor, ...]:
        out = call(leaves[0])
        return out.detach(), torch.autograd.grad(out, leaves, dout, allow_unused=True)[0]

    return train


def error_against_float64(
    layer: nn.Module, x: Tensor, dout: Tensor | None, run: Run | None = None
) -> Callable[[Any], float]:
    wide = None if dout is None else dout.cpu().double()
    exact = layer_step(deepcopy(layer).to(x.dtype), x.cpu().double(), wide, run)()
    return lambda result: worst_error(result, zip(result, exact, strict=True))


def random_tokens(spec: Spec) -> tuple[Tensor, Tensor | None]:
    """x [B, N, H D] and, in training, the gradient of the output."""
    shape = spec.shape
    size = (shape.batch, shape.queries or shape.length, shape.heads * shape.width)
    x = torch.randn(size, dtype=spec.dtype, device=spec.device)
    return x, torch.randn_like(x) if spec.train else None


def projected(form: Attend, context: Tensor | None = None) -> Run:
    """`form` between the projections of a `ProjectedAttention`, as a model would write it."""

    def run(layer: Any, x: Tensor) -> Tensor:
        source = x if context is None else context.to(x.dtype)
        q, k, v = (
            y.unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
            for y in (layer.q_proj(x), layer.k_proj(source), layer.v_proj(source))
        )
        return layer.out_proj(form(q, k, v).transpose(1, 2).flatten(2))

    return run


def layer_trial(
    spec: Spec,
    layer: nn.Module,
    form: Attend,
    ours: Run | None = None,
    around: Callable[[Attend], Run] = projected,
) -> Trial:
    """The peer is `around(form)`, and the reference the same in float64."""
    x, dout = random_tokens(spec)
    forms = {"pytorch": form} | ({"pytorch in fp32": in_fp32(form)} if x.itemsize == 2 else {})
    return Trial(
        ours=layer_step(layer, x, dout, ours),
        peers=[
            Peer(name, partial(layer_step, layer, x, dout, around(each)))
            for name, each in forms.items()
        ],
        error=error_against_float64(layer, x, dout, around(form)),
        work=0,
        limits={},
    )
