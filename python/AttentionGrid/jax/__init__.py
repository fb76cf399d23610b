"""The C++ ops as XLA calls, for `jit`, `grad`, `vmap` and `checkpoint`. It imports no PyTorch."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("AttentionGrid.jax needs the jax extra: pip install '.[jax]' in the source tree")
    raise

from .. import patterns
from . import pattern_arrays as _pattern_arrays  # noqa: F401  It makes Pattern a pytree.
from .attention_free import aft, aft_conv, aft_decode
from .dot_product import dot_product_attention
from .indexer import top_keys
from .linear import causal_conv1d, linear_attention
from .linear_loss import linear_cross_entropy
from .merge import merge_attention
from .pooled import fused_landmark_attention, hierarchical_attention
from .rowwise import rotary_embedding, soft_top_k
from .softmax import attention, attention_weights

__all__ = [
    "aft",
    "aft_conv",
    "aft_decode",
    "attention",
    "attention_weights",
    "causal_conv1d",
    "dot_product_attention",
    "fused_landmark_attention",
    "hierarchical_attention",
    "linear_attention",
    "linear_cross_entropy",
    "merge_attention",
    "patterns",
    "rotary_embedding",
    "soft_top_k",
    "top_keys",
]
