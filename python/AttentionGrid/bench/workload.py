"""The inputs of one attention call, and the step that is timed on them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# (batch, head, query, key) -> bool on index tensors that broadcast, as FlexAttention takes it.
Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# (q, k, v) -> out, or (q, k, v, bias) -> out.
Attend = Callable[..., Tensor]

# Returns the output and, in training, the gradient of each input.
Step = Callable[[], tuple[Tensor, ...]]


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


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
        return f"B{self.batch} H{heads} N{self.length} D{self.width}"


@dataclass(frozen=True)
class Spec:
    """Everything about a workload but its values."""

    device: str
    dtype: torch.dtype
    shape: Shape
    train: bool = False

    def __str__(self) -> str:
        return f"{'train' if self.train else 'forward'} {self.shape}"


@dataclass(frozen=True)
class Workload:
    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None = None  # Given in training.
    bias: Tensor | None = None  # [B, H, Nq, Nk]
    visible: Visibility | None = None

    @staticmethod
    def random(spec: Spec, visible: Visibility | None = None, bias: bool = False) -> "Workload":
        def draw(*size: int) -> Tensor:
            return torch.randn(size, dtype=spec.dtype, device=spec.device, requires_grad=spec.train)

        shape = spec.shape
        rows = (shape.batch, shape.heads, shape.queries or shape.length)
        keys = (shape.batch, shape.kv_heads or shape.heads, shape.length)
        return Workload(
            q=draw(*rows, shape.width),
            k=draw(*keys, shape.width),
            v=draw(*keys, shape.width),
            dout=draw(*rows, shape.width).detach() if spec.train else None,
            bias=draw(*rows, shape.length) if bias else None,
            visible=visible,
        )

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        qkv = (self.q, self.k, self.v)
        return qkv if self.bias is None else (*qkv, self.bias)

    def step(self, attend: Attend) -> Step:
        inputs, dout = self.inputs, self.dout
        if dout is None:
            return lambda: (attend(*inputs),)

        def train() -> tuple[Tensor, ...]:
            out = attend(*inputs)
            return (out.detach(), *torch.autograd.grad(out, inputs, dout))

        return train

    def mask(self, rows: slice = slice(None)) -> Tensor:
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
        pairs = 0
        for start in range(0, queries, 1024):
            rows = min(1024, queries - start)
            mask = self.mask(slice(start, start + rows))
            copies = batch * heads * rows * self.k.shape[2] // mask.numel()
            pairs += int(mask.count_nonzero()) * copies
        return 4.0 * width * pairs * (1 if self.dout is None else 3.5)
