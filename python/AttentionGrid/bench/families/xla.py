"""Our attention under JAX, beside JAX's own and beside our PyTorch path. It needs the jax extra."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import Any

import torch

from AttentionGrid import attention, patterns

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Step, Workload
from . import Family, decode


def _compiled_step(work: Workload, attend: Callable[..., Any]) -> Step:
    """As `Workload.step`, under `jax.jit` and on [B, N, H, D]. It waits for its results."""
    import jax

    def train(q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    tensors = work.inputs if work.dout is None else (*work.inputs, work.dout)
    rows = (x.transpose(1, 2).contiguous() for x in tensors)
    arrays = [jax.numpy.from_dlpack(x).copy() for x in rows]
    step = jax.jit(train if work.dout is not None else lambda *qkv: (attend(*qkv),))

    def call() -> tuple[Any, ...]:
        results = step(*arrays)
        results[-1].block_until_ready()
        return results

    return call


def trial(case: Case, causal: bool = False, window: int | None = None) -> Trial:
    import jax

    from AttentionGrid.jax import dot_product_attention

    causal = causal or case.mechanism in ("causal", "window")
    work = Workload.random(case, visible=softmax.causal if causal else None)
    pattern, reach = None, None
    if window is not None:
        work = replace(work, visible=softmax.window(window))
        pattern, reach = patterns.window(window), (window, 0)
    ours, theirs = (
        partial(function, is_causal=causal, local_window_size=reach)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    in_torch = softmax.trial(work, partial(attention, pattern=pattern, causal=causal), [])

    def error(results: tuple[Any, ...]) -> float:
        if isinstance(results[0], jax.Array):
            results = tuple(torch.from_dlpack(x).transpose(1, 2) for x in results)
        return in_torch.error(results)

    def in_fp32(*qkv: Any) -> Any:
        return theirs(*(x.astype("float32") for x in qkv)).astype(qkv[0].dtype)

    peers = [Peer("ours in torch", lambda: in_torch.ours, own_threads=True)]
    native = in_fp32 if case.dtype is FP16 else theirs  # It has no fp16 on the CPU.
    peers.append(Peer("jax.nn", partial(_compiled_step, work, native), own_threads=True))
    if case.dtype is BF16:
        wide = partial(_compiled_step, work, in_fp32)
        peers.append(Peer("jax.nn in fp32", wide, own_threads=True, on_request=True))
    step = _compiled_step(work, ours)
    return replace(in_torch, ours=step, peers=peers, error=error, own_threads=True)


def rows(device: str, rng: Random) -> Iterator[Case]:
    drawn = Shape(rng.randint(1, 3), rng.randint(2, 6), rng.randint(256, 1536), 64)
    variants = [
        ("causal", FP32, Shape(1, 8, 2048, 64)),
        ("dense", FP32, Shape(1, 8, 2048, 64)),
        ("causal", BF16, Shape(1, 4, 2048, 64)),
        ("dense", FP32, Shape(8, 12, 128, 64)),
        ("causal", FP32, Shape(1, 4, 128, 64)),
        ("causal", FP32, drawn),
    ]
    for kind, dtype, shape in variants if device == "cpu" else ():
        for case in Case("jax", trial, dtype, shape, layout="token-major", interface="jax").both():
            yield case.having(f"{kind} {case.detail}", causal=kind == "causal")


def draw(sampler: CaseSampler) -> Case:
    """`jax.nn` computes every score, and holds them all."""
    mechanism = sampler.case.mechanism

    def shape() -> Shape:
        if mechanism == "decode":
            return decode.drawn_shape(sampler, sampler.size(1, 32))
        return sampler.shape(grouped=True)

    case = replace(sampler.fit(shape, lambda s: 3 * s.length), layout="token-major")
    return case.having(window=sampler.size(4, 512)) if mechanism == "window" else case


SWEPT = [
    Swept(mechanism, trial, draw, ["jax"], 0.6, train_share=0 if mechanism == "decode" else 0.5)
    for mechanism in ("dense", "causal", "window", "decode")
]
FAMILIES = [Family("xla", rows, SWEPT)] if find_spec("jax") else []
