"""Our attention under JAX, beside JAX's own and beside our PyTorch path. It needs the jax extra."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from random import Random
from typing import Any

import torch

from AttentionGrid import attention, patterns
from AttentionGrid.bench import workload
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.families import decode
from AttentionGrid.bench.targets import Speedup, cpu_speedup
from AttentionGrid.bench.trials import attention_trial, timed_case
from AttentionGrid.bench.workload import Shape, Spec, Workload


def _compiled_step(work: Workload, attend: Callable[..., Any]) -> Call:
    """As `Workload.step`, under `jax.jit` and on [B, N, H, D]. It waits for its results."""
    import jax

    def train(q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(dout)

    tensors = work.inputs if work.dout is None else (*work.inputs, work.dout)
    rows = (x.detach().transpose(1, 2).contiguous() for x in tensors)
    arrays = [jax.numpy.from_dlpack(x).copy() for x in rows]
    step = jax.jit(train if work.dout is not None else lambda *qkv: (attend(*qkv),))

    def call() -> tuple[Any, ...]:
        results = step(*arrays)
        results[-1].block_until_ready()
        return results

    return call


def trial(spec: Spec, causal: bool, window: int | None = None) -> Trial:
    """A window is causal."""
    import jax

    from AttentionGrid.jax import dot_product_attention

    work = Workload.random(spec, workload.causal if causal else None)
    pattern, reach = None, None
    if window is not None:
        work = replace(work, visible=lambda b, h, i, j: (j <= i) & (i - j <= window))
        pattern, reach = patterns.window(window), (window, 0)
    ours, theirs = (
        partial(function, is_causal=causal, local_window_size=reach)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    in_torch = attention_trial(work, partial(attention, pattern=pattern, causal=causal), [])

    def error(results: tuple[Any, ...]) -> float:
        if isinstance(results[0], jax.Array):
            results = tuple(torch.from_dlpack(x).transpose(1, 2) for x in results)
        return in_torch.error(results)

    def in_fp32(*qkv: Any) -> Any:
        return theirs(*(x.astype("float32") for x in qkv)).astype(qkv[0].dtype)

    peers = [Peer("ours in torch", lambda: in_torch.ours, own_threads=True)]
    native = in_fp32 if spec.dtype is torch.float16 else theirs  # It has no fp16 on the CPU.
    peers.append(Peer("jax.nn", partial(_compiled_step, work, native), own_threads=True))
    if spec.dtype is torch.bfloat16:
        wide = partial(_compiled_step, work, in_fp32)
        peers.append(Peer("jax.nn in fp32", wide, own_threads=True, on_request=True))
    step = _compiled_step(work, ours)
    return replace(in_torch, ours=step, peers=peers, error=error, own_threads=True)


def _targets(train: bool) -> list[Speedup]:
    return [cpu_speedup(3, "jax.nn", train), Speedup(0.9, "ours in torch")]


def cases(device: str, rng: Random) -> Iterator[Case]:
    if device != "cpu" or find_spec("jax") is None:
        return
    drawn = Shape(rng.randint(1, 3), rng.randint(2, 6), rng.randint(256, 1536), 64)
    variants = [
        (torch.float32, Shape(1, 8, 2048, 64), True),
        (torch.float32, Shape(1, 8, 2048, 64), False),
        (torch.bfloat16, Shape(1, 4, 2048, 64), True),
        (torch.float32, Shape(8, 12, 128, 64), False),
        (torch.float32, Shape(1, 4, 128, 64), True),
        (torch.float32, drawn, True),
    ]
    for (dtype, shape, causal), train in product(variants, (False, True)):
        spec = Spec(device, dtype, shape, train, "token-major")
        case = timed_case("jax", spec, partial(trial, causal=causal), _targets(train))
        yield replace(case, detail=f"{'causal' if causal else 'dense'} {case.detail}")


def draw(dice: Dice) -> Case:
    """`jax.nn` computes every score, and holds them all."""

    def shape() -> Shape:
        if dice.mechanism == "decode":
            return decode.drawn_shape(dice, dice.size(1, 32))
        return dice.shape(grouped=True)

    spec = replace(dice.spec(shape, lambda s: 3 * s.length), layout="token-major")
    window = dice.size(4, 512) if dice.mechanism == "window" else None
    prepare = partial(trial, causal=dice.mechanism in ("causal", "window"), window=window)
    targets = _targets(spec.train) if spec.shape.length >= 1024 else []
    return dice.case(spec, prepare, targets, f"window-{window}" if window else "")


SWEPT = [
    Swept(mechanism, draw, ["jax"], weight=0.6, train_share=0 if mechanism == "decode" else 0.5)
    for mechanism in ("dense", "causal", "window", "decode")
    if find_spec("jax")
]
