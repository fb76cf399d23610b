"""Hierarchical attention beside a level-by-level PyTorch form and `h-transformer-1d`."""

from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor, nn

from AttentionGrid import hierarchical_attention

from .. import softmax
from ..case import FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..peers.plain import padded
from ..sampler import BARE, CaseSampler, Swept
from ..workload import Form, Step, Workload, step

BLOCK = 16


def _sums(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float, weight: int) -> list[Tensor]:
    """The maximum, sum and summed values of blocks whose keys each count `weight` times."""
    logits = q @ k.mT + bias
    row_max = logits.detach().amax(-1, keepdim=True)
    weights = (logits - row_max).exp() * weight
    return [row_max, weights.sum(-1, keepdim=True), weights @ v]


def _join(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    row_max = torch.maximum(a[0], b[0])
    x, y = (a[0] - row_max).exp(), (b[0] - row_max).exp()
    return [row_max, a[1] * x + b[1] * y, torch.addcmul(a[2] * x, b[2], y)]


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


def whole_length(length: int) -> int:
    return max(1 << (length - 1).bit_length(), 2 * BLOCK)


def form(length: int, causal: bool) -> Form:
    return padded(partial(plain, causal=causal), whole_length(length))


def _package(work: Workload, causal: bool) -> Step:
    """Its layer without the projections. It pools in its own way, so its result is not checked."""
    from h_transformer_1d.h_transformer_1d import CausalHAttention1D, HAttention1D

    shape, whole = work.case.shape, whole_length(work.case.shape.length)
    kind = partial(CausalHAttention1D, max_seq_len=whole) if causal else HAttention1D
    layer = kind(shape.d_model, heads=shape.heads, dim_head=shape.head_dim, block_size=BLOCK)
    layer.to_qkv = layer.to_out = nn.Identity()
    x = torch.cat([y.transpose(1, 2).flatten(2) for y in work.inputs], 2)
    dout = None if work.dout is None else work.dout.transpose(1, 2).flatten(2)
    return step(layer.to(x.device), [x], dout)


def trial(case: Case, causal: bool = False) -> Trial:
    work, formula = Workload.random(case), form(case.shape.length, causal)
    peers = work.peers(formula)
    peers.append(Peer("h-transformer-1d", partial(_package, work, causal), checked=False))
    ours = work.step(partial(hierarchical_attention, block_size=BLOCK, causal=causal))
    levels = (whole_length(case.shape.length) // BLOCK).bit_length() - 2
    flops = softmax.flops_of(case, BLOCK * (1 + levels / 2 if causal else 3))
    return Trial(ours, peers, work.one_head_against(formula), flops)


def rows(seed: int) -> Cases:
    rng = Random(f"{seed} hierarchical")
    drawn = Shape(rng.randint(1, 2), rng.randint(2, 6), 1024 << rng.randint(1, 3), 64)
    for case in Case("hierarchical", trial, FP32, Shape(1, 4, 8192, 64)).everywhere(drawn):
        yield from (case, case.having(f"causal {case.detail}", causal=True))


def draw(sampler: CaseSampler) -> Case:
    """Padding changes a result that is not causal, so those lengths are powers of two."""
    causal = sampler.chance(0.6)

    def shape() -> Shape:
        drawn = sampler.shape(4 * BLOCK)
        return drawn if causal else replace(drawn, length=whole_length(drawn.length))

    return sampler.fit(shape, lambda shape: 1200 if causal else 400).having(causal=causal)


SWEPT = [Swept("hierarchical", trial, draw, BARE)]
