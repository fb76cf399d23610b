"""One causal branch of dilated attention."""

from collections.abc import Iterator
from functools import partial
from random import Random

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention, patterns
from AttentionGrid.bench import reordered
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.peers.compiled import flex_with_new_mask
from AttentionGrid.bench.workload import Spec, Workload

RATE = 4


def selected(x: Tensor, rate: int = RATE) -> Tensor:
    """A view [B, H / r, r, N / r, D] of the tokens whose position equals the head modulo r."""
    return x.unflatten(2, (-1, rate)).unflatten(1, (-1, rate)).diagonal(0, 2, 4).movedim(4, 2)


def trial(spec: Spec) -> Trial:
    batch, width = spec.shape.batch, spec.shape.width
    segment = spec.shape.length // 2

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        together = (i // segment == j // segment) & (j <= i)
        return together & (i % RATE == h % RATE) & (j % RATE == h % RATE)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, patterns.dilated(segment, RATE), causal=True)

    def plain(*qkv: Tensor) -> Tensor:
        """Each thinned segment as a causal sequence of its own."""
        q, k, v = (selected(x).reshape(batch, -1, segment // RATE, width) for x in qkv)
        out = q.new_zeros(qkv[0].shape)
        rows = selected(out)
        rows.copy_(scaled_dot_product_attention(q, k, v, is_causal=True).reshape(rows.shape))
        return out

    flex = partial(flex_with_new_mask, visible=visible)
    return reordered.trial(spec, Workload.random(spec, visible), ours, plain, flex)


def cases(device: str, rng: Random) -> Iterator[Case]:
    return reordered.cases("dilated", trial, device, rng)
