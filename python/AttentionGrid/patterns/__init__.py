"""Which keys each query sees. Combine patterns with `&` and `|`.

In the formulas, the query in row r of q sits at position i = r + Nk - Nq, j is a key, b a sequence
and h a head. The tensors are PyTorch's or JAX's, and lie on the device of q. Flags are boolean or
integer tensors, in which 0 is false. A batch axis B or a head axis H may have size 1, and leading
ones may be left out.
"""

import sys

from . import frameworks
from .flex import from_block_mask
from .pattern import Pattern
from .plans import plan_cache_info, set_plan_cache_limit
from .rules import (
    blocks,
    buckets,
    causal,
    dilated,
    documents,
    from_mask,
    global_tokens,
    intervals,
    keep,
    neighborhood,
    packed,
    padding,
    prefix,
    ragged,
    selected,
    window,
)

# A pattern without tensors must be a pytree too, and may be the first thing that a transform sees.
if "torch" in sys.modules:
    frameworks.load("torch")

__all__ = [
    "Pattern",
    "blocks",
    "buckets",
    "causal",
    "dilated",
    "documents",
    "from_block_mask",
    "from_mask",
    "global_tokens",
    "intervals",
    "keep",
    "neighborhood",
    "packed",
    "padding",
    "plan_cache_info",
    "prefix",
    "ragged",
    "selected",
    "set_plan_cache_limit",
    "window",
]
