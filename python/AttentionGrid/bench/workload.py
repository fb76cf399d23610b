"""The inputs of one attention call, and the step that is timed on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# (batch, head, query, key) -> bool on index tensors that broadcast, as FlexAttention takes it.
Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# (q, k, v) -> out, or (q, k, v, bias) -> out.
Attend = Callable[..., Tensor]

# Returns the output and, in training, the gradient of each input.
Step = Callable[[], tuple[Tensor, ...]]

# How [B, H, N, D] lies in memory: in that order, as [B, N, H, D], as a third of [B, N, 3, H, D],
# or as [B, H, D, N].
Layout = Literal["contiguous", "token-major", "fused", "transposed"]

# Scores of one head past which only some of its rows are checked and counted.
MOST_SCORES = 1 << 28
MOST_SCORES_LIGHT = 1 << 20


def laid_out(x: Tensor, layout: Layout) -> Tensor:
    """A copy of `x`."""
    batch, heads, length, width = x.shape
    if layout == "contiguous":
        return x.clone()
    if layout == "transposed":
        return x.new_empty(batch, heads, width, length).mT.copy_(x)
    whole = x.new_empty(batch, length, 3 if layout == "fused" else 1, heads, width)
    return whole[:, :, 0].transpose(1, 2).copy_(x).detach()


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def in_fp32(attend: Attend) -> Attend:
    return lambda *inputs: attend(*(x.float() for x in inputs)).to(inputs[0].dtype)


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    width: int
    kv_heads: int | None = None  # As many as heads by default.
    queries: int | None = None  # As many as keys by default.

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        queries = f" Q{self.queries}" if self.queries not in (None, 1) else ""
        return f"B{self.batch} H{heads}{queries} N{self.length} D{self.width}"


@dataclass(frozen=True)
class Spec:
    """Everything about a workload but its values."""

    device: str
    dtype: torch.dtype
    shape: Shape
    train: bool = False
    layout: Layout = "contiguous"
    compiled: bool = False  # Every contender goes through torch.compile.
    light_check: bool = False  # The reference samples rows from a shorter length on.

    def __str__(self) -> str:
        layout = "" if self.layout == "contiguous" else f" {self.layout}"
        return f"{'train' if self.train else 'forward'} {self.shape}{layout}"


@dataclass(frozen=True)
class Workload:
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None = None  # Given in training.
    bias: Tensor | None = None  # [B, H, Nq, Nk]
    visible: Visibility | None = None
    compiled: bool = False
    in_fp32: bool = False  # A step converts its inputs to fp32, and its output back.
    most_scores: int = MOST_SCORES

    @staticmethod
    def random(spec: Spec, visible: Visibility | None = None, bias: bool = False) -> "Workload":
        def draw(*size: int, layout: Layout = spec.layout) -> Tensor:
            x = torch.randn(size, dtype=spec.dtype, device=spec.device)
            return (x if layout == "contiguous" else laid_out(x, layout)).requires_grad_(spec.train)

        shape = spec.shape
        rows = (shape.batch, shape.heads, shape.queries or shape.length)
        keys = (shape.batch, shape.kv_heads or shape.heads, shape.length)
        return Workload(
            q=draw(*rows, shape.width),
            k=draw(*keys, shape.width),
            v=draw(*keys, shape.width),
            dout=draw(*rows, shape.width).detach() if spec.train else None,
            bias=draw(*rows, shape.length, layout="contiguous") if bias else None,
            visible=visible,
            compiled=spec.compiled,
            most_scores=MOST_SCORES_LIGHT if spec.light_check else MOST_SCORES,
        )

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        qkv = (self.q, self.k, self.v)
        return qkv if self.bias is None else (*qkv, self.bias)

    def step(self, attend: Attend) -> Step:
        inputs, dout = self.inputs, self.dout
        attend = in_fp32(attend) if self.in_fp32 else attend
        attend = torch.compile(attend, dynamic=False) if self.compiled else attend
        if dout is None:
            return lambda: (attend(*inputs),)

        def train() -> tuple[Tensor, ...]:
            out = attend(*inputs)
            return (out.detach(), *torch.autograd.grad(out, inputs, dout))

        return train

    def mask(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """The visibility of `rows`, with size 1 along each axis on which it does not depend."""
        sizes = (*self.q.shape[:3], self.k.shape[2])
        b, h, i, j = (torch.arange(size, device=self.q.device) for size in sizes)
        if self.visible is None:
            return self.q.new_ones((1, 1, 1, 1), dtype=torch.bool)
        b, h, i, j = b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), i[rows, None], j
        return self.visible(b, h, i[None, None], j[None, None, None])

    def flops(self) -> float:
        """4 D for each visible pair forward, and 2.5 times that backward."""
        batch, heads, queries, width = self.q.shape
        keys = self.k.shape[2]
        counted = torch.arange(queries, device=self.q.device)
        if queries * keys > self.most_scores:
            # Steps of the golden ratio are spread evenly and share no period with a pattern.
            counted = (counted[:256] * (math.sqrt(5) - 1) / 2 % 1 * queries).long()
        pairs = 0.0
        for rows in counted.split(1024):
            mask = self.mask(rows)
            copies = batch * heads * len(rows) * keys // mask.numel()
            pairs += int(mask.count_nonzero()) * copies * queries / len(counted)
        return 4.0 * width * pairs * (1 if self.dout is None else 3.5)
