"""The step and the check of a whole layer."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .case import Case
from .workload import Check, Step, Workload, check, step

# (layer, x) -> out
Run = Callable[[Any, Tensor], Tensor]


def tokens(case: Case) -> Workload:
    return Workload.random(case, (case.shape.batch, case.shape.q[2], case.shape.d_model))


def key_mask(case: Case) -> Tensor:
    """[B, N]. Each sequence is padded on the right, by up to half."""
    batch, length = case.shape.batch, case.shape.length
    return torch.arange(length) <= torch.randint(length // 2, length, (batch, 1))


def layer_step(layer: nn.Module, work: Workload, run: Run | None = None) -> Step:
    layer.to(work.inputs[0]).train(work.case.train).requires_grad_(work.case.train)
    form = partial(run, layer) if run else layer
    return step(form, work.inputs, work.dout, [*layer.parameters()])


def against_float64(layer: nn.Module, work: Workload, run: Run | None = None) -> Check:
    dout = None if work.dout is None else work.dout.cpu().double()
    wide = Workload(work.case, [work.inputs[0].cpu().double()], dout)
    return check(layer_step(deepcopy(layer).to(work.case.dtype), wide, run))
