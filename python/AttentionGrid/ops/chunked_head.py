"""The losses of a linear head and their gradients, from a few rows of logits at a time.

Each chunk takes three matrix products, as many as a pass over all the logits would. Between the
first and the other two, one C++ pass turns the logits into their losses and, in place, their
gradient.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _native
from .tensors import Items, accumulator_dtype

# Each chunk reads the weight twice and updates its gradient. With this many rows that no longer
# shows beside the products, and with this many logits neither do the calls.
_AMPLE_ROWS = {"cpu": 1024, "cuda": 8192}
_AMPLE_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_LEAST_CHUNKS = 4

# How many weights are converted at a time, or have a product that waits to be added.
_SLAB_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 24}

# The gradient of a logit is a probability, often far below float16's normal range. It is lifted
# until the largest possible one is this, and lowered again after the sums.
_FLOAT16_LIFT = 2.0**14

_MULTIPLIES_BFLOAT16 = "avx512_bf16" in _native.available_isas()


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A processor without instructions for a 16-bit type is many times faster in float32."""
    native = device.type == "cuda" or (dtype is torch.bfloat16 and _MULTIPLIES_BFLOAT16)
    return dtype if native else accumulator_dtype(dtype)


def chunk_rows(rows: int, classes: int, width: int, device: str) -> int:
    """A chunk much smaller than the weight's gradient would cost time and save little."""
    enough = max(width // 2, _AMPLE_LOGITS[device] // classes, 1)
    most = max(enough, min(rows // _LEAST_CHUNKS, _AMPLE_ROWS[device]))
    chunks = max(-(-rows // most), 1)
    return max(-(-rows // chunks), 1)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Adds a @ b to `total`, which may be wider than both. The first term overwrites it."""
    if a.dtype is total.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
        return
    if total.is_cuda:
        term = torch.mm(
            a, b, out_dtype=total.dtype, out=total if first else torch.empty_like(total)
        )
    else:
        term = torch.mm(a, b, out=a.new_empty(total.shape))
    if first:
        total.copy_(term)
    else:
        total.add_(term)


@dataclass
class Head:
    """The logits are hidden @ weight.T + bias, with the products in `dtype`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    ignore_index: int
    dtype: torch.dtype

    def run(self, upstream: Tensor | None, gradients: Items) -> Tensor:
        """Returns the losses [N].

        Args:
            upstream: the gradient of each loss, [N] or [], or None for 1.
            gradients: for hidden, weight and bias, None or a tensor of the accumulator's dtype to
                overwrite.
        """
        ignored = self.targets == self.ignore_index
        if not self.targets.is_cpu:
            # Leaving rows out would make the host wait. Zeros keep a NaN there out of the sums.
            hidden = self.hidden.masked_fill(ignored[:, None], 0)
            return self._in_chunks(hidden, self.targets, upstream, gradients)
        if not ignored.any():
            return self._in_chunks(self.hidden, self.targets, upstream, gradients)

        rows = (~ignored).nonzero()[:, 0]
        grad_hidden, *others = gradients
        part = None if grad_hidden is None else grad_hidden.new_empty(len(rows), self.width)
        if upstream is not None and upstream.ndim:
            upstream = upstream[rows]
        losses = self._in_chunks(self.hidden[rows], self.targets[rows], upstream, (part, *others))
        if grad_hidden is not None:
            grad_hidden.zero_().index_copy_(0, rows, part)
        return losses.new_zeros(len(ignored)).index_copy_(0, rows, losses)

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def _in_chunks(
        self, hidden: Tensor, targets: Tensor, upstream: Tensor | None, gradients: Items
    ) -> Tensor:
        rows, classes = hidden.shape[0], self.weight.shape[0]
        grad_hidden, grad_weight, grad_bias = gradients
        wanted = [x for x in gradients if x is not None]
        losses = hidden.new_empty(rows, dtype=accumulator_dtype(self.dtype))
        if rows == 0:
            for gradient in wanted:
                gradient.zero_()
            return losses
        lift = None
        if wanted and self.dtype is torch.float16:
            upstream = losses.new_ones(()) if upstream is None else upstream
            lift = _FLOAT16_LIFT / upstream.abs().max().clamp(min=2.0**-100)
            upstream = upstream * lift

        step = chunk_rows(rows, classes, self.width, hidden.device.type)
        slabs = self._slabs()
        # A narrower copy is made once. A wider one would be the largest tensor here.
        narrows = self.dtype.itemsize <= self.weight.dtype.itemsize
        weight = self.weight.to(self.dtype) if narrows else self.weight
        bias = None if self.bias is None else self.bias.to(self.dtype)
        # cuBLAS is fastest on rows that start at multiples of 16 bytes.
        buffer = hidden.new_empty(step, -(-classes // 8) * 8, dtype=self.dtype)
        for start in range(0, rows, step):
            chunk, first = slice(start, start + step), start == 0
            x = hidden[chunk].to(self.dtype)
            logits = buffer[: x.shape[0], :classes]
            for slab in slabs:
                w = weight[slab].to(self.dtype).T
                if bias is None:
                    torch.mm(x, w, out=logits[:, slab])
                else:
                    torch.addmm(bias[slab], x, w, out=logits[:, slab])
            scales = upstream[chunk] if upstream is not None and upstream.ndim else upstream
            _native.cross_entropy(
                (logits, targets[chunk], scales),
                (self.ignore_index,),
                (losses[chunk], logits if wanted else None),
            )
            for slab in slabs if wanted else ():
                part = logits[:, slab]
                if grad_hidden is not None:
                    w = weight[slab].to(self.dtype)
                    _add_product(grad_hidden[chunk], part, w, slab.start == 0)
                if grad_weight is not None:
                    _add_product(grad_weight[slab], part.T, x, first)
                if grad_bias is not None:
                    ones = x.new_ones(1, x.shape[0])
                    _add_product(grad_bias[None, slab], ones, part, first)
        if lift is not None:
            for gradient in wanted:
                gradient.div_(lift)
        return losses

    def _slabs(self) -> list[slice]:
        """Runs of classes, which bound the temporaries that a second dtype needs."""
        classes = self.weight.shape[0]
        if self.weight.dtype is self.dtype is accumulator_dtype(self.dtype):
            return [slice(0, classes)]
        step = -(-_SLAB_WEIGHTS[self.weight.device.type] // (8 * max(self.width, 1))) * 8
        return [slice(start, start + step) for start in range(0, classes, step)]
