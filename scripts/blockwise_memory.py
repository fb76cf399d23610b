"""Measures how long a sequence three transformer blocks can train on in the same memory.

Prints each run and the fitted lengths, and draws the curves of docs/blockwise.md. Needs Linux.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from matplotlib import pyplot
from numpy.polynomial import Polynomial
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from AttentionGrid import BlockwiseParallel, rotary_embedding
from AttentionGrid.bench.processes import in_new_process, memory_meter

WIDTH, HEADS = 128, 4
MIB = 2**20
BUDGETS = (512, 1024, 4096)

Measure = Callable[[str, int], tuple[float, float]]


def materialised(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    later = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu_(1)
    return (q * q.shape[3] ** -0.5 @ k.mT).masked_fill_(later, -torch.inf).softmax(3) @ v


def plain(attend: Callable[..., Tensor], block: BlockwiseParallel, x: Tensor) -> Tensor:
    """The same block, with nothing chunked or recomputed."""
    normed = block.attn_norm(x)

    def heads(projection: torch.nn.Module) -> Tensor:
        return projection(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)

    q, k = (rotary_embedding(heads(p), interleaved=True) for p in (block.q_proj, block.k_proj))
    h = x + block.out_proj(attend(q, k, heads(block.v_proj)).transpose(1, 2).flatten(2))
    return h + block.fc_out(gelu(block.fc_in(block.ffn_norm(h))))


# The forward pass, the degree of its memory in the length, and the lengths to run.
BLOCKS: dict[str, tuple[Callable[..., Tensor], int, tuple[int, ...]]] = {
    "materialised scores": (partial(plain, materialised), 2, (1024, 2048, 3072, 4096, 5120)),
    "SDPA": (
        partial(plain, partial(scaled_dot_product_attention, is_causal=True)),
        1,
        (16384, 32768, 49152, 65536),
    ),
    "BlockwiseParallel": (BlockwiseParallel.__call__, 1, (16384, 32768, 49152, 65536)),
}


def train_once(name: str, length: int) -> tuple[float, float]:
    """The MiB that a step adds at its peak, its input and gradients included, and its seconds."""
    torch.manual_seed(0)
    block = BlockwiseParallel(64, 64, WIDTH, HEADS, None, 4 * WIDTH)

    def step(tokens: int) -> None:
        x = torch.randn(1, tokens, WIDTH, requires_grad=True)
        BLOCKS[name][0](block, x).square().mean().backward()

    step(128)  # Loads the code and starts the threads.
    added, start = memory_meter(), time.perf_counter()
    step(length)
    return added() / MIB, time.perf_counter() - start


def run(measure: Measure, name: str, length: int) -> float:
    memory, seconds = in_new_process(measure, name, length)
    print(f"{name}, {length} tokens: {memory:.0f} MiB, {seconds:.1f} s", flush=True)
    return memory


def longest(fit: Polynomial, budget: float) -> float:
    return float((fit - budget).roots().real.max())


def main(blocks: dict[str, Any], measure: Measure) -> None:
    """The last of `blocks` is compared with the others."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="where to write the curves")
    picture = parser.parse_args().picture

    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    fits = {}
    for name, (_, degree, lengths) in blocks.items():
        memory = [run(measure, name, length) for length in lengths]
        fits[name] = fit = Polynomial.fit(lengths, memory, degree).convert()
        terms = " + ".join(f"{c * MIB:.4g} N^{power}" for power, c in enumerate(fit.coef))
        worst = max(abs(fit(n) / m - 1) for n, m in zip(lengths, memory, strict=True))
        print(f"{name}: {terms} bytes, within {worst:.0%} of each run")
        (points,) = axes.loglog(lengths, memory, "o", label=name)
        curve = numpy.geomspace(lengths[0], longest(fit, BUDGETS[-1]))
        axes.loglog(curve, fit(curve), color=points.get_color(), linewidth=1)
    for budget in BUDGETS:
        reach = {name: longest(fit, budget) for name, fit in fits.items()}
        ours = [*reach.values()][-1]
        parts = (f"{name} {n:,.0f} ({ours / n:.1f}x)" for name, n in reach.items())
        print(f"Tokens in {budget} MiB: {', '.join(parts)}")
    if picture:
        axes.set(xlabel="Tokens", ylabel="Peak memory of a training step (MiB)")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(BLOCKS, train_once)
