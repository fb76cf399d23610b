"""One causal branch of dilated attention."""

from collections.abc import Iterator
from functools import partial
from random import Random

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid import attention, patterns
from AttentionGrid.bench import reordered
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers.compiled import flex_with_new_mask
from AttentionGrid.bench.peers.plain import padded, round_up
from AttentionGrid.bench.workload import Spec, Workload

RATE = 4


def selected(x: Tensor, rate: int = RATE) -> Tensor:
    """A view [B, H / r, r, N / r, D] of the tokens whose position equals the head modulo r."""
    return x.unflatten(2, (-1, rate)).unflatten(1, (-1, rate)).diagonal(0, 2, 4).movedim(4, 2)


def trial(spec: Spec, segment: int | None = None, rate: int = RATE) -> Trial:
    batch, width = spec.shape.batch, spec.shape.width
    size = segment or spec.shape.length // 2

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        together = (i // size == j // size) & (j <= i)
        return together & (i % rate == h % rate) & (j % rate == h % rate)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, patterns.dilated(size, rate), causal=True)

    def plain(*qkv: Tensor) -> Tensor:
        """Each thinned segment as a causal sequence of its own."""
        q, k, v = (selected(x, rate).reshape(batch, -1, size // rate, width) for x in qkv)
        out = q.new_zeros(qkv[0].shape)
        rows = selected(out, rate)
        rows.copy_(scaled_dot_product_attention(q, k, v, is_causal=True).reshape(rows.shape))
        return out

    whole = padded(plain, round_up(spec.shape.length, size))
    flex = partial(flex_with_new_mask, visible=visible)
    return reordered.trial(spec, Workload.random(spec, visible), ours, whole, flex)


def cases(device: str, rng: Random) -> Iterator[Case]:
    return reordered.cases("dilated", trial, device, rng)


def draw(dice: Dice) -> Case:
    rate, thinned = dice.rng.choice((2, 3, 4, 8)), dice.size(8, 1024)
    segment = rate * thinned
    spec = dice.spec(lambda: dice.shape(segment), lambda shape: thinned / rate, heads_by=rate)
    prepare = partial(trial, segment=segment, rate=rate)
    targets = reordered.cpu_targets(spec, thinned / 2)
    return dice.case(spec, prepare, targets, f"segment-{segment} rate-{rate}")


SWEPT = [Swept("dilated", draw, BARE)]
