"""Our ops under JAX, beside JAX's own. It needs the jax extra."""

import math
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import Any

import torch

import AttentionGrid as ag
from AttentionGrid import reference

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Check, Form, Workload
from . import decode, linear, selected, structured


def trial(case: Case, causal: bool = False, window: int | None = None) -> Trial:
    """`dot_product_attention` on [B, N, H, D], also beside our PyTorch path."""
    from ..peers import xla

    causal = causal or case.mechanism in ("causal", "window")
    visible = softmax.window(window) if window else softmax.causal if causal else None
    pattern, reach = (ag.patterns.window(window), (window, 0)) if window else (None, None)
    work = Workload.random(case, visible=visible)
    in_torch = softmax.trial(work, partial(ag.attention, pattern=pattern, causal=causal), [])
    dout = None if work.dout is None else work.dout.transpose(1, 2)
    step = partial(xla.step, Workload(case, [x.transpose(1, 2) for x in work.inputs], dout))
    options = {"is_causal": causal, "local_window_size": reach}
    ours, theirs = (partial(x.dot_product_attention, **options) for x in (ag.jax, xla.jax.nn))

    def error(results: tuple[Any, ...]) -> float:
        if not isinstance(results[0], torch.Tensor):
            results = tuple(torch.from_dlpack(x).transpose(1, 2) for x in results)
        return in_torch.error(results)

    peer, wide = partial(Peer, own_threads=True), partial(step, xla.in_dtype("float32", theirs))
    native = wide if case.dtype is FP16 else partial(step, theirs)  # It has no fp16 on the CPU.
    peers = [peer("ours in torch", lambda: in_torch.ours), peer("jax.nn", native)]
    peers += [peer("jax.nn in fp32", wide, on_request=True)] * (case.dtype is BF16)
    return replace(in_torch, ours=step(ours), peers=peers, error=error)


def _beside(work: Workload, error: Check, ours: Form, *fixed: Any, **theirs: Form) -> Trial:
    """Each peer runs in fp32, and also in bf16 if the inputs are."""
    from ..peers import xla

    def peer(name: str, dtype: str, form: Form) -> Peer:
        build = partial(xla.step, work, xla.in_dtype(dtype, form), *fixed)
        return Peer(name, build, own_threads=True)

    peers = [peer(name, "float32", form) for name, form in theirs.items()]
    if work.case.dtype is BF16:
        peers += [peer(f"{name} in bf16", "bfloat16", form) for name, form in theirs.items()]
    step = xla.step(work, ours, *fixed)
    return Trial(step, peers, lambda results: error([*map(torch.from_dlpack, results)]))


def other_op(case: Case, kernel: int = 0, top_k: int = 0, block: int = 1) -> Trial:
    from ..peers import xla

    shape, image = case.shape, (math.isqrt(case.shape.length),) * 2
    ours: Any
    match case.mechanism:
        case "conv1d":
            sizes = (shape.batch, shape.length, shape.d_model), (shape.d_model, 4)
            work = Workload.random(case, *sizes)
            ours, exact = (partial(x.causal_conv1d, activation="silu") for x in (ag.jax, reference))
            return _beside(work, work.against(exact), ours, jax=xla.convolution)
        case "neighborhood":
            work, mask = Workload.random(case), reference.neighborhood_mask(image, kernel)
            ours = partial(ag.jax.attention, pattern=ag.patterns.neighborhood(image, kernel))
            error = work.against(partial(reference.attention, mask=mask))
            return _beside(work, error, ours, jax=partial(xla.masked, mask.numpy()[None, None]))
        case "selected":
            work, indices = selected.workload(case, top_k, block)
            return _beside(
                work,
                softmax.against_reference(work),
                lambda at, q, k, v: ag.jax.attention(q, k, v, ag.patterns.selected(at, block)),
                indices,
                jax=partial(xla.masked_to_blocks, block),
                gather=partial(xla.gathered, selected.QUERIES_AT_ONCE, block),
            )
        case "top-keys":
            ours, theirs = partial(ag.jax.top_keys, top_k=top_k), partial(xla.top_keys, top_k)
            return _beside(*selected.indexer_workload(case, top_k), ours, jax=theirs)
        case "latent-decode":
            work = Workload.random(case, shape.q, shape.kv)
            error = work.against(partial(decode.over_rows, reference.attention))
            ours = partial(decode.over_latents, ag.jax.attention)
            return _beside(work, error, ours, jax=partial(decode.over_rows, xla.absorbed))
    work = linear.workload(case)
    # XLA drops the peers' last state, which nothing reads, so ours is not asked for either.
    ours, exact = (partial(linear.form, x) for x in (ag.jax, reference))
    chunked = {"chunked": xla.by_chunk} if case.mechanism == "mamba2" else {}
    return _beside(work, work.against(exact), ours, jax=xla.by_token, **chunked)


def rows(seed: int) -> Cases:
    rng = Random(f"{seed} xla")
    variants = [
        ("causal", FP32, Shape(1, 8, 2048, 64)),
        ("dense", FP32, Shape(1, 8, 2048, 64)),
        ("causal", BF16, Shape(1, 4, 2048, 64)),
        ("dense", FP32, Shape(8, 12, 128, 64)),
        ("causal", FP32, Shape(1, 4, 128, 64)),
        ("causal", FP32, Shape(rng.randint(1, 3), rng.randint(2, 6), rng.randint(256, 1536), 64)),
    ]
    for kind, dtype, shape in variants if SWEPT else ():
        for case in Case("jax", trial, dtype, shape, layout="token-major", interface="jax").both():
            yield case.having(f"{kind} {case.detail}", causal=kind == "causal")


def draw(sampler: CaseSampler) -> Case:
    """`jax.nn` computes every score, and holds them all."""

    def shape() -> Shape:
        decodes = sampler.case.mechanism == "decode"
        return sampler.cache(sampler.size(1, 32)) if decodes else sampler.shape(grouped=True)

    case = sampler.fit(shape, lambda s: 3 * s.length).but(layout="token-major")
    return case.having(window=sampler.size(4, 512)) if case.mechanism == "window" else case


SWEPT = [
    *(Swept(mechanism, trial, draw, ["jax"], 0.6) for mechanism in ("dense", "causal", "window")),
    Swept("decode", trial, draw, ["jax"], 0.6, train_share=0),
    *(Swept(x, other_op, linear.draw, ["jax"], 0.3) for x in (*linear.CHUNK_SIZES, "conv1d")),
    Swept("selected", other_op, selected.draw, ["jax"], 0.3),
    Swept("top-keys", other_op, selected.draw, ["jax"], 0.3, train_share=0),
    Swept("latent-decode", other_op, decode.draw_latent, ["jax"], 0.3, train_share=0),
    Swept("neighborhood", other_op, structured.draw_image, ["jax"], 0.3),
] * bool(find_spec("jax"))
