"""Attention from which only the layer's input and the output are kept for the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import patterns
from ...ops.attention import attention_op
from ...ops.autograd import first_derivative_only
from ...ops.tensors import Items, device_kind
from .rows import Rows


@dataclass  # Not frozen: the compiler of torch 2.11 loses such fields inside a checkpoint.
class Mixer:
    """Attention between tensors [B, N, C], or [1, B * N, C], in calls of `group` heads each."""

    batch: int
    heads: int
    group: int
    causal: bool
    dropout: float
    visible: Tensor | None
    """Boolean [B, 1, 1 or N, K]."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = [self.attend(*qkv).transpose(1, 2) for qkv in self.groups(q, k, v)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 2)).flatten(2)

    def groups(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """For each group, a view [B, group, N, D] of each tensor."""

        def split(x: Tensor) -> Sequence[Tensor]:
            if x.shape[0] != self.batch:
                x = x.view(self.batch, -1, x.shape[2])
            x = x.unflatten(2, (self.heads, x.shape[2] // self.heads))
            parts = x.split(self.group, 2) if self.group < self.heads else (x,)
            return [part.transpose(1, 2) for part in parts]

        return list(zip(*map(split, tensors), strict=True))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Any = None) -> Tensor:
        op = attention_op if call is None else call
        pattern, mask = None, self.visible
        if mask is not None and mask.shape[2] == 1:
            pattern, mask = patterns.padding(mask[:, 0, 0]), None
        with torch.autocast(device_kind(q), enabled=False):  # The projections chose the dtype.
            visibility = {"pattern": pattern, "causal": self.causal, "mask": mask}
            return op(q=q, k=k, v=v, dropout=self.dropout, **visibility)[0]


class _Call:
    """Stands in for the operator, and keeps what its backward pass needs beside q, k, v and out."""

    def __call__(self, **arguments: Any) -> Items:
        bound = attention_op.bind(**arguments)
        tensors, self.options = attention_op.prepare(bound), bound[1]
        out, *self.residuals = attention_op.apply(tensors, self.options, attention_op.result_count)
        self.others = tensors[3:]
        return (out,)

    def gradients(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad_out: Tensor) -> Items:
        tensors, results = (q, k, v, *self.others), (out, *self.residuals)
        needed = (True,) * 3 + (False,) * len(self.others)
        return attention_op.gradients(tensors, self.options, results, (grad_out, None), needed)[:3]


class _ProjectAndMix(torch.autograd.Function):
    """Each group's output replaces its q, and later its gradients replace its q, k and v."""

    @staticmethod
    def forward(
        ctx: Any, project: Rows, mixer: Mixer, x: Tensor, positions: Tensor, *parameters: Tensor
    ) -> Tensor:
        qkv = project.run(x, positions)
        ctx.project, ctx.mixer, ctx.calls = project, mixer, []
        for q, k, v in mixer.groups(*qkv):
            ctx.calls.append(_Call())
            q.copy_(mixer.attend(q, k, v, ctx.calls[-1]))
        # The mask is saved so that autograd notices a change to it.
        ctx.save_for_backward(qkv[0], mixer.visible, x, positions, *parameters)
        return qkv[0]

    @staticmethod
    @first_derivative_only("the blockwise block")
    def backward(ctx: Any, saved: tuple[Any, ...], grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, _, x, positions, *parameters = saved
        qkv = ctx.project.run_again(parameters, x, positions)
        groups = ctx.mixer.groups(*qkv, out, grad_out.contiguous())
        for call, group in zip(ctx.calls, groups, strict=True):
            torch._foreach_copy_(group[:3], call.gradients(*group))
        needed = ctx.needs_input_grad[2:]
        return None, None, *ctx.project.gradients(parameters, (x, positions), qkv, needed)


def project_and_mix(project: Rows, mixer: Mixer, x: Tensor, positions: Tensor) -> Tensor:
    """`mixer(*project.run(x, positions))` for x [1, B * N, C], differentiably."""
    return _ProjectAndMix.apply(project, mixer, x, positions, *project.parameters.values())
