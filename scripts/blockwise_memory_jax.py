"""Measures what blockwise_memory.py does, for three blocks in JAX and for docs/jax.md."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from blockwise_memory import HEADS, MIB, WIDTH, main
from jax import Array

from AttentionGrid.bench.processes import memory_meter
from AttentionGrid.jax import dot_product_attention, rotary_embedding
from AttentionGrid.jax.blockwise import BlockwiseParallelJax


def plain(attend: Callable[..., Array], block: BlockwiseParallelJax, x: Array) -> Array:
    """The same block, with nothing chunked or recomputed."""
    normed = block.attn_norm(x)
    layers = (block.q_proj, block.k_proj, block.v_proj)
    q, k, v = (layer(normed).reshape(*x.shape[:2], HEADS, -1) for layer in layers)
    q, k = (rotary_embedding(rows, interleaved=True, layout="BNHD") for rows in (q, k))
    h = x + block.out_proj(attend(q, k, v, is_causal=True).reshape(x.shape))
    return h + block.fc_out(jax.nn.gelu(block.fc_in(block.ffn_norm(h)), approximate=False))


BLOCKS: dict[str, tuple[Callable[..., Array], int, tuple[int, ...]]] = {
    "jax.nn": (partial(plain, jax.nn.dot_product_attention), 2, (1024, 2048, 3072, 4096)),
    "our attention, unchunked": (partial(plain, dot_product_attention), 1, (4096, 8192, 16384)),
    "BlockwiseParallelJax": (BlockwiseParallelJax.forward, 1, (8192, 16384, 32768)),
}


def train_once(name: str, length: int) -> tuple[float, float]:
    """The MiB that a compiled step adds at its peak, with its input and gradients; its seconds."""
    block = BlockwiseParallelJax(64, 64, WIDTH, HEADS, None, 4 * WIDTH)
    x = jax.random.normal(jax.random.key(0), (1, length, WIDTH)).block_until_ready()
    gradient = jax.grad(lambda block, x: jnp.square(BLOCKS[name][0](block, x)).mean(), (0, 1))
    step = jax.jit(gradient).lower(block, x).compile()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the compiler's peak.
    added, start = memory_meter(), time.perf_counter()
    jax.block_until_ready(step(block, x))
    return (added() + x.nbytes) / MIB, time.perf_counter() - start


if __name__ == "__main__":
    main(BLOCKS, train_once)
