"""PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid.bench.case import Peer
from AttentionGrid.bench.workload import Attend, Step, Visibility, Workload

CUDA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def automatic(work: Workload, **options: Any) -> Peer:
    """With the back end that PyTorch chooses."""
    attend = partial(scaled_dot_product_attention, **options)
    return Peer("sdpa", lambda: work.step(attend), checked="dropout_p" not in options)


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


def masked(work: Workload) -> Peer:
    """With the pattern as a dense mask, already in the additive form that its kernels take."""

    def build() -> Step:
        mask = work.mask()
        additive = work.q.new_zeros(mask.shape).masked_fill_(~mask, float("-inf"))
        return work.step(partial(scaled_dot_product_attention, attn_mask=additive))

    return Peer("sdpa", build)


def with_new_mask(q: Tensor, k: Tensor, v: Tensor, visible: Visibility) -> Tensor:
    """For a pattern that changes from call to call."""
    return scaled_dot_product_attention(q, k, v, Workload(q, k, v, visible=visible).mask())


def folded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Decoding with each head group as rows of one head, so that K and V are read once."""
    rows = q.view(len(q), k.shape[1], -1, q.shape[3])
    return scaled_dot_product_attention(rows, k, v).reshape(q.shape)
