"""The CoLT5 attention layer beside the `colt5-attention` package."""

from collections.abc import Iterator
from copy import deepcopy
from random import Random

import torch
from torch import Tensor, nn

from AttentionGrid import Colt5Attention
from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.reference import worst_error
from AttentionGrid.bench.targets import Speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Shape, Spec, Step


def _step(layer: nn.Module, x: Tensor, dout: Tensor | None) -> Step:
    layer.to(x).train(dout is not None).requires_grad_(dout is not None)
    if dout is None:
        return lambda: (layer(x),)
    leaves = [x.detach().requires_grad_(), *layer.parameters()]

    def train() -> tuple[Tensor, ...]:
        out = layer(leaves[0])
        return out.detach(), torch.autograd.grad(out, leaves, dout, allow_unused=True)[0]

    return train


def trial(spec: Spec) -> Trial:
    """Whole layers, projections included. The package has its own router, so it is not checked."""
    shape = spec.shape
    dim = shape.heads * shape.width
    sizes = {
        "num_heavy_tokens_q": shape.length // 16,
        "num_heavy_tokens_kv": shape.length // 8,
        "light_heads": shape.heads // 4,
        "heavy_heads": shape.heads * 3 // 4,
    }
    x = torch.randn(shape.batch, shape.length, dim, dtype=spec.dtype, device=spec.device)
    dout = torch.randn_like(x) if spec.train else None
    layer = Colt5Attention(dim, causal=False, **sizes)
    ours = _step(layer, x, dout)
    exact = _step(
        deepcopy(layer).cpu(), x.cpu().double(), None if dout is None else dout.cpu().double()
    )()

    def package() -> Call:
        from colt5_attention import ConditionalRoutedAttention

        return _step(ConditionalRoutedAttention(dim, use_flash_attn=True, **sizes), x, dout)

    limit = {"peak": limits.arithmetic(spec.device, spec.dtype)}
    peers = [Peer("colt5-attention", package, checked=False)]
    weights = sum(p.numel() for p in layer.light.parameters()) * shape.length
    weights += sum(p.numel() for p in layer.heavy.parameters()) * shape.length * 3 // 32
    pairs = shape.length * (129 * sizes["light_heads"] + shape.length // 128 * sizes["heavy_heads"])
    flops = shape.batch * (2 * weights + 4 * 64 * pairs) * (3 if spec.train else 1)
    return Trial(
        ours, peers, lambda got: worst_error(got, zip(got, exact, strict=True)), flops, limit
    )


def cases(device: str, rng: Random) -> Iterator[Case]:
    for shape in (Shape(1, 8, 4096, 64), Shape(1, 4, 512 * rng.randint(4, 20), 64)):
        for train in (False, True):
            yield timed_case(
                "colt5", Spec(device, torch.float32, shape, train), trial, [Speedup(2)]
            )


def draw(dice: Dice) -> Case:
    """In fp32, since 16-bit scores route other tokens than the float64 reference does."""

    def shape() -> Shape:
        return Shape(dice.size(1, 4), dice.rng.choice((4, 8)), dice.length(32), 64)

    spec = dice.spec(
        shape, lambda s: 2 * s.heads * s.width + s.length / 100, heads_by=4, layouts=()
    )
    return dice.case(spec, trial, [Speedup(2)] if spec.shape.length >= 1024 else [])


SWEPT = [Swept("colt5", draw, ["layer"], weight=1.5, dtypes=["fp32"])]
