"""Our attention under JAX, beside JAX's own and beside our PyTorch path. It needs the jax extra."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from random import Random
from typing import Any

import torch

from AttentionGrid import attention
from AttentionGrid.bench import workload
from AttentionGrid.bench.case import Call, Case, Peer, Trial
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


def trial(spec: Spec, causal: bool) -> Trial:
    import jax

    from AttentionGrid.jax import dot_product_attention

    work = Workload.random(spec, workload.causal if causal else None)
    ours, theirs = (
        partial(function, is_causal=causal)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    in_torch = attention_trial(work, partial(attention, causal=causal), [])

    def error(results: tuple[Any, ...]) -> float:
        if isinstance(results[0], jax.Array):
            results = tuple(torch.from_dlpack(x).transpose(1, 2) for x in results)
        return in_torch.error(results)

    peers = [
        Peer("jax.nn", partial(_compiled_step, work, theirs), own_threads=True),
        Peer("ours in torch", lambda: in_torch.ours, own_threads=True),
    ]
    step = _compiled_step(work, ours)
    return replace(in_torch, ours=step, peers=peers, error=error, own_threads=True)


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
        targets = [cpu_speedup(3, "jax.nn", train), Speedup(0.9, "ours in torch")]
        case = timed_case("jax", spec, partial(trial, causal=causal), targets)
        yield replace(case, detail=f"{'causal' if causal else 'dense'} {case.detail}")
