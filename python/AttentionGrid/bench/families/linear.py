"""Linear attention, its convolution and its layer, beside ONNX Runtime and transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu

from AttentionGrid import GatedDeltaNet, causal_conv1d, linear_attention, reference

from ..case import BF16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..layer import against_float64, layer_step, tokens
from ..limits import Limit
from ..peers import fallbacks, onnx_runtime
from ..sampler import CaseSampler, Swept
from ..workload import Form, Workload
from . import Family, layers

# Of transformers' fallbacks, whose defaults are not always the best.
CHUNK_SIZES = {"gated-delta": (32, 64), "kda": (8, 16), "mamba2": (32, 64)}


def workload(case: Case) -> Workload:
    """q, k, v, decay and, but for Mamba-2, beta, laid out as a model has them."""
    work = Workload.random(replace(case, layout="token-major"))
    q, k, v = work.inputs
    batch, heads, length, head_dim = v.shape
    channels = [head_dim] * (case.mechanism == "kda")
    decay = -(torch.randn(batch, length, heads, *channels, device=case.device) - 3).exp()
    gates = [decay, torch.rand(batch, length, heads, device=case.device)]
    gates = gates[:1] if case.mechanism == "mamba2" else gates
    k = normalize(k.transpose(1, 2), dim=3).transpose(1, 2)
    return replace(work, inputs=[q, k, v, *(x.transpose(1, 2) for x in gates)])


def _form(function: Any, case: Case, state: Tensor | None = None) -> Form:
    def form(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None = None) -> Tensor:
        scale = 1 if case.mechanism == "mamba2" else None
        options = {"decay": decay, "beta": beta, "scale": scale, "state": state}
        return function(q, k, v, **options, return_state=True)[0]

    return form


def recurrence(case: Case) -> Trial:
    """A row of one token is a step from a state. One head is checked."""
    work, shape = workload(case), case.shape
    state = None
    if shape.length == 1 and case.mechanism != "mamba2":
        state = torch.randn(*shape.q[:2], shape.head_dim, shape.head_dim, device=case.device)

    def fallback(chunk_size: int) -> Any:
        eager = replace(work, case=replace(case, interface="function"))  # Or its loops unroll.
        if case.mechanism == "mamba2":
            return eager.step(fallbacks.mamba2(chunk_size))
        return eager.step(fallbacks.delta_rule(case.mechanism == "kda", chunk_size, state))

    sizes = CHUNK_SIZES[case.mechanism][: 2 if state is None else 1]
    peers = [Peer(f"transformers {size}", partial(fallback, size)) for size in sizes]
    if onnx_runtime.serves(case):
        peers.append(onnx_runtime.linear_attention(work, state))
    head = int(torch.randint(shape.heads, ()))
    place = slice(1), slice(head, head + 1)
    exact = _form(reference.linear_attention, case, None if state is None else state[place])
    error = work.against(exact, [place] * len(work.inputs))
    # Each token reads the state once or twice, and writes to it.
    products = (2 if case.mechanism == "mamba2" else 3) * (3 if case.train else 1)
    flops = 2.0 * products * work.inputs[2].numel() * shape.head_dim
    trial = work.trial(_form(linear_attention, case, state), peers, error, flops)
    return replace(trial, limits={}) if case.dtype is BF16 else trial  # Its products are fp32.


def convolution(case: Case) -> Trial:
    work = tokens(case)
    (x,), weight = work.inputs, torch.randn(case.shape.d_model, 4, device=case.device) / 2

    def plain(x: Tensor) -> Tensor:
        taps = weight.to(x.dtype)[:, None]
        return silu(torch.conv1d(x.mT, taps, padding=3, groups=len(taps))[..., :-3]).mT

    ours = partial(causal_conv1d, weight=weight, activation="silu")
    copy = Limit(x.clone, 2 * x.nbytes)
    return Trial(
        work.step(ours), work.peers(plain), work.against(plain), copy.work, {"peak": copy}, "B"
    )


def layer(case: Case) -> Trial:
    """As in Qwen3.5-0.8B, the heads together are twice as wide as a token."""
    heads, head_dim = case.shape.heads, case.shape.head_dim
    work = tokens(replace(case, shape=replace(case.shape, heads=heads // 2)))
    ours = GatedDeltaNet(heads // 2 * head_dim, heads, head_dim=head_dim)
    peer = Peer("transformers", lambda: layer_step(fallbacks.qwen_layer(ours), work))
    return Trial(layer_step(ours, work), [peer], against_float64(ours, work))


def rows(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu":  # The CUDA kernels are not tuned, and have no targets.
        return
    shape = Shape(1, 16, 2048, 128)
    drawn = Shape(
        rng.randint(1, 2), rng.randint(3, 12), rng.randint(500, 2000), rng.choice([64, 128])
    )
    for mechanism in ("gated-delta", "kda"):
        yield Case(mechanism, recurrence, FP32, shape)
        yield Case(mechanism, recurrence, FP32, replace(shape, length=1))
    # KDA has no such row, because its fallback takes minutes to time in training.
    yield Case("gated-delta", recurrence, FP32, shape, train=True)
    yield from Case("gated-delta", recurrence, FP32, drawn).both()
    yield Case("gated-delta", recurrence, BF16, shape)
    yield Case("mamba2", recurrence, FP32, shape)
    yield Case("conv1d", convolution, FP32, replace(shape, heads=48))
    yield from Case("delta-layer", layer, FP32, shape).both()


def draw(sampler: CaseSampler) -> Case:
    """The float64 recurrence takes a Python step for each token, which bounds the length."""
    steps = not sampler.case.train and sampler.chance(0.3)
    cost = {"kda": 40, "conv1d": 0}.get(sampler.case.mechanism, 8)

    def shape() -> Shape:
        return sampler.shape(1 if steps else 2, 1 if steps else 2048)

    return sampler.fit(shape, lambda s: 20 + cost * max(s.head_dim, 64), layouts=())


def draw_layer(sampler: CaseSampler) -> Case:
    return layers.fit(sampler, partial(sampler.shape, most=1024), heads_by=2)


SWEPT = [
    *(Swept(mechanism, recurrence, draw, train_share=0.4) for mechanism in CHUNK_SIZES),
    Swept("conv1d", convolution, draw),
    Swept("delta-layer", layer, draw_layer, ["layer"], weight=1.5),
]
FAMILIES = [Family("linear", rows, SWEPT)]
