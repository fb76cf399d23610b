"""The two halves of a block, for models that put them together themselves."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ...checks import check_count, check_probability
from ..arrays import as_array
from ..softmax import attention
from . import sublayers
from .block import BlockwiseParallelJax
from .checks import check_dtype, check_tokens
from .chunks import Policy, check_policy, recomputed, scan_chunks


def blockwise_compute_attn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    deterministic: bool = False,
    dropout_rng: Array | None = None,
    attn_pdrop: float = 0.0,
    causal_mask: bool = True,
    query_chunk_size: int | None = None,
    key_chunk_size: int | None = None,
    dtype: Any = jnp.float32,
    policy: Policy = "nothing_saveable",
    precision: Any = jax.lax.Precision.HIGHEST,
    prevent_cse: bool = False,
    *,
    scale: float | None = 1.0,
) -> Array:
    """Attention on [B, N, H, D], with no factor 1 / sqrt(D) unless `scale` is None.

    It computes in the wider of `dtype` and the inputs' dtype, and returns `dtype`. The kernel
    chooses its own tiles and never keeps scores, so the chunk sizes, `policy`, `precision` and
    `prevent_cse` have no effect. `bias` broadcasts to [B, H, Nq, Nk].
    """
    op = "blockwise_compute_attn"
    for name, size in (("query_chunk_size", query_chunk_size), ("key_chunk_size", key_chunk_size)):
        if size is not None:
            check_count(op, name, size)
    check_policy(op, policy)
    check_probability(op, "attn_pdrop", attn_pdrop)
    arrays = [as_array(op, *x) for x in (("query", query), ("key", key), ("value", value))]
    widest = jnp.result_type(check_dtype(op, dtype), *arrays)
    q, k, v = (x.astype(widest) for x in arrays)
    out = attention(
        q,
        k,
        v,
        causal=bool(causal_mask),
        scale=scale,
        bias=bias,
        dropout=0.0 if deterministic else attn_pdrop,
        dropout_rng=dropout_rng,
        layout="BNHD",
    )
    return out.astype(dtype)


def blockwise_compute_ffn(
    cell: BlockwiseParallelJax | Callable[..., Array],
    inputs: Array,
    chunk_size: int,
    deterministic: bool = True,
    policy: Policy = "nothing_saveable",
    prevent_cse: bool = False,
) -> Array:
    """Applies `cell` to `inputs` [B, N, C], `chunk_size` positions at a time.

    For a block that is its feed-forward branch, with the norm and without the residual. Any other
    callable must treat each position alone, and gets `deterministic` if it has such a parameter.
    """
    op = "blockwise_compute_ffn"
    step, policy = check_count(op, "chunk_size", chunk_size), check_policy(op, policy)
    if isinstance(cell, BlockwiseParallelJax):
        inputs = check_tokens(op, "inputs", inputs, cell.hidden_size)
        key = cell.dropout_key(deterministic)
        return sublayers.feed_forward(cell, inputs, key, step, policy, prevent_cse)
    if not callable(cell):
        raise TypeError(f"{op}: cell must be a block or a callable, got {type(cell).__name__}")
    inputs = check_tokens(op, "inputs", inputs, None)
    has_flag = "deterministic" in inspect.signature(cell).parameters
    options = {"deterministic": deterministic} if has_flag else {}

    # A module's random streams count on from chunk to chunk. Anything else splits into no state.
    structure, counts, *rest = nnx.split(nnx.Dict(cell=cell), nnx.RngCount, ...)

    def one_chunk(counts: Any, chunk: Array) -> tuple[Any, Array]:
        holder = nnx.merge(structure, counts, *rest, copy=True)
        result = holder["cell"](chunk, **options)
        return nnx.state(holder, nnx.RngCount), result

    counts, result = scan_chunks(recomputed(one_chunk, policy, prevent_cse), counts, inputs, step)
    if jax.tree.leaves(counts):
        nnx.update(nnx.Dict(cell=cell), counts)
    return result
