"""Runs a function on a few positions at a time, forward and backward."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax import checkpoint_policies as policies

from ..sharding import explicit_mesh, place, spec_of
from .checks import refusal

Policy: TypeAlias = str | Callable[..., bool]
"""What is kept for the backward pass: a function of `jax.checkpoint_policies`, or its name."""

# Each also keeps the output of attention, which would take quadratic time to compute again.
_POLICIES = {
    name: policies.save_from_both_policies(
        getattr(policies, name), policies.save_only_these_names("attention")
    )
    for name in (
        "nothing_saveable",
        "everything_saveable",
        "dots_saveable",
        "dots_with_no_batch_dims_saveable",
    )
}

# Each chunk reads the layer's weights and updates their gradients. With fewer tokens, that
# costs time and saves next to no memory.
LEAST_TOKENS = 1024


def check_policy(op: str, policy: Any) -> Policy:
    if not (callable(policy) or (isinstance(policy, str) and policy in _POLICIES)):
        raise refusal(op, "policy", f"be a function or one of {list(_POLICIES)}", repr(policy))
    return policy


def is_stateless(*modules: Any) -> bool:
    """Whether they hold only parameters. A chunk or a `jax.jit` would lose any other update."""
    others = [x for x in modules if type(x) not in (nnx.Linear, nnx.LayerNorm)]
    return not others or not jax.tree.leaves(nnx.state(others, nnx.Not(nnx.Param)))


def recomputed(function: Callable[..., Any], policy: Policy, prevent_cse: bool) -> Any:
    rule = _POLICIES[policy] if isinstance(policy, str) else policy
    return jax.checkpoint(function, policy=rule, prevent_cse=prevent_cse)


def efficient_step(chunk_size: int, batch: int) -> int:
    """The least multiple of `chunk_size` positions that holds enough tokens."""
    return -(-LEAST_TOKENS // (chunk_size * max(batch, 1))) * chunk_size


def scan_chunks(
    function: Callable[[Any, Array], tuple[Any, Array]], carry: Any, x: Array, step: int
) -> tuple[Any, Array]:
    """Scans `function(carry, chunk)` over runs of `step` positions of x [B, N, C]."""
    batch, length, width = x.shape
    mesh, spec = explicit_mesh(x), spec_of(x)
    x = place(x, mesh, spec[:1])  # A scan cannot run along an axis that is split among devices.
    if length <= step:
        carry, joined = function(carry, x)
    else:
        whole = length // step * step
        runs = x[:, :whole].reshape(batch, whole // step, step, width).swapaxes(0, 1)
        carry, results = jax.lax.scan(function, carry, runs)
        joined = results.swapaxes(0, 1).reshape(results.shape[1], whole, *results.shape[3:])
        if whole < length:
            carry, last = function(carry, x[:, whole:])
            joined = jnp.concatenate([joined, last], 1)
    return carry, place(joined, mesh, spec[:2])


def map_chunks(
    function: Callable[[Array, Any], Array], x: Array, step: int, policy: Policy, prevent_cse: bool
) -> Array:
    """Joins `function(chunk, its first position)`, and keeps of each call what `policy` allows."""

    def one_chunk(start: Any, chunk: Array) -> tuple[Any, Array]:
        return start + step, function(chunk, start)

    return scan_chunks(recomputed(one_chunk, policy, prevent_cse), 0, x, step)[1]
