"""What a block computes, as pure functions of the module and checked arguments."""

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ... import patterns
from ..arrays import accumulator_dtype
from ..rowwise import rotary_embedding
from ..sharding import explicit_mesh, place, spec_of
from ..softmax import attention
from .cache import Slots
from .chunks import LEAST_TOKENS, efficient_step, is_stateless, map_chunks, recomputed

if TYPE_CHECKING:
    from .block import BlockwiseParallelJax as Block

ACTIVATIONS: dict[str, Any] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}

# One group of heads frees its q, k, v, output and their gradients before the next begins.
_MOST_HEAD_GROUPS = 4


def attention_dtype(block: "Block") -> Any:
    return jnp.promote_types(block.dtype, jnp.float32) if block.float32_logits else block.dtype


def _is_stateless(block: "Block") -> bool:
    projections = block.q_proj, block.k_proj, block.v_proj, block.out_proj
    return is_stateless(*projections, block.attn_norm, block.ffn_norm, block.fc_in, block.fc_out)


def _in_chunks(block: "Block", function: Any, x: Array) -> Array:
    if not _is_stateless(block):
        return function(x, 0)
    step = efficient_step(block.q_chunk_size, len(x))
    return map_chunks(function, x, step, block.policy, block.prevent_cse)


def _is_one_product(layer: Any) -> bool:
    """Whether calling `layer` only multiplies by its kernel, which may then be cut into heads."""
    plain = type(layer) is nnx.Linear and layer.dot_general is jax.lax.dot_general
    return plain and not layer.use_bias


def _rotated(block: "Block", projected: list[Array], positions: Any) -> tuple[Array, ...]:
    """q, k and v, each [B, N, heads, D]."""
    q, k, v = (x.astype(attention_dtype(block)) for x in projected)
    rotate = partial(rotary_embedding, rotary_dim=block.rotary_dim, interleaved=True, layout="BNHD")
    return rotate(q, positions), rotate(k, positions), v


def _project(block: "Block", normed: Array, positions: Any) -> tuple[Array, ...]:
    shape = (*normed.shape[:2], block.num_heads, block.head_dim)
    layers = block.q_proj, block.k_proj, block.v_proj
    return _rotated(block, [layer(normed).reshape(shape) for layer in layers], positions)


def _mix(
    block: "Block", qkv: tuple[Array, ...], visible: Any, key: Array | None, lengths: Any = None
) -> Array:
    """[B, N, heads * D]."""
    (q, k, v), pattern = qkv, None
    if visible is not None and visible.shape[2] == 1:
        pattern, visible = patterns.padding(visible[:, 0, 0]), None
    out = attention(
        *(q, k, v, pattern),
        causal=bool(block.causal),
        mask=visible,
        kv_lengths=lengths,
        dropout=0.0 if key is None else block.attn_pdrop,
        dropout_rng=key,
        layout="BNHD",
    )
    return out.astype(block.dtype).reshape(*q.shape[:2], q.shape[2] * q.shape[3])


def _attend(block: "Block", x: Array, visible: Any, positions: Any, key: Array | None) -> Array:
    """The attention branch, with its norm and without dropout or the residual."""
    normed = _in_chunks(block, lambda chunk, _: block.attn_norm(chunk), x)
    positions = 0 if positions is None else positions
    layers = block.q_proj, block.k_proj, block.v_proj, block.out_proj
    if not all(map(_is_one_product, layers)):

        def all_heads(normed: Array) -> Array:
            return block.out_proj(_mix(block, _project(block, normed, positions), visible, key))

        again = recomputed(all_heads, block.policy, block.prevent_cse)
        return (again if _is_stateless(block) else all_heads)(normed).astype(x.dtype)

    is_long = x.shape[0] * x.shape[1] > 2 * LEAST_TOKENS
    choices = range(1, _MOST_HEAD_GROUPS + 1) if is_long else [1]
    groups = max(count for count in choices if block.num_heads % count == 0)
    inward = jnp.stack([layer.kernel[...] for layer in layers[:3]]).astype(block.dtype)
    inward = inward.reshape(3, block.hidden_size, groups, -1, block.head_dim)
    outward = block.out_proj.kernel[...].astype(block.dtype).reshape(groups, -1, block.hidden_size)

    def add_group(total: Array, group: tuple[Array, Array, Array | None]) -> tuple[Array, None]:
        inward, outward, key = group
        qkv = _rotated(block, [jnp.tensordot(normed, w, 1) for w in inward], positions)
        mixed = _mix(block, qkv, visible, key)
        return total + jnp.matmul(mixed, outward, preferred_element_type=total.dtype), None

    keys = None if key is None else jax.random.split(key, groups)
    total, _ = jax.lax.scan(
        recomputed(add_group, block.policy, block.prevent_cse),
        jnp.zeros_like(x, accumulator_dtype(x)),
        (jnp.moveaxis(inward, 2, 0), outward, keys),
    )
    return total.astype(x.dtype)


