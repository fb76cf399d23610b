"""Our attention under JAX, beside JAX's own and beside our PyTorch path. It needs the jax extra."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import Any, cast

import torch

from AttentionGrid import attention, patterns, reference

from .. import softmax
from ..case import BF16, FP16, FP32, Case, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Step, Workload
from . import Family, decode, linear, neighborhood


def _compiled_step(work: Workload, attend: Callable[..., Any], token_major: bool = True) -> Step:
    """As `Workload.step`, under `jax.jit` and on [B, N, H, D]. It waits for its results."""
    import jax

    def train(*arrays: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(attend, *arrays[:-1])
        return out, *pull_back(arrays[-1])

    tensors = work.inputs if work.dout is None else (*work.inputs, work.dout)
    rows = ((x.transpose(1, 2) if token_major else x).contiguous() for x in tensors)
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


def _scanned(*inputs: Any) -> Any:
    """The gated delta rule, token by token."""
    import jax

    def token(state: Any, inputs: Any) -> tuple[Any, Any]:
        q, k, v, decay, beta = (x.astype("float32") for x in inputs)
        state *= jax.numpy.exp(decay)[..., None, None]
        written = beta[..., None] * (v - (k[..., None] * state).sum(2))
        state += k[..., None] * written[:, :, None]
        return state, (q[..., None] * state).sum(2) * q.shape[2] ** -0.5

    batch, heads, _, head_dim = inputs[0].shape
    empty = jax.numpy.zeros((batch, heads, head_dim, head_dim))
    out = jax.lax.scan(token, empty, [jax.numpy.moveaxis(x, 2, 0) for x in inputs])[1]
    return jax.numpy.moveaxis(out, 0, 2).astype(inputs[0].dtype)


def other_op(case: Case, kernel: int = 0) -> Trial:
    """Beside the formula as one would write it in JAX."""
    import jax

    from AttentionGrid import jax as library

    def delta(lib: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> Any:
        return lib.linear_attention(q, k, v, decay=decay, beta=beta)

    def convolved(lib: Any, x: Any, weight: Any) -> Any:
        return lib.causal_conv1d(x, weight, activation="silu")

    def shifted(x: Any, weight: Any) -> Any:
        padded, taps = jax.numpy.pad(x, ((0, 0), (3, 0), (0, 0))), weight.astype("float32").T
        total = sum(tap * padded[:, i : i + x.shape[1]] for i, tap in enumerate(taps))
        return jax.nn.silu(total).astype(x.dtype)

    def near(lib: Any, *qkv: Any) -> Any:
        if lib is reference:
            return reference.attention(*qkv, mask=mask)
        return lib.attention(*qkv, patterns.neighborhood(image, kernel))

    def masked(*qkv: Any) -> Any:
        rows = (x.swapaxes(1, 2).astype("float32") for x in qkv)
        out = jax.nn.dot_product_attention(*rows, mask=mask.numpy()[None, None])
        return out.swapaxes(1, 2).astype(qkv[0].dtype)

    shape, form, theirs = case.shape, cast(Any, None), cast(Any, None)
    if case.mechanism == "gated-delta":
        work, form, theirs = linear.workload(case), delta, _scanned
    elif case.mechanism == "conv1d":
        sizes = (shape.batch, shape.length, shape.d_model), (shape.d_model, 4)
        work, form, theirs = Workload.random(case, *sizes), convolved, shifted
    else:
        image = (math.isqrt(shape.length),) * 2
        mask = reference.neighborhood_mask(image, kernel)
        work, form, theirs = Workload.random(case), near, masked
    error = work.against(partial(form, reference))
    return Trial(
        _compiled_step(work, partial(form, library), False),
        [Peer("jax", partial(_compiled_step, work, theirs, False), own_threads=True)],
        lambda results: error([torch.from_dlpack(x) for x in results]),
        own_threads=True,
    )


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
SWEPT += [
    Swept("gated-delta", other_op, linear.draw, ["jax"], 0.3),
    Swept("conv1d", other_op, linear.draw, ["jax"], 0.3),
    Swept("neighborhood", other_op, neighborhood.draw, ["jax"], 0.3),
]
FAMILIES = [Family("xla", rows, SWEPT)] if find_spec("jax") else []
