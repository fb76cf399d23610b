"""The CoLT5 attention layer beside the `colt5-attention` package."""

from collections.abc import Iterator
from random import Random

import torch

from AttentionGrid import Colt5Attention
from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.layer_trial import error_against_float64, layer_step, random_tokens
from AttentionGrid.bench.targets import Speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Shape, Spec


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
    x, dout = random_tokens(spec)
    layer = Colt5Attention(dim, causal=False, **sizes)

    def package() -> Call:
        from colt5_attention import ConditionalRoutedAttention

        return layer_step(ConditionalRoutedAttention(dim, use_flash_attn=True, **sizes), x, dout)

    limit = {"peak": limits.arithmetic(spec.device, spec.dtype)}
    peers = [Peer("colt5-attention", package, checked=False)]
    weights = sum(p.numel() for p in layer.light.parameters()) * shape.length
    weights += sum(p.numel() for p in layer.heavy.parameters()) * shape.length * 3 // 32
    pairs = shape.length * (129 * sizes["light_heads"] + shape.length // 128 * sizes["heavy_heads"])
    flops = shape.batch * (2 * weights + 4 * 64 * pairs) * (3 if spec.train else 1)
    return Trial(
        layer_step(layer, x, dout), peers, error_against_float64(layer, x, dout), flops, limit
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
