"""Linear attention and the causal convolution, one token after another."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def _scan(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    out: Tensor,
    empty_state: Tensor,
    state: Tensor | None,
    key_mask: Tensor | None,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Runs `step(b * N + t, state)` over each sequence's visible tokens. `out` is 0."""
    batch, length = out.shape[:2]
    bounds = [0, length] if offsets is None else offsets.tolist()
    visible = torch.ones(batch, length, dtype=torch.bool) if key_mask is None else key_mask
    flags = visible.expand(batch, length).tolist()
    rows, states = list(out.flatten(0, 1)), []
    for index, (b, (begin, end)) in enumerate(product(range(batch), pairwise(bounds))):
        own = empty_state if state is None else state[index].to(out.dtype)
        for t in range(begin, end):
            if flags[b][t]:
                rows[b * length + t], own = step(b * length + t, own)
        states.append(own)
    return torch.stack(rows).view_as(out), torch.stack(states)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    state: Tensor | None = None,
    return_state: bool = False,
    key_mask: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Any:
    """`AttentionGrid.linear_attention`."""
    heads, width = v.shape[1], q.shape[3]
    factor = width**-0.5 if scale is None else scale
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))

    def by_token(x: Tensor | None) -> list[Tensor]:
        """Each as [H, 1, width]."""
        rows = () if x is None else x.to(q.dtype).transpose(1, 2).flatten(0, 1)
        return [row.reshape(heads, 1, -1) for row in rows]

    queries, keys, values, decays, betas = map(by_token, (q, k, v, decay, beta))

    def step(t: int, s: Tensor) -> tuple[Tensor, Tensor]:
        if decays:
            s = s * decays[t].exp().mT
        written = betas[t] * (values[t] - keys[t] @ s) if betas else values[t]
        s = s + keys[t].mT * written
        return factor * (queries[t] @ s)[:, 0], s

    zeros = v.new_zeros(v.transpose(1, 2).shape), v.new_zeros(heads, width, v.shape[3])
    out, last = _scan(step, *zeros, state, key_mask, offsets)
    return (out.transpose(1, 2), last) if return_state else out.transpose(1, 2)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    key_mask: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Any:
    """`AttentionGrid.causal_conv1d`."""
    tokens = x.flatten(0, 1).split(1)

    def step(t: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([earlier, tokens[t]])
        out = (window * weight.T.to(x.dtype)).sum(0) + (0 if bias is None else bias.to(x.dtype))
        return silu(out) if activation == "silu" else out, window[1:]

    zeros = x.new_zeros(x.shape), x.new_zeros(weight.shape[1] - 1, x.shape[2])
    results = _scan(step, *zeros, state, key_mask, offsets)
    return results if return_state else results[0]
