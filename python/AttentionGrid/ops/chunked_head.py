"""The losses of a linear head and their gradients, from a few rows of logits at a time.

Each chunk takes three matrix products, as many as a pass over all the logits would. Between the
first and the other two, one C++ pass turns the logits into their losses and, in place, their
gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..schema import Signature
from .tensors import Items, accumulator_dtype, cast, device_kind

# Each chunk reads the weight twice and updates its gradient. With this many rows that no longer
# shows beside the products, and with this many logits neither do the calls.
_AMPLE_ROWS = {"cpu": 1024, "cuda": 8192}
_AMPLE_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}

# A chunk takes at most this part of what all the logits would in the inputs' dtype.
_LEAST_CHUNKS = 4

# How many weights are converted at a time, or have a product that waits to be added.
_SLAB_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 24}

# The gradient of a logit is a probability, often far below float16's normal range. It is lifted
# until the largest possible one is this, and lowered again after the sums.
_FLOAT16_LIFT = 2.0**14

# PyTorch may have been held to fewer instructions than the processor has.
_MULTIPLIES_BFLOAT16 = (
    "avx512_bf16" in _native.available_isas()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_cross_entropy = Signature("cross_entropy").native.run_into


def product_dtype(dtype: torch.dtype, device: str) -> torch.dtype:
    """A processor without instructions for a 16-bit type is many times faster in float32."""
    native = device == "cuda" or (dtype is torch.bfloat16 and _MULTIPLIES_BFLOAT16)
    return dtype if native else accumulator_dtype(dtype)


def chunk_rows(rows: int, classes: int, width: int, device: str, least_chunks: int) -> int:
    """A chunk smaller than the weight's gradient would cost time and save little."""
    enough = max(min(width, _AMPLE_ROWS[device]), _AMPLE_LOGITS[device] // classes, 1)
    most = max(enough, min(rows // least_chunks, _AMPLE_ROWS[device]))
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


def _cut(x: Tensor | None, step: int, count: int, axis: int = 0) -> Sequence[Any]:
    """`count` pieces. What is absent or a scalar belongs to each."""
    return [x] * count if count == 1 or x is None or x.ndim == 0 else x.split(step, axis)


class Head:
    """The logits are hidden @ weight.T + bias, for inputs that count as `dtype`.

    Args:
        formula: ignore_index, label_smoothing and softcap.
    """

    def __init__(self, tensors: Items, formula: Items, dtype: torch.dtype) -> None:
        hidden, weight, bias, targets, class_weight = tensors
        self.device = device_kind(hidden)
        self.dtype, self.real = product_dtype(dtype, self.device), accumulator_dtype(dtype)
        self.least_chunks = _LEAST_CHUNKS * self.dtype.itemsize // dtype.itemsize
        # A narrower copy is made once. A wider one would be the largest tensor here.
        narrows = self.dtype.itemsize <= weight.dtype.itemsize
        self.weight = cast(weight, self.dtype) if narrows else weight
        self.hidden, self.bias, self.targets = hidden, cast(bias, self.dtype), targets
        self.formula, self.class_weight = formula, cast(class_weight, self.real)
        self.counts = targets != formula[0]
        self.count = self.counts.count_nonzero()

    def new_gradients(self, wanted: Sequence[int]) -> Items:
        """Uninitialised sums for those of hidden, weight and bias whose indices are `wanted`."""
        return tuple(
            x.new_empty(size=x.shape, dtype=self.real) if i in wanted else None
            for i, x in enumerate((self.hidden, self.weight, self.bias))
        )

    def share(self) -> Tensor:
        """What each loss counts for in the mean."""
        if self.class_weight is not None:
            # A target out of range is the kernel's to refuse.
            weights = self.class_weight[self.targets.clamp(0, len(self.class_weight) - 1)]
            total = weights.where(self.counts, 0).sum()
            return total.reciprocal().where(total != 0, 0)
        if self.device == "cpu":
            return self.count.new_full((), 1 / max(int(self.count), 1), dtype=self.real)
        return self.count.clamp(min=1).to(self.real).reciprocal_()

    def run(self, upstream: Tensor | None, gradients: Items) -> Tensor:
        """Returns the losses [N].

        Args:
            upstream: the gradient of each loss, [N] or [], or None for 1.
            gradients: from `new_gradients`; they are overwritten.
        """
        hidden, targets = self.hidden, self.targets
        if self.device == "cuda":
            # Leaving rows out would make the host wait. Zeros keep a NaN there out of the sums.
            return self._lifted(hidden.where(self.counts[:, None], 0), targets, upstream, gradients)
        if int(self.count) == targets.shape[0]:
            return self._lifted(hidden, targets, upstream, gradients)

        rows = self.counts.nonzero()[:, 0]
        grad_hidden, *others = gradients
        part = None if grad_hidden is None else grad_hidden.new_empty(len(rows), hidden.shape[1])
        if upstream is not None and upstream.ndim:
            upstream = upstream[rows]
        losses = self._lifted(hidden[rows], targets[rows], upstream, (part, *others))
        if grad_hidden is not None:
            grad_hidden.zero_().index_copy_(0, rows, part)
        return losses.new_zeros(len(targets)).index_copy_(0, rows, losses)

    def _lifted(
        self, hidden: Tensor, targets: Tensor, upstream: Tensor | None, gradients: Items
    ) -> Tensor:
        wanted = [x for x in gradients if x is not None]
        losses = hidden.new_empty(size=targets.shape, dtype=self.real)
        if targets.shape[0] == 0:
            for gradient in wanted:
                gradient.zero_()
        elif wanted and self.dtype is torch.float16:
            upstream = losses.new_ones(()) if upstream is None else upstream
            largest = upstream.abs().max()
            if self.class_weight is not None:
                largest = largest * self.class_weight.abs().max()
            lift = _FLOAT16_LIFT / largest.clamp(min=2.0**-100)
            self._in_chunks(hidden, targets, upstream * lift, losses, gradients)
            for gradient in wanted:
                gradient.div_(lift)
        else:
            self._in_chunks(hidden, targets, upstream, losses, gradients)
        return losses

    def _in_chunks(
        self,
        hidden: Tensor,
        targets: Tensor,
        upstream: Tensor | None,
        losses: Tensor,
        gradients: Items,
    ) -> None:
        rows, (classes, width), dtype = hidden.shape[0], self.weight.shape, self.dtype
        grad_hidden, grad_weight, grad_bias = gradients
        trains = not (grad_hidden is None and grad_weight is None and grad_bias is None)
        step = chunk_rows(rows, classes, width, self.device, self.least_chunks)
        # cuBLAS is fastest on rows that start at multiples of 16 bytes.
        stride = -(-classes // 8) * 8
        logits = hidden.new_empty(size=(step, stride), dtype=dtype)
        _native.prepare_pages((logits, grad_weight))
        logits = logits if stride == classes else logits[:, :classes]

        # Slabs are runs of classes. They bound the temporaries that a second dtype needs.
        slab = classes
        if not (self.weight.dtype is dtype is self.real):
            slab = -(-_SLAB_WEIGHTS[self.device] // (8 * max(width, 1))) * 8
        slabs, chunks = -(-classes // slab), -(-rows // step)
        by_slab = [_cut(x, slab, slabs) for x in (self.weight, self.bias, grad_weight, grad_bias)]
        by_chunk = [_cut(x, step, chunks) for x in (hidden, targets, upstream, losses, grad_hidden)]

        for chunk, (x, ids, scales, loss, grad_x) in enumerate(zip(*by_chunk, strict=True)):
            x = cast(x, dtype)
            logits = logits if x.shape[0] == step else logits[: x.shape[0]]
            parts = list(zip(_cut(logits, slab, slabs, 1), *by_slab, strict=True))
            for part, w, b, _, _ in parts:
                if b is None:
                    torch.mm(x, cast(w, dtype).t(), out=part)
                else:
                    torch.addmm(b, x, cast(w, dtype).t(), out=part)
            results = loss, logits if trains else None
            _cross_entropy((logits, ids, scales, self.class_weight), self.formula, results, (), ())
            for place, (part, w, _, grad_w, grad_b) in enumerate(parts):
                if grad_x is not None:
                    _add_product(grad_x, part, cast(w, dtype), place == 0)
                if grad_w is not None:
                    _add_product(grad_w, part.t(), x, chunk == 0)
                if grad_b is not None:
                    _add_product(grad_b[None], x.new_ones(1, x.shape[0]), part, chunk == 0)
