"""Hierarchical attention beside a level-by-level PyTorch form and `h-transformer-1d`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random

import torch
from torch import Tensor, nn

from AttentionGrid import hierarchical_attention
from AttentionGrid.bench.case import Call, Case, Peer, Trial
from AttentionGrid.bench.dice import BARE, Dice, Swept
from AttentionGrid.bench.peers.plain import forms, padded
from AttentionGrid.bench.reference import error_against
from AttentionGrid.bench.targets import Speedup
from AttentionGrid.bench.trials import timed_case
from AttentionGrid.bench.workload import Attend, Shape, Spec, Workload

BLOCK = 16


def _sums(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float, weight: int) -> list[Tensor]:
    """The maximum, sum and summed values of blocks whose keys each count `weight` times."""
    logits = q @ k.mT + bias
    top = logits.detach().amax(-1, keepdim=True)
    weights = (logits - top).exp() * weight
    return [top, weights.sum(-1, keepdim=True), weights @ v]


def _join(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    top = torch.maximum(a[0], b[0])
    x, y = (a[0] - top).exp(), (b[0] - top).exp()
    return [top, a[1] * x + b[1] * y, torch.addcmul(a[2] * x, b[2], y)]


def _halves(x: Tensor, size: int) -> Tensor:
    return x.unflatten(2, (-1, 2, size))


def plain(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """For lengths that are a power of two."""
    q = q * q.shape[3] ** -0.5
    future = q.new_full((2 * BLOCK, 2 * BLOCK), -torch.inf).triu(1) if causal else 0
    near_q, near_k, near_v = (x.unflatten(2, (-1, 2 * BLOCK)) for x in (q, k, v))
    levels = [[x.flatten(2, 3) for x in _sums(near_q, near_k, near_v, future, 1)]]
    weight = 1
    while k.shape[2] > 2 * BLOCK:
        weight *= 2
        k, v = ((x[:, :, ::2] + x[:, :, 1::2]) / 2 for x in (k, v))
        keys, values = _halves(k, BLOCK), _halves(v, BLOCK)
        if causal:
            right = _halves(q, weight * BLOCK)[:, :, :, 1]
            far = _sums(right, keys[:, :, :, 0], values[:, :, :, 0], 0, weight)
            so_far = [_halves(x, weight * BLOCK) for x in levels[0]]
            joined = _join([x[:, :, :, 1] for x in so_far], far)
            pairs = zip(so_far, joined, strict=True)
            levels = [[torch.stack([x[:, :, :, 0], y], 3).flatten(2, 4) for x, y in pairs]]
        else:
            q = (q[:, :, ::2] + q[:, :, 1::2]) / 2
            far = _sums(_halves(q, BLOCK), keys.flip(3), values.flip(3), 0, weight)
            levels.append([x.flatten(2, 4) for x in far])
    total = levels.pop()
    for level in reversed(levels):
        joined = _join([x.unflatten(2, (-1, 2)) for x in level], [x[:, :, :, None] for x in total])
        total = [x.flatten(2, 3) for x in joined]
    return total[2] / total[1]


def _whole_length(length: int) -> int:
    return max(1 << (length - 1).bit_length(), 2 * BLOCK)


def form(length: int, causal: bool) -> Attend:
    return padded(partial(plain, causal=causal), _whole_length(length))


def _package(work: Workload, causal: bool) -> Call:
    """Its layer without the projections. It pools in its own way, so its result is not checked."""
    from h_transformer_1d.h_transformer_1d import CausalHAttention1D, HAttention1D

    _, heads, length, width = work.q.shape
    kind = (
        partial(CausalHAttention1D, max_seq_len=_whole_length(length)) if causal else HAttention1D
    )
    layer = kind(heads * width, heads=heads, dim_head=width, block_size=BLOCK).to(work.q.device)
    layer.to_qkv = layer.to_out = nn.Identity()
    x = torch.cat([y.detach().transpose(1, 2).flatten(2) for y in work.inputs], 2)
    if work.dout is None:
        return lambda: layer(x)
    dout = work.dout.transpose(1, 2).flatten(2)
    return lambda: torch.autograd.grad(layer(x.requires_grad_()), x, dout)


def trial(spec: Spec, causal: bool) -> Trial:
    work, whole = Workload.random(spec), _whole_length(spec.shape.length)
    formula = form(spec.shape.length, causal)
    peers = forms(work, formula)
    peers.append(Peer("h-transformer-1d", partial(_package, work, causal), checked=False))
    ours = work.step(partial(hierarchical_attention, block_size=BLOCK, causal=causal))
    levels = (whole // BLOCK).bit_length() - 2
    keys = BLOCK * (1 + levels / 2 if causal else 3)
    flops = 4 * work.q.numel() * keys * (3.5 if spec.train else 1)
    return Trial(ours, peers, error_against(work, formula), flops, {})


def cases(device: str, rng: Random) -> Iterator[Case]:
    drawn = Shape(rng.randint(1, 2), rng.randint(2, 6), 1024 << rng.randint(1, 3), 64)
    variants = [(torch.float32, Shape(1, 4, 8192, 64)), (torch.bfloat16, drawn)]
    if device == "cuda":
        variants = [(torch.bfloat16, Shape(1, 16, 16384, 128))]
    for (dtype, shape), causal, train in product(variants, (False, True), (False, True)):
        spec = Spec(device, dtype, shape, train)
        case = timed_case("hierarchical", spec, partial(trial, causal=causal), [Speedup(2)])
        yield replace(case, detail=f"causal {case.detail}") if causal else case


def draw(dice: Dice) -> Case:
    """Padding changes a result that is not causal, so those lengths are powers of two."""
    causal = dice.chance(0.6)

    def shape() -> Shape:
        drawn = dice.shape(4 * BLOCK)
        return drawn if causal else replace(drawn, length=_whole_length(drawn.length))

    spec = dice.spec(shape, lambda shape: 1200 if causal else 400)
    targets = [Speedup(2)] if spec.shape.length >= 1024 else []
    return dice.case(spec, partial(trial, causal=causal), targets, "causal" * causal)


SWEPT = [Swept("hierarchical", draw, BARE)]
