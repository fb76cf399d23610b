"""Three causal dilated branches under one softmax."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random

import torch
from torch import Tensor

from AttentionGrid import attention, patterns
from AttentionGrid.bench import limits, reordered
from AttentionGrid.bench.case import Case, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.families.dilated import selected
from AttentionGrid.bench.peers.plain import forms, padded, round_up
from AttentionGrid.bench.reference import worst_error
from AttentionGrid.bench.targets import cpu_speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Workload

RATES = (1, 2, 4)
THINNED = 512  # The tokens that a head takes from a segment.

Branch = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]


def _by_products(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    later = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    logits = q * q.shape[3] ** -0.5 @ k.mT + later
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


def _fused(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """The kernels behind SDPA return a log-sum-exp, but give it no gradient."""
    aten = torch.ops.aten
    if q.is_cuda:
        return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[:2]
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)


def _mixed(branch: Branch, thinned: int, *qkv: Tensor) -> Tensor:
    batch, heads, length, width = qkv[0].shape
    parts = []
    for rate in RATES:
        out, lse = branch(*(selected(x, rate).reshape(batch, -1, thinned, width) for x in qkv))
        whole_out = out.new_zeros(batch, heads, length, width)
        whole_lse = lse.new_full((batch, heads, length, 1), -torch.inf)
        for whole, part in ((whole_out, out), (whole_lse, lse)):
            rows = selected(whole, rate)
            rows.copy_(part.reshape(rows.shape))
        parts.append((whole_out, whole_lse))
    shares = torch.stack([lse for _, lse in parts]).softmax(0).to(qkv[0].dtype)
    total = parts[0][0] * shares[0]
    for (out, _), share in zip(parts[1:], shares[1:], strict=True):
        total = total.addcmul(out, share)
    return total


def form(length: int, thinned: int, fused: bool) -> Attend:
    mixed = partial(_mixed, _fused if fused else _by_products, thinned)
    return padded(mixed, round_up(length, thinned * RATES[-1]))


def trial(spec: Spec, thinned: int = THINNED) -> Trial:
    plain = partial(form, spec.shape.length, thinned)
    work = Workload.random(spec)
    q, k, v = (x.detach().double().requires_grad_(spec.train) for x in work.inputs)
    dout = None if work.dout is None else work.dout.double()
    exact = Workload(q, k, v, dout).step(plain(fused=False))()

    pattern = patterns.dilated([thinned * rate for rate in RATES], RATES)
    pairs_per_row = sum((thinned + 1) / 2 / rate for rate in RATES)
    return Trial(
        ours=work.step(partial(attention, pattern=pattern, causal=True)),
        peers=forms(work, plain(fused=not spec.train)),
        error=lambda result: worst_error(result, zip(result, exact, strict=True)),
        work=4 * work.q.numel() * pairs_per_row * (3.5 if spec.train else 1),
        limits={"peak": limits.arithmetic(spec.device, spec.dtype)},
    )


def cases(device: str, rng: Random) -> Iterator[Case]:
    dtype, shape = torch.float32, Shape(1, 4, 4096, 64)
    if device == "cuda":
        dtype, shape = torch.bfloat16, Shape(1, 16, 16384, 128)
    for train in (False, True):
        spec = Spec(device, dtype, shape, train)
        yield timed_case("longnet", spec, trial, [cpu_speedup(2, None, train)])


def draw(dice: Dice) -> Case:
    thinned = dice.size(8, 512)
    spec = dice.spec(
        lambda: dice.shape(thinned * RATES[-1]), lambda shape: 8 * thinned + 500, heads_by=RATES[-1]
    )
    targets = reordered.cpu_targets(spec, keys_seen=0)
    return dice.case(spec, partial(trial, thinned=thinned), targets, f"thinned-{thinned}")


SWEPT = [Swept("longnet", draw, BARE, weight=0.7)]
