"""The work, the reference and the trial of softmax attention under a workload's visibility."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from AttentionGrid import attention, reference

from .case import Case
from .compare import Peer, Trial
from .limits import Limit
from .workload import Check, Form, Visibility, Workload

# (batch, head) -> the [Nq, Nk] factors by which dropout multiplies that head's probabilities.
Gains = Callable[[int, int], Tensor]

# Scores of one head past which only some of its rows are checked and counted.
MOST_SCORES, MOST_SCORES_SWEPT = 1 << 28, 1 << 20
SAMPLED_ROWS = 128

# Scores that the reference holds at once.
CHUNK_SCORES = {"cpu": 1 << 19, "cuda": 1 << 25}


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def window(span: int) -> Visibility:
    return lambda b, h, i, j: (j <= i) & (i - j <= span)


def mask(visible: Visibility | None, q: Tensor, k: Tensor, rows: Tensor | None = None) -> Tensor:
    """[B, H, rows, Nk], with size 1 along each axis on which it does not depend."""
    if visible is None:
        return q.new_ones((1, 1, 1, 1), dtype=torch.bool)
    b, h, i, j = (torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2]))
    i = i if rows is None else rows
    return visible(
        b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), i.view(1, 1, -1, 1), j.view(1, 1, 1, -1)
    )


def _is_sampled(case: Case) -> bool:
    return case.shape.q[2] * case.shape.length > (MOST_SCORES_SWEPT if case.swept else MOST_SCORES)


def flops_of(case: Case, keys: float) -> float:
    """If a row sees `keys` keys on average: 4 D for each forward, and 2.5 times that backward."""
    return 4.0 * math.prod(case.shape.q) * keys * (3.5 if case.train else 1)


def flops(work: Workload) -> float:
    q, k = work.inputs[:2]
    counted = torch.arange(q.shape[2], device=q.device)
    if _is_sampled(work.case):
        # Steps of the golden ratio are spread evenly and share no period with a pattern.
        counted = (counted[:256] * (math.sqrt(5) - 1) / 2 % 1 * len(counted)).long()
    seen = 0.0
    for rows in counted.split(1024):
        visible = mask(work.visible, q, k, rows)
        seen += int(visible.count_nonzero()) * len(rows) * k.shape[2] / visible.numel()
    return flops_of(work.case, seen / len(counted))


def against_reference(work: Workload, gains: Gains | None = None) -> Check:
    """Checks one KV head, drawn at random, a few rows at a time.

    The gradients of k and v sum over all rows. So when rows are sampled, this clears the workload's
    `dout` in the other rows of those heads.
    """
    (batch, all_heads, queries, _), (_, kv_heads, keys, _) = work.case.shape.q, work.case.shape.kv
    device, group = work.case.device, all_heads // kv_heads
    b, kv_head = int(torch.randint(batch, ())), int(torch.randint(kv_heads, ()))
    sequence, heads = slice(b, b + 1), slice(kv_head * group, (kv_head + 1) * group)
    rows = torch.arange(queries, device=device)
    if _is_sampled(work.case):
        rows = torch.randperm(queries)[:SAMPLED_ROWS].to(device)
        if work.dout is not None:
            kept = work.dout[b, heads, rows]
            work.dout[b, heads] = 0
            work.dout[b, heads, rows] = kept

    def attend(q: Tensor, k: Tensor, v: Tensor, i: Tensor, per_pair: dict[str, Any]) -> Tensor:
        """Leaves out the keys that none of the rows `i` sees."""
        if work.visible is not None:
            h, j = (torch.arange(size, device=device) for size in (all_heads, keys))
            visible = work.visible(i.new_tensor(b), h[heads, None, None], i[:, None], j)
            visible = visible.expand(group, len(i), keys)
            seen = j[visible.any(0).any(0)]
            k, v = k[:, :, seen], v[:, :, seen]
            per_pair = {name: x[..., seen] for name, x in (per_pair | {"mask": visible}).items()}
        return reference.attention(q, k, v, **per_pair)

    def formula(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
        per_pair = {"bias": bias[0]} if bias else {}
        if gains is not None:
            per_pair["gains"] = torch.stack([gains(b, h)[rows] for h in range(all_heads)[heads]])
        pieces, size = [], max(1, CHUNK_SCORES[device] // (group * keys))
        for at in torch.arange(len(rows), device=device).split(size):
            chunk = {name: x[..., at, :] for name, x in per_pair.items()}
            inputs = q[:, :, at], k, v, rows[at]
            pieces.append(checkpoint(attend, *inputs, chunk, use_reentrant=False))
        return torch.cat(pieces, 2)

    in_rows, in_keys = (sequence, heads, rows), (sequence, slice(kv_head, kv_head + 1))
    return work.against(formula, [in_rows, in_keys, in_keys, in_rows])


def trial(work: Workload, ours: Form, peers: Sequence[Peer], gains: Gains | None = None) -> Trial:
    return work.trial(ours, peers, against_reference(work, gains), flops(work))


def beside_dense(common: Trial, case: Case) -> Trial:
    """On the CPU, adds the rate of our dense attention as a limit."""
    if case.device == "cuda":
        return common
    if case.swept:
        case = case.but(batch=1, heads=min(case.shape.batch * case.shape.heads, 2), kv_heads=None)
    dense = Workload.random(case.but(length=1024, interface="function"))
    limits = {**common.limits, "dense": Limit(dense.step(attention), flops(dense))}
    return replace(common, limits=limits)
