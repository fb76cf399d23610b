"""One step of AFT: ours, plain PyTorch's, and a float64 check of a part of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from AttentionGrid import aft, aft_conv
from AttentionGrid.bench.case import Peer
from AttentionGrid.bench.peers import aft as plain
from AttentionGrid.bench.reference import distance
from AttentionGrid.bench.workload import Attend, Step, in_fp32

# The reference covers the weights of a few queries among this many first tokens.
CHECKED_TOKENS = 4096


@dataclass(frozen=True)
class AftSpec:
    form: Literal["simple", "local", "full", "conv"]
    shape: tuple[int, ...]  # [B, T, C] or [B, Y, X, C].
    causal: bool = False
    size: int = 0  # The window s, or the size of a kernel.
    heads: int = 0
    dtype: torch.dtype = torch.float32
    train: bool = True

    def __str__(self) -> str:
        batch, *tokens, channels = self.shape
        words = [
            "train" if self.train else "forward",
            f"B{batch}",
            f"T{'x'.join(map(str, tokens))}",
            f"C{channels}",
        ]
        words += {"local": [f"s{self.size}"], "conv": [f"H{self.heads}", f"k{self.size}"]}.get(
            self.form, []
        )
        return " ".join(words + ["causal"] * self.causal)

    @property
    def weights(self) -> tuple[int, ...] | None:
        length = self.shape[1]
        return {
            "local": (length, 2 * self.size - 1),
            "full": (length, length),
            "conv": (self.heads, *[self.size] * (len(self.shape) - 2)),
        }.get(self.form)

    @property
    def dense(self) -> bool:
        """Whether the formula with a T x T matrix is a peer."""
        return self.form == "full" or (self.form == "local" and self.shape[1] <= 4096)

    def flops(self) -> float:
        """Two multiply-adds for each channel of each pair that has a weight; six in training."""
        taps = prod(self.weights[1:]) if self.weights else 1
        pairs = prod(self.shape) * ((taps + 1) / 2 if self.causal else taps)
        return pairs * (12.0 if self.train else 4.0)


def train_step(function: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor) -> Step:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def train() -> tuple[Tensor, ...]:
        out = function(*leaves)
        return (out.detach(), *torch.autograd.grad(out, leaves, dout))

    return train


class AftWorkload:
    def __init__(self, spec: AftSpec, device: str) -> None:
        self.spec = spec
        keys = (*spec.shape[:-1], spec.heads or spec.shape[-1])
        shapes = [spec.shape, keys, spec.shape, *([spec.weights] if spec.weights else [])]
        self.inputs = [torch.randn(shape, dtype=spec.dtype, device=device) for shape in shapes]
        self.dout = torch.randn(spec.shape, dtype=spec.dtype, device=device)

    def ours(self) -> Step:
        name = "band" if self.spec.form == "local" else "bias"

        def call(q: Tensor, k: Tensor, v: Tensor, w: Tensor | None = None) -> Tensor:
            return aft(q, k, v, causal=self.spec.causal, **{name: w})

        return self._step(aft_conv if self.spec.form == "conv" else call, self.inputs, self.dout)

    def peers(self) -> list[Peer]:
        """The banded form of AFT-local loses to the dense formula unless the band is narrow."""
        peers = [Peer("pytorch", self.peer)]
        if self.spec.form == "local" and self.spec.dense:
            peers.append(Peer("banded", self._plain, on_request=True))
        return peers

    def peer(self) -> Step:
        """The dense formula gets its best layout, [T, B, C], and a T x T matrix that is ready."""
        if not self.spec.dense:
            return self._plain()
        *qkv, dout = (x.transpose(0, 1).contiguous() for x in (*self.inputs[:3], self.dout))
        w = self._dense_rows(self.inputs[3], torch.arange(len(dout), device=dout.device), len(dout))
        step = self._step(self._widened(plain.dense), [*qkv, w], dout)
        return lambda: tuple(x.transpose(0, 1) for x in step()[:4])

    def error(self, result: Sequence[Tensor]) -> float:
        return max(
            distance(result[position][place], expected)
            for position, place, expected in self._expected
            if position < len(result)
        )

    def _step(self, form: Attend, inputs: Sequence[Tensor], dout: Tensor) -> Step:
        return train_step(form, inputs, dout) if self.spec.train else lambda: (form(*inputs),)

    def _widened(self, form: Attend) -> Attend:
        """Sums over a sequence are far off in 16 bits."""
        return in_fp32(form) if self.spec.dtype.itemsize == 2 else form

    def _plain(self) -> Step:
        return self._step(self._widened(self._formula), self.inputs, self.dout)

    def _dense_rows(self, w: Tensor, rows: Tensor, length: int) -> Tensor:
        """[len(rows), length] from those rows of a band or a bias."""
        offsets = torch.arange(length, device=w.device) - rows[:, None]
        if self.spec.form == "local":
            w = pad(w, (1, 1)).gather(1, (offsets + self.spec.size).clamp(0, 2 * self.spec.size))
        return w.masked_fill(offsets > 0, -torch.inf) if self.spec.causal else w

    def _formula(self, *inputs: Tensor) -> Tensor:
        if self.spec.form == "full":
            q, k, v = (x.transpose(0, 1).contiguous() for x in inputs[:3])
            w = self._dense_rows(inputs[3], torch.arange(len(q), device=q.device), len(q))
            return plain.dense(q, k, v, w).transpose(0, 1)
        if self.spec.form == "conv":
            return plain.conv(*inputs)
        form: Callable[..., Tensor] = plain.local if self.spec.form == "local" else plain.simple
        return form(*inputs, self.spec.causal)

    @cached_property
    def _expected(self) -> list[tuple[int, Any, Tensor]]:
        """All of the first head or channel, and the weights' gradient for it or for a few rows."""
        spec, (q, k, v, *weights) = self.spec, self.inputs
        channels = (..., slice(spec.shape[-1] // spec.heads if spec.heads else 1))
        places: list[Any] = [channels, channels, (..., slice(1)), channels]
        inputs = [q[channels], k[..., :1], v[channels], *weights]
        if spec.form == "conv":
            inputs[3] = inputs[3][:1]
            places.append(slice(1))
        free, fixed = [x.double() for x in inputs[: len(places) - 1]], inputs[len(places) - 1 :]
        constants = [x.double() for x in fixed]
        dout = self.dout[channels].double()
        results = self._step(lambda *x: self._formula(*x, *constants), free, dout)()
        expected = list(zip(range(5), places, results, strict=False))
        return [*expected, self._weight_rows()] if fixed and spec.train else expected

    def _weight_rows(self) -> tuple[int, Any, Tensor]:
        length = min(self.spec.shape[1], CHECKED_TOKENS) if self.spec.causal else self.spec.shape[1]
        rows = torch.randint(length, (16,), device=self.dout.device)
        q, k, v, dout = (
            x[:, :length].transpose(0, 1).double() for x in (*self.inputs[:3], self.dout)
        )
        attend = partial(plain.dense, q[rows].contiguous(), k, v)
        w = self.inputs[3][rows].double()
        step = train_step(lambda x: attend(self._dense_rows(x, rows, length)), [w], dout[rows])
        return 4, rows, step()[1]
