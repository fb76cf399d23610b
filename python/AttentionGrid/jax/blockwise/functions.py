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
    """Computes attention on `[B, N, H, D]`, by default causal and without a factor 1 / sqrt(D).

    The kernel chooses its own tiles and never keeps the scores. The arguments that would control
    this are accepted for code that was written for the paper's function, and have no effect.

    Args:
        query: The queries, `[B, Nq, H, D]`.
        key: The keys, `[B, Nk, Hkv, D]`.
        value: The values, `[B, Nk, Hkv, Dv]`.
        bias: Numbers that broadcast to `[B, H, Nq, Nk]` and are added to the logits.
        deterministic: True turns dropout off.
        dropout_rng: The key of the dropout mask.
        attn_pdrop: The probability of dropping an attention weight.
        causal_mask: Whether to hide the keys after each query.
        query_chunk_size: It has no effect.
        key_chunk_size: It has no effect.
        dtype: The dtype of the result. The computation uses the wider of this and the inputs'
            dtype.
        policy: It has no effect.
        precision: It has no effect. The kernel always has the highest precision.
        prevent_cse: It has no effect.
        scale: The factor of q·k. None means 1 / sqrt(D).

    Returns:
        The output, `[B, Nq, H, Dv]`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.ones((1, 8, 2, 4))
        >>> ag.blockwise_compute_attn(x, x, x).shape
        (1, 8, 2, 4)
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
    """Applies a feed-forward layer to a few positions at a time, forward and backward.

    Args:
        cell: A block, whose feed-forward branch runs with its norm and without the residual, or any
            callable that treats each position alone.
        inputs: The input, `[B, N, C]`.
        chunk_size: How many positions a chunk holds.
        deterministic: False turns a block's dropout on. A callable gets it if it has such a
            parameter.
        policy: What the backward pass keeps: a function of `jax.checkpoint_policies`, or its name.
        prevent_cse: It is passed to `jax.checkpoint`.

    Returns:
        The results of all chunks, joined along the positions.

    Examples:
        >>> import jax.numpy as jnp
        >>> ag.blockwise_compute_ffn(jnp.tanh, jnp.ones((1, 10, 4)), chunk_size=4).shape
        (1, 10, 4)
    """
    op = "blockwise_compute_ffn"
    step, policy = check_count(op, "chunk_size", chunk_size), check_policy(op, policy)
    if isinstance(cell, BlockwiseParallelJax):
        inputs = check_tokens(op, "inputs", inputs, cell.hidden_size)
        key = cell._dropout_key(deterministic)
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
