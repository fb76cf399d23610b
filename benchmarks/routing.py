"""Times random calls of `F.scaled_dot_product_attention` with and without `enable()`.

It checks the limits in `switching/routing.py`. A call that we leave costs the decision, and one
that we take should lose no more than that.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch.nn import functional as F

import AttentionGrid as ag

LENGTHS = [1, 2, 4, 8, 16, 33, 77, 128, 197, 512, 1500]
DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.float64]


def draw(rng: Random) -> tuple[str, Callable[[], Any]]:
    """A call of at most a few milliseconds, and its name."""
    while True:
        batch, heads, nk = rng.choice([1, 1, 2, 8, 32]), rng.choice([1, 4, 12]), rng.choice(LENGTHS)
        nq = rng.choice([nk, nk, nk, 1, 4, 20, 1024])
        width = rng.choice([8, 16, 32, 40, 64, 64, 128, 256, 512])
        if batch * heads * width * max(nq * nk, 20 * nq, 20 * nk) < 6e7:
            break
    dtype, trains, kv_heads = (
        rng.choice(DTYPES),
        rng.random() < 1 / 3,
        rng.choice([heads] * 3 + [1]),
    )
    q, k, v = (
        torch.randn(batch, n, h, width, dtype=dtype).transpose(1, 2).requires_grad_(trains)
        for n, h in ((nq, heads), (nk, kv_heads), (nk, kv_heads))
    )
    kinds: dict[str, dict[str, Any]] = {
        "plain": {},
        "causal": {"is_causal": True},
        "padded": {"attn_mask": torch.ones(batch, 1, 1, nk, dtype=torch.bool)},
        "bias": {"attn_mask": torch.randn(1, heads, nq, nk, dtype=dtype)},
        "dropout": {"dropout_p": 0.1},
    }
    kind, upstream = rng.choice(list(kinds)), torch.randn_like(q)

    def call() -> Any:
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **kinds[kind])
        return torch.autograd.grad(out, (q, k, v), upstream) if trains else out

    shape = f"B{batch} H{heads}/{kv_heads} Q{nq} N{nk} D{width}"
    return f"{kind} {dtype} {'train' if trains else 'forward'} {shape}", call


def seconds(call: Callable[[], Any]) -> float:
    """The least of at least two runs, and of as many as fit in half a millisecond."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 5e-4:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, taken, costs = Random(arguments.seed), [], []
    for name, call in (draw(rng) for _ in range(arguments.count)):
        ours = theirs = math.inf
        for _ in range(2):
            theirs = min(theirs, seconds(call))
            with ag.enable():
                ours = min(ours, seconds(call))
        with ag.enable(), ag.report() as ran:
            call()
        if ran.calls:
            taken.append((theirs / ours, ours - theirs, name))
        else:
            costs.append(ours - theirs)
    ratios, losses = [x[0] for x in taken], [x[1] for x in taken if x[0] < 0.95]
    print(f"Left {len(costs)}, at a median cost of {statistics.median(costs) * 1e6:.1f} µs.")
    print(f"Took {len(taken)}, at a median {statistics.median(ratios):.2f}x.", end=" ")
    loss = statistics.median(losses or [0])
    print(f"{len(losses)} were below 0.95x, by a median {loss * 1e6:.1f} µs. The largest losses:")
    for ratio, loss, name in sorted(taken, key=lambda x: -x[1])[:20]:
        print(f"{ratio:5.2f}x {loss * 1e6:7.0f} µs  {name}")


if __name__ == "__main__":
    main()