def _attend_cached(
    block: "Block", x: Array, visible: Any, positions: Any, key: Array | None, slots: Slots
) -> tuple[Array, Slots]:
    positions = slots.length if positions is None else positions
    q, k, v = _project(block, block.attn_norm(x), positions)
    total, limit = slots.length + x.shape[1], slots.seen.shape[1]
    if visible is not None:
        visible = jnp.broadcast_to(visible, (len(x), *visible.shape[1:]))
        if visible.shape[3] not in (x.shape[1], limit):
            total = jnp.where(total == visible.shape[3], total, limit + 1)
    slots, visible = slots.append(k, v, visible)
    lengths = jnp.broadcast_to(total, len(x))
    mixed = _mix(block, (q, slots.keys, slots.values), visible, key, lengths)
    # Under jit, a call that does not fit the cache shows only here. The CPU kernel refuses it.
    return block.out_proj(jnp.where(total <= limit, mixed, jnp.nan)), slots


def _dropped(block: "Block", key: Array | None, y: Array, start: Any) -> Array:
    """Each position has a key of its own, so that the mask does not depend on the chunks."""
    keep = 1 - block.resid_pdrop
    if key is None or keep == 1:
        return y

    def draw(position: Array) -> Array:
        shape = (y.shape[0], y.shape[2])
        return jax.random.bernoulli(jax.random.fold_in(key, position), keep, shape)

    kept = jax.vmap(draw, out_axes=1)(start + jnp.arange(y.shape[1]))
    return jnp.where(kept, y * (1 / keep if keep else 0), 0)


def _feed_forward(block: "Block", key: Array | None, h: Array, start: Any) -> Array:
    hidden = ACTIVATIONS[block.activation_function](block.fc_in(block.ffn_norm(h)))
    return _dropped(block, key, block.fc_out(hidden), start)


@partial(jax.jit, static_argnums=(3, 4, 5))
def _chunked_feed_forward(
    block: "Block", h: Array, key: Array | None, step: int, policy: Any, prevent_cse: bool
) -> Array:
    block = place(block, explicit_mesh(block))
    return map_chunks(partial(_feed_forward, block, key), h, step, policy, prevent_cse)


def feed_forward(block: "Block", h: Array, key: Array | None, *chunking: Any) -> Array:
    """The feed-forward branch, with its norm and without the residual."""
    if _is_stateless(block):
        return _chunked_feed_forward(block, h, key, *chunking)
    return _feed_forward(block, key, h, 0)


def _forward(
    block: "Block", x: Array, mask: Any, positions: Any, key: Array | None, slots: Slots | None
) -> tuple[Array, Any]:
    # On an explicit mesh each device takes its own sequences, with all their tokens and weights.
    mesh, spec = explicit_mesh((x, block)), spec_of(x)
    block = place(block, mesh) if _is_stateless(block) else block
    x = place(x.astype(block.dtype), mesh, spec[:1])
    if mask is not None:
        mask = place(mask, mesh, spec[:1] if len(mask) == len(x) else ())
    visible = mask if mask is None or mask.dtype == bool else mask > 0
    keys: Any = (None,) * 3 if key is None else jax.random.split(key, 3)
    if slots is None:
        attended = _attend(block, x, visible, positions, keys[0])
    else:
        attended, slots = _attend_cached(block, x, visible, positions, keys[0], slots)
    if key is not None and block.resid_pdrop:
        attended = _in_chunks(block, partial(_dropped, block, keys[1]), attended)

    def finish(h: Array, start: Array) -> Array:
        return h + _feed_forward(block, keys[2], h, start)

    return place(_in_chunks(block, finish, x + attended), mesh, spec), slots


_compiled_forward = jax.jit(_forward)


def forward(block: "Block", *arguments: Any) -> tuple[Array, Any]:
    return (_compiled_forward if _is_stateless(block) else _forward)(block, *arguments)
