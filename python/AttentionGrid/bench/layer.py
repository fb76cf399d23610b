"""The step, the check and the trial of a whole layer."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from .case import Case
from .compare import Peer, Trial
from .workload import Check, Form, Step, Workload, check, in_fp32, step

# (layer, x) -> out
Run = Callable[[Any, Tensor], Tensor]


def tokens(case: Case) -> Workload:
    return Workload.random(case, (case.shape.batch, case.shape.q[2], case.shape.d_model))


def layer_step(layer: nn.Module, work: Workload, run: Run | None = None) -> Step:
    layer.to(work.inputs[0]).train(work.case.train).requires_grad_(work.case.train)
    return step(
        partial(run, layer) if run else layer, work.inputs, work.dout, [*layer.parameters()]
    )


def against_float64(layer: nn.Module, work: Workload, run: Run | None = None) -> Check:
    dout = None if work.dout is None else work.dout.cpu().double()
    wide = Workload(work.case, [work.inputs[0].cpu().double()], dout)
    return check(layer_step(deepcopy(layer).to(work.case.dtype), wide, run))


def projected(form: Form, context: Tensor | None = None) -> Run:
    """`form` between the projections of a `ProjectedAttention`, as a model would write it."""

    def run(layer: Any, x: Tensor) -> Tensor:
        source = x if context is None else context.to(x.dtype)
        q, k, v = (
            y.unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
            for y in (layer.q_proj(x), layer.k_proj(source), layer.v_proj(source))
        )
        return layer.out_proj(form(q, k, v).transpose(1, 2).flatten(2))

    return run


def layer_trial(
    case: Case,
    layer: nn.Module,
    form: Form,
    ours: Run | None = None,
    around: Callable[[Form], Run] = projected,
) -> Trial:
    """The peer is `around(form)`, and the reference the same in float64."""
    work, forms = tokens(case), {"pytorch": form}
    if case.dtype.itemsize == 2:
        forms["pytorch in fp32"] = in_fp32(form)
    peers = [Peer(name, partial(layer_step, layer, work, around(f))) for name, f in forms.items()]
    return Trial(layer_step(layer, work, ours), peers, against_float64(layer, work, around(form)))
