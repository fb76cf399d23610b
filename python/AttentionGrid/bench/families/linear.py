"""Linear attention and its layer, beside ONNX Runtime and transformers."""

from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch.nn.functional import normalize

import AttentionGrid as ag
from AttentionGrid import reference

from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..layer import against_float64, layer_step, tokens
from ..peers import fallbacks, onnx_runtime
from ..sampler import CaseSampler, Swept
from ..workload import Workload

# Of transformers' fallbacks, whose defaults are not always the best.
CHUNK_SIZES = {"gated-delta": (32, 64), "kda": (8, 16), "mamba2": (32, 64)}


def workload(case: Case) -> Workload:
    """q, k, v, decay and, but for Mamba-2, beta, laid out as a model has them."""
    work = Workload.random(case.but(layout="token-major"))
    q, k, v = work.inputs
    batch, heads, length, head_dim = v.shape
    channels = [head_dim] * (case.mechanism == "kda")
    gates = [-(torch.randn(batch, length, heads, *channels) - 3).exp()]
    gates += [torch.rand(batch, length, heads)] * (case.mechanism != "mamba2")
    k = normalize(k.transpose(1, 2), dim=3).transpose(1, 2)
    return work.on(q, k, v, *(x.transpose(1, 2) for x in gates))


def form(library: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any = None, **options: Any) -> Any:
    options |= {"decay": decay, "beta": beta, "scale": 1 if beta is None else None}
    out = library.linear_attention(q, k, v, **options)
    return out[0] if options.get("return_state") else out


def recurrence(case: Case) -> Trial:
    """A delta rule on one token is a step from a state. One head is checked."""
    work, shape, head = workload(case), case.shape, case.shape.one_head()
    steps = shape.length == 1 and case.mechanism != "mamba2"
    state = torch.randn(*shape.q[:2], shape.head_dim, shape.head_dim) if steps else None
    eager = replace(work, case=case.but(interface="function"))  # Compiling unrolls its loops.
    peers = [
        eager.peer(f"transformers {size}", partial(fallbacks.recurrence, size, state))
        for size in CHUNK_SIZES[case.mechanism][: 1 if steps else 2]
    ]
    if onnx_runtime.serves(case):
        peers.append(onnx_runtime.linear_attention(work, state))
    exact = partial(form, reference, state=None if state is None else state[head])
    error = work.against(exact, [head] * len(work.inputs))
    # Each token reads the state once or twice, and writes to it.
    products = (2 if case.mechanism == "mamba2" else 3) * (3 if case.train else 1)
    flops = 2.0 * products * work.inputs[2].numel() * shape.head_dim
    trial = work.trial(partial(form, ag, state=state, return_state=True), peers, error, flops)
    return replace(trial, limits={}) if case.dtype is BF16 else trial  # Its products are fp32.


def layer(case: Case) -> Trial:
    """As in Qwen3.5-0.8B, the heads together are twice as wide as a token."""
    heads, head_dim = case.shape.heads, case.shape.head_dim
    work = tokens(case.but(heads=heads // 2))
    ours = ag.GatedDeltaNet(heads // 2 * head_dim, heads, head_dim=head_dim)
    peer = Peer("transformers", lambda: layer_step(fallbacks.qwen_layer(ours), work))
    return Trial(layer_step(ours, work), [peer], against_float64(ours, work))


def rows(seed: int) -> Cases:
    """The CUDA kernels are not tuned, and have no rows."""
    rng, usual = Random(f"{seed} linear"), Shape(1, 16, 2048, 128)
    sizes = rng.randint(1, 2), rng.randint(3, 12), rng.randint(500, 2000), rng.choice([64, 128])
    delta, kda, mamba2 = (Case(mechanism, recurrence, FP32, usual) for mechanism in CHUNK_SIZES)
    yield from (*delta.both(), *delta.but(shape=Shape(*sizes)).both(), delta.but(dtype=BF16))
    yield from (delta.but(length=1), kda, kda.but(length=1), mamba2)
    yield kda.but(heads=4, length=1024, train=True)  # Its fallback is too slow for the usual size.
    yield from Case("delta-layer", layer, FP32, usual).both()


def draw(sampler: CaseSampler) -> Case:
    """The float64 recurrence takes a Python step for each token, which bounds the length."""
    lengths = (1, 1) if not sampler.case.train and sampler.chance(0.3) else (2, 2048)
    cost = {"kda": 40, "conv1d": 0}.get(sampler.case.mechanism, 8)
    shape = partial(sampler.shape, *lengths)
    return sampler.fit(shape, lambda s: 20 + cost * max(s.head_dim, 64), layouts=())


def draw_layer(sampler: CaseSampler) -> Case:
    return sampler.fit_layer(partial(sampler.shape, most=1024), heads_by=2)


SWEPT = [
    *(Swept(mechanism, recurrence, draw, train_share=0.4) for mechanism in CHUNK_SIZES),
    Swept("delta-layer", layer, draw_layer, ["layer"], weight=1.5),
]
