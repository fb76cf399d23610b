"""A transformer block that holds neither its scores nor its whole feed-forward activation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ...checks import check_block, check_choice, check_count, check_probability
from ..arrays import as_array
from . import sublayers
from .cache import Slots
from .checks import as_rngs, check_dtype, check_tokens, refusal
from .chunks import Policy, check_policy

_OP = "BlockwiseParallelJax"


class BlockwiseParallelJax(nnx.Module):
    """The blockwise parallel transformer block as a Flax NNX module.

    It has the arguments and the submodules of
    [`BlockwiseParallel`][AttentionGrid.BlockwiseParallel], and holds neither its scores nor its
    whole feed-forward activation.

    Args:
        q_chunk_size: A chunk is a multiple of this many positions, with at least 1,024 tokens of
            the batch.
        k_chunk_size: It has no effect, since the attention kernel chooses its own tiles.
        hidden_size: The width C of the input and the output.
        num_heads: The number of heads, which divides `hidden_size`.
        rotary_dim: How many leading channels of a head are rotated, in interleaved pairs. None
            means all.
        intermediate_size: The width of the feed-forward layer.
        layer_norm_epsilon: The epsilon of both norms.
        activation_function: "gelu", "gelu_new", "quick_gelu", "relu", "silu" or "swish".
        attn_pdrop: The probability of dropping an attention weight.
        resid_pdrop: The probability of dropping an output of `out_proj` or `fc_out`.
        max_position_embeddings: The number of slots in the cache.
        dtype: The dtype of the computation. Parameters are float32, or float64 with float64.
        causal: Whether to hide the keys after each query.
        policy: What the backward pass keeps: a function of `jax.checkpoint_policies`, or its name.
            A name also keeps the output of attention.
        prevent_cse: It is passed to `jax.checkpoint`.
        float32_logits: Whether to convert 16-bit q, k and v to float32.
        rngs: Seeds the weights and dropout, as `nnx.Rngs`, a key or an integer. Give the blocks of
            one model the same `nnx.Rngs`, so that they differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> block = ag.BlockwiseParallelJax(16, 16, 8, 2, 4, 32)
        >>> block(jnp.ones((1, 5, 8))).shape
        (1, 5, 8)
    """

    def __init__(
        self,
        q_chunk_size: int,
        k_chunk_size: int,
        hidden_size: int,
        num_heads: int,
        rotary_dim: int | None,
        intermediate_size: int,
        layer_norm_epsilon: float = 1e-5,
        activation_function: str = "gelu",
        attn_pdrop: float = 0.0,
        resid_pdrop: float = 0.0,
        max_position_embeddings: int = 1024,
        dtype: Any = jnp.float32,
        causal: bool = True,
        policy: Policy = "nothing_saveable",
        prevent_cse: bool = False,
        float32_logits: bool = False,
        *,
        rngs: nnx.Rngs | Array | int = 0,
    ) -> None:
        count = partial(check_count, _OP)
        self.q_chunk_size = count("q_chunk_size", q_chunk_size)
        self.k_chunk_size = count("k_chunk_size", k_chunk_size)
        self.hidden_size = count("hidden_size", hidden_size)
        self.num_heads = count("num_heads", num_heads)
        self.intermediate_size = count("intermediate_size", intermediate_size)
        self.max_position_embeddings = count("max_position_embeddings", max_position_embeddings)
        self.head_dim, self.rotary_dim = check_block(
            _OP, hidden_size, num_heads, rotary_dim, layer_norm_epsilon
        )
        check_choice(_OP, "activation_function", activation_function, sublayers.ACTIVATIONS)
        self.layer_norm_epsilon, self.activation_function = layer_norm_epsilon, activation_function
        self.attn_pdrop = check_probability(_OP, "attn_pdrop", attn_pdrop)
        self.resid_pdrop = check_probability(_OP, "resid_pdrop", resid_pdrop)
        self.dtype, self.policy = check_dtype(_OP, dtype), check_policy(_OP, policy)
        self.causal, self.prevent_cse, self.float32_logits = causal, prevent_cse, float32_logits
        self.deterministic = False  # Set by eval(), which overrules the argument of forward().

        rngs = as_rngs(rngs)
        common: Any = {"dtype": dtype, "param_dtype": jnp.promote_types(dtype, jnp.float32)}
        linear: Any = partial(nnx.Linear, rngs=rngs, **common)
        # The fast variance is a difference of two means, which cancels when x is far from 0.
        common |= {"epsilon": layer_norm_epsilon, "use_fast_variance": False}
        norm = partial(nnx.LayerNorm, hidden_size, rngs=rngs, **common)
        self.attn_norm, self.ffn_norm = norm(), norm()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            linear(hidden_size, hidden_size, use_bias=False) for _ in range(4)
        )
        self.fc_in = linear(hidden_size, intermediate_size)
        self.fc_out = linear(intermediate_size, hidden_size)
        self.rngs = nnx.data(rngs["dropout"].fork() if attn_pdrop or resid_pdrop else None)
        self.cache: Any = nnx.data(None)

    def forward(
        self,
        hidden_states: Array,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        deterministic: bool = True,
        init_cache: bool = False,
    ) -> Array:
        """Applies the block. Calling the module does the same.

        Args:
            hidden_states: The input, `[B, N, C]`.
            attention_mask: `[B, K]`, `[B, 1, 1, K]` or `[B, 1, N, K]`, where a key is visible if
                its entry is over 0. K is N, or with a cache also the number of its slots, in use or
                in all.
            position_ids: Integers `[1 or B, N]`. By default they count on from the cache.
            deterministic: False turns dropout on, unless the block is in `eval()` mode.
            init_cache: Whether to start a cache with this input. Later calls add to it until
                `clear_cache()`.

        Returns:
            The output, `[B, N, C]`.
        """
        x = check_tokens(_OP, "hidden_states", hidden_states, self.hidden_size)
        batch, length, _ = x.shape
        slots = self._slots(batch, init_cache)
        visible = self._visible(attention_mask, batch, length, self._key_counts(slots, length))
        positions = self._positions(position_ids, batch, length)
        key = self._dropout_key(deterministic)
        y, slots = sublayers.forward(self, x, visible, positions, key, slots)
        if init_cache:
            self.cache = nnx.Dict({name: nnx.Cache(x) for name, x in slots._asdict().items()})
        elif slots is not None:
            for name, array in slots._asdict().items():
                self.cache[name].set_value(array)
        return y

    __call__ = forward

    def clear_cache(self) -> None:
        """Frees the cache. Each later call stands alone again."""
        self.cache = nnx.data(None)

    def _dropout_key(self, deterministic: bool) -> Array | None:
        """A new key, or None if nothing is dropped."""
        return None if deterministic or self.deterministic or self.rngs is None else self.rngs()

    def _slots(self, batch: int, init_cache: bool) -> Slots | None:
        if init_cache:
            shape = (batch, self.max_position_embeddings, self.num_heads, self.head_dim)
            return Slots.empty(shape, sublayers.attention_dtype(self))
        if self.cache is None:
            return None
        slots = Slots(*(self.cache[name].get_value() for name in Slots._fields))
        if len(slots.seen) != batch:
            expected = f"have the cache's batch size {len(slots.seen)} (or call clear_cache)"
            raise refusal(_OP, "hidden_states", expected, batch)
        return slots

    def _key_counts(self, slots: Slots | None, length: int) -> Any:
        """The sizes that a mask's last axis may have. Under jit the slots in use are unknown."""
        if slots is None:
            return [length]
        limit, is_traced = self.max_position_embeddings, isinstance(slots.length, jax.core.Tracer)
        total = length if is_traced else length + int(slots.length)
        if total > limit:
            expected = f"be at most max_position_embeddings={limit}"
            raise refusal(_OP, "the number of cached positions", expected, total)
        return range(length, limit + 1) if is_traced else sorted({length, total, limit})

    def _visible(self, mask: Any, batch: int, length: int, keys: Any) -> Array | None:
        if mask is None:
            return None
        mask = as_array(_OP, "attention_mask", mask)
        shape = (mask.shape[0], 1, 1, mask.shape[1]) if mask.ndim == 2 else mask.shape
        sizes = ((batch, 1), (1,), (1, length), keys)
        if len(shape) != 4 or any(n not in fits for n, fits in zip(shape, sizes, strict=True)):
            expected = f"be [{batch}, K] or [{batch}, 1, 1 or {length}, K] with K in {keys}"
            raise refusal(_OP, "attention_mask", expected, list(mask.shape))
        return mask.reshape(shape)

    def _positions(self, ids: Any, batch: int, length: int) -> Array | None:
        if ids is None:
            return None
        ids = as_array(_OP, "position_ids", ids)
        if ids.shape not in ((1, length), (batch, length)) or not jnp.isdtype(
            ids.dtype, "integral"
        ):
            expected = f"be integers of shape [1 or {batch}, {length}]"
            raise refusal(_OP, "position_ids", expected, f"{ids.dtype} {list(ids.shape)}")
        return ids.astype(int)
