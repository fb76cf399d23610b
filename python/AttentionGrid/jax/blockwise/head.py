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
    """A linear map `lm_head` and a softmax, from [B, N, C] to log-probabilities [B, N, V].

    Args:
        chunk_size: it takes a multiple of this many tokens at a time.
        hidden_size: C. Without it, the first call makes the parameters and must not be traced.
        probabilities: returns probabilities, and not their logarithms.
        rngs: seeds the weights: `nnx.Rngs`, a key or an integer.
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
    """The mean loss and accuracy over the valid tokens, or 0 if there are none. Nothing is shifted.

    The kernel holds one row at a time, so `chunk_size`, `policy` and `prevent_cse` have no effect.

    Args:
        logits: [..., V], or log-probabilities.
        tokens: integers [...].
        valid: broadcasts to `tokens`; a token counts where it is over 0. Others may hold anything.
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
