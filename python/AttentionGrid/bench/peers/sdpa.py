"""PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid.bench.case import Peer
from AttentionGrid.bench.workload import Attend, Step, Visibility, Workload

CUDA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def automatic(work: Workload, **options: Any) -> Peer:
    """With the back end that PyTorch chooses."""
    if work.k.shape[1] != work.q.shape[1]:
        options["enable_gqa"] = True
    attend = partial(scaled_dot_product_attention, **options)

    def on_copies(*inputs: Tensor) -> Tensor:
        """The fused kernels need contiguous rows, and the other one is far slower than a copy."""
        return attend(*(x.contiguous() for x in inputs))

    form = attend if work.q.stride(3) == 1 else on_copies
    return Peer("sdpa", lambda: work.step(form), checked="dropout_p" not in options)


def on_backend(backend: SDPBackend, **options: Any) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    return attend


def cuda_backends(work: Workload, **options: Any) -> list[Peer]:
    return [
        Peer(name, partial(work.step, on_backend(backend, **options)))
        for name, backend in CUDA_BACKENDS.items()
    ]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that SDPA's kernels take."""
    return mask.new_zeros(mask.shape, dtype=dtype).masked_fill_(~mask, float("-inf"))


def masked(work: Workload) -> Peer:
    """With the pattern as a dense mask that is ready."""

    def build() -> Step:
        dtype = torch.float32 if work.in_fp32 else work.q.dtype
        return automatic(work, attn_mask=additive(work.mask(), dtype)).build()

    return Peer("sdpa", build)


def with_new_mask(q: Tensor, k: Tensor, v: Tensor, visible: Visibility) -> Tensor:
    """For a pattern that changes from call to call."""
    return scaled_dot_product_attention(q, k, v, Workload(q, k, v, visible=visible).mask())


def folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Decoding with each head group as rows of one head, so that K and V are read once."""
    rows = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    return scaled_dot_product_attention(rows, k, v, mask).reshape(q.shape)
