"""PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import softmax
from ..case import Shape
from ..compare import Peer
from ..workload import Form, Visibility, Workload

CUDA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def _form(work: Workload, **options: Any) -> Form:
    if work.case.shape.kv[1] != work.case.shape.heads:
        options["enable_gqa"] = True
    attend = partial(scaled_dot_product_attention, **options)

    def on_copies(*inputs: Tensor) -> Tensor:
        """The fused kernels need contiguous rows, and the other one is far slower than a copy."""
        return attend(*(x.contiguous() for x in inputs))

    return attend if work.inputs[0].stride(3) == 1 else on_copies


def automatic(work: Workload, **options: Any) -> list[Peer]:
    """With the back end that PyTorch chooses."""
    return work.peers(_form(work, **options), "sdpa")


def masked(work: Workload) -> list[Peer]:
    """With the pattern as a dense mask that is ready."""
    mask = partial(softmax.mask, work.visible, *work.inputs[:2])
    return work.built_peers(lambda dtype: _form(work, attn_mask=additive(mask(), dtype)), "sdpa")


def held_to(backend: SDPBackend, **options: Any) -> Form:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    return attend


def cuda_backends(**options: Any) -> dict[str, Form]:
    return {name: held_to(backend, **options) for name, backend in CUDA_BACKENDS.items()}


def additive(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A boolean mask in the form that SDPA's kernels take."""
    return mask.new_zeros(mask.shape, dtype=dtype).masked_fill_(~mask, float("-inf"))


def with_new_mask(q: Tensor, k: Tensor, v: Tensor, visible: Visibility) -> Tensor:
    """For a pattern that changes from call to call."""
    return scaled_dot_product_attention(q, k, v, softmax.mask(visible, q, k))


def folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Decoding with each head group as rows of one head, so that K and V are read once."""
    rows = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    return scaled_dot_product_attention(rows, k, v, mask).reshape(q.shape)


def folded_mask(shape: Shape, dtype: torch.dtype, device: str = "cpu") -> Tensor | None:
    """For `folded`, when the queries are the last tokens and causal."""
    queries, keys = shape.q[2], shape.length
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return additive(visible.repeat(shape.heads // shape.kv[1], 1), dtype) if queries > 1 else None
