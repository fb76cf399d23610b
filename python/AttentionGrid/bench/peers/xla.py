"""Steps under `jax.jit`, and the formulas as one would write them in JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

from ..workload import Step, Workload

Form = Callable[..., Any]


def step(work: Workload, form: Form, *fixed: Tensor) -> Step:
    """As `Workload.step`, on copies of the inputs. It waits for its results.

    `form` takes the `fixed` tensors first. They get no gradient, and XLA cannot fold them.
    """

    def run(fixed: Any, inputs: Any, *dout: Any) -> tuple[Any, ...]:
        if not dout:
            return (form(*fixed, *inputs),)
        out, pull_back = jax.vjp(partial(form, *fixed), *inputs)
        return out, *pull_back(*dout)

    tensors = fixed, work.inputs, *[work.dout] * (work.dout is not None)
    arrays = jax.tree.map(lambda x: jnp.from_dlpack(x.contiguous()).copy(), tensors)
    compiled = jax.jit(run)

    def call() -> tuple[Any, ...]:
        results = compiled(*arrays)
        results[-1].block_until_ready()
        return results

    return call


def in_dtype(dtype: str, form: Form) -> Form:
    """Between conversions of the floats to `dtype`, and back to that of the first."""

    def converting(*inputs: Any) -> Any:
        own = next(x.dtype for x in inputs if x.dtype != "int32")
        out = form(*(x.astype(dtype) if x.dtype == own else x for x in inputs))
        return out if out.dtype == "int32" else out.astype(own)

    return converting


def masked(mask: Any, *qkv: Any) -> Any:
    """On [B, H, N, D]."""
    q, k, v = (x.swapaxes(1, 2) for x in qkv)
    return jax.nn.dot_product_attention(q, k, v, mask=mask).swapaxes(1, 2)


def masked_to_blocks(block: int, indices: Any, q: Any, k: Any, v: Any) -> Any:
    blocks = jnp.zeros((*indices.shape[:3], k.shape[2] // block), bool)
    blocks = jnp.put_along_axis(blocks, indices, True, 3, inplace=False)
    return masked(blocks.repeat(block, 3), q, k, v)


def gathered(at_once: int, block: int, indices: Any, q: Any, k: Any, v: Any) -> Any:
    """For one sequence, a few queries at a time."""
    heads, width = k.shape[1], k.shape[3]
    k, v = (x.reshape(heads, -1, block * width) for x in (k, v))

    def query(parts: Any) -> Any:
        rows, at = parts
        keys, values = (x[jnp.arange(heads)[:, None], at].reshape(heads, -1, width) for x in (k, v))
        return absorbed(rows.reshape(heads, -1, width), keys, values).reshape(rows.shape)

    by_query = q[0].swapaxes(0, 1), indices[0].swapaxes(0, 1)
    return jax.lax.map(query, by_query, batch_size=at_once).swapaxes(0, 1)[None]


def absorbed(rows: Any, k: Any, v: Any) -> Any:
    """The heads that share k and v are the `rows`."""
    return jax.nn.softmax(rows * k.shape[-1] ** -0.5 @ k.mT) @ v


def top_keys(top_k: int, q: Any, k: Any, weights: Any) -> Any:
    scores = (weights[..., None] * jax.nn.relu(jnp.einsum("bhid,bjd->bhij", q, k))).sum(1)
    queries, keys = scores.shape[1:]
    is_seen = jnp.tri(queries, keys, keys - queries, bool)
    return jax.lax.top_k(jnp.where(is_seen, scores, -jnp.inf), top_k)[1]


def by_token(*inputs: Any) -> Any:
    """The recurrence of q, k, v, decay and, for a delta rule, beta."""

    def token(state: Any, rows: Any) -> tuple[Any, Any]:
        q, k, v, decay, *beta = rows
        state *= jnp.exp(decay).reshape(*k.shape[:2], -1, 1)
        if beta:
            q, v = q * q.shape[2] ** -0.5, beta[0][..., None] * (v - (k[..., None] * state).sum(2))
        state += k[..., None] * v[:, :, None]
        return state, (q[..., None] * state).sum(2)

    return _scan(token, inputs)


def by_chunk(*inputs: Any) -> Any:
    """Mamba-2 in its chunked form."""

    def chunk(state: Any, rows: Any) -> tuple[Any, Any]:
        q, k, v, decay = rows
        sums = decay.cumsum(2)[..., None]
        gaps = jnp.where(jnp.tri(size, dtype=bool), sums - sums.mT, -jnp.inf)
        out = (q @ k.mT * jnp.exp(gaps)) @ v + jnp.exp(sums) * (q @ state)
        return jnp.exp(sums[:, :, -1:]) * state + (k * jnp.exp(sums[:, :, -1:] - sums)).mT @ v, out

    def cut(x: Any) -> Any:
        x = jnp.pad(x, [(0, -length % size * (axis == 2)) for axis in range(x.ndim)])
        return x.reshape(*x.shape[:2], -1, size, *x.shape[3:])

    batch, heads, length, head_dim = inputs[0].shape
    size = min(length, 64)
    return _scan(chunk, [*map(cut, inputs)]).reshape(batch, heads, -1, head_dim)[:, :, :length]


def _scan(update: Form, inputs: Any) -> Any:
    batch, heads, *_, head_dim = inputs[0].shape
    empty = jnp.zeros((batch, heads, head_dim, head_dim))
    return jnp.moveaxis(
        jax.lax.scan(update, empty, [jnp.moveaxis(x, 2, 0) for x in inputs])[1], 0, 2
    )


def convolution(x: Any, weight: Any) -> Any:
    padded = jnp.pad(x, ((0, 0), (weight.shape[1] - 1, 0), (0, 0)))
    return jax.nn.silu(sum(tap * padded[:, i : i + x.shape[1]] for i, tap in enumerate(weight.T)))
