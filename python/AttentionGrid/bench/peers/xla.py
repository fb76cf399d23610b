"""Steps under `jax.jit`, and the formulas as one would write them in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..workload import Step, Workload

Form = Callable[..., Any]


def step(work: Workload, form: Form) -> Step:
    """As `Workload.step`, on copies of the inputs. It waits for its results."""

    def train(*arrays: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(form, *arrays[:-1])
        return out, *pull_back(arrays[-1])

    tensors = work.inputs if work.dout is None else (*work.inputs, work.dout)
    arrays = [jnp.from_dlpack(x.contiguous()).copy() for x in tensors]
    compiled = jax.jit(train if work.dout is not None else lambda *inputs: (form(*inputs),))

    def call() -> tuple[Any, ...]:
        results = compiled(*arrays)
        results[-1].block_until_ready()
        return results

    return call


def in_fp32(form: Form) -> Form:
    return lambda *inputs: form(*(x.astype("float32") for x in inputs)).astype(inputs[0].dtype)


def masked(mask: Any, *qkv: Any) -> Any:
    """On [B, H, N, D]."""
    q, k, v = (x.swapaxes(1, 2) for x in qkv)
    return jax.nn.dot_product_attention(q, k, v, mask=mask).swapaxes(1, 2)


def gated_delta(*inputs: Any) -> Any:
    def token(state: Any, rows: Any) -> tuple[Any, Any]:
        q, k, v, decay, beta = rows
        state *= jnp.exp(decay)[..., None, None]
        state += k[..., None] * (beta[..., None] * (v - (k[..., None] * state).sum(2)))[:, :, None]
        return state, (q[..., None] * state).sum(2) * q.shape[2] ** -0.5

    batch, heads, _, head_dim = inputs[0].shape
    empty = jnp.zeros((batch, heads, head_dim, head_dim))
    _, out = jax.lax.scan(token, empty, [jnp.moveaxis(x, 2, 0) for x in inputs])
    return jnp.moveaxis(out, 0, 2)


def convolution(x: Any, weight: Any) -> Any:
    padded = jnp.pad(x, ((0, 0), (weight.shape[1] - 1, 0), (0, 0)))
    return jax.nn.silu(sum(tap * padded[:, i : i + x.shape[1]] for i, tap in enumerate(weight.T)))
