"""Every [B, N, C] layer, for the tests that all must pass. A new mechanism adds a line."""

from collections.abc import Callable
from dataclasses import dataclass

import AttentionGrid as ag

WIDTH, HEADS = 24, 4


@dataclass(frozen=True)
class Mechanism:
    name: str
    build: Callable  # (causal) -> a layer of width WIDTH, with blocks and windows of a few tokens.
    forms: tuple[bool, ...] = (False, True)  # The values of `causal` that it has.
    rotary: bool = True  # Whether it takes `use_rotary`.
    alibi: bool = False  # Whether it takes `use_alibi`.


def layer(kind, *arguments, **options):
    """`build` for a class that starts with (d_model, num_heads) and takes `causal`."""
    return lambda causal: getattr(ag, kind)(WIDTH, HEADS, *arguments, causal=causal, **options)


def aft(kind, *arguments, **options):
    return lambda causal: ag.AFTAttention(kind(WIDTH, *arguments, causal=causal, **options))


def colt5(causal):
    heads = {"light_heads": 2, "light_dim_head": 8, "heavy_heads": 3, "heavy_dim_head": 4}
    counts = {"num_heavy_tokens_q": 9, "num_heavy_tokens_kv": 8, "light_window_size": 6}
    return ag.Colt5Attention(WIDTH, causal=causal, **heads, **counts)


MECHANISMS = [
    Mechanism("aft-simple", aft(ag.AFTSimple), rotary=False),
    Mechanism("aft-local", aft(ag.AFTLocal, 64, 5, batch_first=True), rotary=False),
    Mechanism("aft-full", aft(ag.AFTFull, 64, bias_rank=3), rotary=False),
    Mechanism("aft-conv", layer("AFTConv1d", 5), rotary=False),
    Mechanism("delta", layer("GatedDeltaNet"), forms=(True,), rotary=False),
    Mechanism("kda", layer("GatedDeltaNet", per_channel_decay=True), forms=(True,), rotary=False),
    Mechanism("self", layer("SelfAttention"), alibi=True),
    Mechanism("multi-query", layer("MultiQueryAttention", 2), alibi=True),
    Mechanism("local", layer("LocalAttention", 5), alibi=True),
    Mechanism("global", layer("GlobalAttention", 5), alibi=True),
    Mechanism("cross", layer("CrossAttention", add_bias_kv=True)),
    Mechanism("hash", layer("HashAttention", 4, num_kv_heads=2), alibi=True),
    Mechanism("hierarchical", layer("HierarchicalAttention", 2, num_kv_heads=2)),
    Mechanism("colt5", colt5),
    Mechanism("dilated", layer("DilatedAttention", 3, 4), alibi=True),
    Mechanism("landmark", layer("LandmarkAttention", 5), forms=(True,)),
    Mechanism("landmark top-k", layer("LandmarkAttention", 4, 2), forms=(True,)),
    Mechanism("latent", layer("LatentAttention", 10, 4, rotary=ag.Rotary(base=50)), alibi=True),
    Mechanism("longnet", layer("LongNet", [1, 2, 3], [4, 9, 20]), alibi=True),
]
