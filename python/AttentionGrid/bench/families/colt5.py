"""The CoLT5 attention layer beside the `colt5-attention` package."""

from collections.abc import Iterator
from random import Random

from AttentionGrid import Colt5Attention

from .. import limits
from ..case import FP32, Case, Shape
from ..compare import Peer, Trial
from ..layer import against_float64, layer_step, tokens
from ..sampler import CaseSampler, Swept
from ..workload import Step
from . import Family


def trial(case: Case) -> Trial:
    """Whole layers, projections included. The package has its own router, so it is not checked."""
    shape, dim, work = case.shape, case.shape.d_model, tokens(case)
    sizes = {
        "num_heavy_tokens_q": shape.length // 16,
        "num_heavy_tokens_kv": shape.length // 8,
        "light_heads": shape.heads // 4,
        "heavy_heads": shape.heads * 3 // 4,
    }
    layer = Colt5Attention(dim, causal=False, **sizes)

    def package() -> Step:
        from colt5_attention import ConditionalRoutedAttention

        return layer_step(ConditionalRoutedAttention(dim, use_flash_attn=True, **sizes), work)

    limit = {"peak": limits.arithmetic(case.device, case.dtype)}
    peers = [Peer("colt5-attention", package, checked=False)]
    weights = sum(p.numel() for p in layer.light.parameters()) * shape.length
    weights += sum(p.numel() for p in layer.heavy.parameters()) * shape.length * 3 // 32
    pairs = shape.length * (129 * sizes["light_heads"] + shape.length // 128 * sizes["heavy_heads"])
    flops = shape.batch * (2 * weights + 4 * 64 * pairs) * (3 if case.train else 1)
    return Trial(layer_step(layer, work), peers, against_float64(layer, work), flops, limit)


def rows(device: str, rng: Random) -> Iterator[Case]:
    for shape in (Shape(1, 8, 4096, 64), Shape(1, 4, 512 * rng.randint(4, 20), 64)):
        yield from Case("colt5", trial, FP32, shape).both()


def draw(sampler: CaseSampler) -> Case:
    """In fp32, since 16-bit scores route other tokens than the float64 reference does."""

    def shape() -> Shape:
        return Shape(sampler.size(1, 4), sampler.rng.choice((4, 8)), sampler.length(32), 64)

    return sampler.fit(shape, lambda s: 2 * s.d_model + s.length / 100, heads_by=4, layouts=())


FAMILIES = [Family("colt5", rows, [Swept("colt5", trial, draw, ["layer"], 1.5, dtypes=["fp32"])])]
