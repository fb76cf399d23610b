"""A language model's head and its loss, on the C++ softmax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ...checks import check_count
from ..arrays import as_array
from ..loss import cross_entropy, log_softmax
from ..sharding import by_rows
from .checks import as_rngs, check_dtype, check_tokens, refusal
from .chunks import Policy, check_policy, efficient_step, is_stateless, map_chunks

_HEAD = "Blockwise_LM_Head"


class Blockwise_LM_Head(nnx.Module):
    """A language model's head as a Flax NNX module: the linear layer `lm_head` and a softmax.

    Args:
        vocab_size: The number of classes, V.
        chunk_size: The head takes a multiple of this many tokens at a time.
        policy: What the backward pass keeps: a function of `jax.checkpoint_policies`, or its name.
        dtype: The dtype of the computation. Parameters are float32, or float64 with float64.
        prevent_cse: It is passed to `jax.checkpoint`.
        hidden_size: The width C of the input. Without it, the first call makes the parameters and
            must not be traced.
        probabilities: Whether to return probabilities, and not their logarithms.
        rngs: Seeds the weights, as `nnx.Rngs`, a key or an integer.

    Examples:
        >>> import jax.numpy as jnp
        >>> head = ag.Blockwise_LM_Head(100, 16, hidden_size=8)
        >>> head(jnp.ones((1, 5, 8))).shape
        (1, 5, 100)
    """

    def __init__(
        self,
        vocab_size: int,
        chunk_size: int,
        policy: Policy = "nothing_saveable",
        dtype: Any = jnp.float32,
        prevent_cse: bool = False,
        *,
        hidden_size: int | None = None,
        probabilities: bool = False,
        rngs: nnx.Rngs | Array | int = 0,
    ) -> None:
        self.vocab_size = check_count(_HEAD, "vocab_size", vocab_size)
        self.chunk_size = check_count(_HEAD, "chunk_size", chunk_size)
        self.policy, self.dtype = check_policy(_HEAD, policy), check_dtype(_HEAD, dtype)
        self.prevent_cse, self.probabilities = prevent_cse, probabilities
        self.hidden_size = hidden_size
        self.rngs: Any = nnx.data(nnx.Rngs(as_rngs(rngs).params()))
        if hidden_size is not None:
            self._build(check_count(_HEAD, "hidden_size", hidden_size))

    def forward(self, hidden_states: Array) -> Array:
        """Applies the head. Calling the module does the same.

        Args:
            hidden_states: The input, `[B, N, C]`.

        Returns:
            The log-probabilities or the probabilities, `[B, N, V]`.
        """
        x = check_tokens(_HEAD, "hidden_states", hidden_states, self.hidden_size)
        if self.hidden_size is None:
            # Parameters that were made under a transform would get no gradient, or be lost.
            if isinstance(x, jax.core.Tracer):
                expected = "be given unless the first call is outside jit and grad"
                raise refusal(_HEAD, "hidden_size", expected, None)
            self._build(x.shape[2])
        return _in_chunks(self, x) if is_stateless(self.lm_head) else _apply(self, x)

    __call__ = forward

    def _build(self, hidden_size: int) -> None:
        dtypes: Any = {"dtype": self.dtype}
        dtypes["param_dtype"] = jnp.promote_types(self.dtype, jnp.float32)
        self.lm_head = nnx.Linear(hidden_size, self.vocab_size, rngs=self.rngs, **dtypes)
        self.hidden_size, self.rngs = hidden_size, None


def _apply(head: Blockwise_LM_Head, x: Array) -> Array:
    logs = log_softmax(head.lm_head(x))
    return jnp.exp(logs) if head.probabilities else logs


@jax.jit
def _in_chunks(head: Blockwise_LM_Head, x: Array) -> Array:
    return by_rows(_chunks_of_rows, (x,), head)


def _chunks_of_rows(x: Array, head: Blockwise_LM_Head) -> Array:
    batch, length, width = x.shape
    rows = x.reshape(1, batch * length, width)
    step = efficient_step(head.chunk_size, 1)
    result = map_chunks(lambda y, _: _apply(head, y), rows, step, head.policy, head.prevent_cse)
    return result.reshape(batch, length, result.shape[2])


def blockwise_cross_entropy(
    logits: Array,
    tokens: Array,
    valid: Array | None = None,
    chunk_size: int | None = None,
    policy: Policy | None = None,
    prevent_cse: bool | None = None,
) -> tuple[Array, Array]:
    """Computes the mean loss and the accuracy over the valid tokens.

    It does not shift the tokens. The kernel holds one row at a time and allocates only the
    gradient.

    Args:
        logits: Logits or log-probabilities, `[..., V]`.
        tokens: The targets, integers `[...]`.
        valid: Numbers that broadcast to `tokens`. A token counts where they are over 0, and the
            others may hold anything.
        chunk_size: It has no effect.
        policy: It has no effect.
        prevent_cse: It has no effect.

    Returns:
        The loss and the accuracy, as scalars that are 0 if no token is valid.

    Examples:
        >>> import jax.numpy as jnp
        >>> loss, accuracy = ag.blockwise_cross_entropy(jnp.eye(4), jnp.array([0, 1, 2, 0]))
        >>> float(accuracy)
        0.75
    """
    op = "blockwise_cross_entropy"
    if chunk_size is not None:
        check_count(op, "chunk_size", chunk_size)
    if policy is not None:
        check_policy(op, policy)
    logits, tokens = as_array(op, "logits", logits), as_array(op, "tokens", tokens)
    if logits.ndim == 0 or not jnp.issubdtype(logits.dtype, jnp.floating):
        got = f"{logits.dtype} {list(logits.shape)}"
        raise refusal(op, "logits", "be floats of shape [..., V]", got)
    if tokens.shape != logits.shape[:-1] or not jnp.isdtype(tokens.dtype, "integral"):
        expected = f"be integers of shape {list(logits.shape[:-1])}"
        raise refusal(op, "tokens", expected, f"{tokens.dtype} {list(tokens.shape)}")
    valid = jnp.ones((), bool) if valid is None else as_array(op, "valid", valid)
    try:
        valid = jnp.broadcast_to(valid, tokens.shape)
    except ValueError:
        raise refusal(
            op, "valid", f"broadcast to {list(tokens.shape)}", list(valid.shape)
        ) from None
    return _means(logits, tokens, valid)


@jax.jit
def _means(logits: Array, tokens: Array, valid: Array) -> tuple[Array, Array]:
    losses, hits = by_rows(_each_row, (logits, tokens.astype(int), valid > 0))
    total = jnp.maximum((valid > 0).sum(), 1).astype(losses.dtype)
    return losses.sum() / total, hits.sum().astype(losses.dtype) / total


def _each_row(logits: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
    """Each row's loss, and whether it counts and is predicted."""
    rows = logits.reshape(tokens.size, logits.shape[-1])
    losses, predictions = cross_entropy(rows, tokens.ravel(), counts.ravel())
    return losses.reshape(tokens.shape), counts & (predictions.reshape(tokens.shape) == tokens)
