"""Peers that go through torch.compile: FlexAttention, and plain PyTorch forms.

Compiling takes seconds for each row and is not timed. TORCHINDUCTOR_MAX_AUTOTUNE=1 makes it search
for the best tiles, which takes minutes.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..compare import Peer
from ..workload import Form, Step, Visibility, Workload


@cache
def _compiled(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    """Compiled anew for each shape. Past the default limit of eight it would run eagerly."""
    compiled = torch.compile(function, dynamic=False, fullgraph=fullgraph)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    return compiled


def flex(work: Workload, on_request: bool = False) -> Peer:
    """With a block mask that is made once and shared by all sequences and heads."""

    def build() -> Step:
        sizes = None, None, work.case.shape.q[2], work.case.shape.length, work.case.device
        block_mask = work.visible and create_block_mask(work.visible, *sizes)
        return work.step(partial(_compiled(flex_attention), block_mask=block_mask))

    return Peer("flex", build, on_request=on_request)


def flex_with_new_mask(q: Tensor, k: Tensor, v: Tensor, visible: Visibility) -> Tensor:
    """For a pattern that changes from call to call and from head to head."""
    sizes = (*q.shape[:3], k.shape[2])
    block_mask = _compiled(create_block_mask, False)(visible, *sizes, device=q.device)
    return _compiled(flex_attention)(q, k, v, block_mask=block_mask)


def plain_form(work: Workload, form: Form) -> Peer:
    return Peer("compiled", lambda: work.step(_compiled(form, False)))
