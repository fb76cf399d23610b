"""The losses of a linear head and their gradients, from a few rows of logits at a time.

Each chunk takes three matrix products, as many as a pass over all the logits would. Between the
first and the other two, one C++ pass turns the logits into their losses and, in place, their
gradient. A small head is done in the time of ten PyTorch calls, so each call here counts.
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
    if rows * classes <= _AMPLE_LOGITS[device]:
        return rows
    enough = max(min(width, _AMPLE_ROWS[device]), _AMPLE_LOGITS[device] // classes, 1)
    most = max(enough, min(rows // least_chunks, _AMPLE_ROWS[device]))
    return -(-rows // -(-rows // most))


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Adds a @ b to `total`, which may be wider than both. The first term overwrites it."""
    if a.dtype is total.dtype:
        if first:
            torch.mm(a, b, out=total)
        else:
            total.addmm_(a, b)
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


def _given(items: Items) -> list[Tensor]:
    return [x for x in items if x is not None]


def _cut(items: Items, size: int, step: int) -> Sequence[Items]:
    """Their pieces of `step` rows out of `size`. What is absent or a scalar belongs to each."""
    if size <= step:
        return (items,)
    count = -(-size // step)
    pieces = ([x] * count if x is None or x.ndim == 0 else x.split(step) for x in items)
    return list(zip(*pieces, strict=True))


class Head:
    """The logits are hidden @ weight.T + bias, for inputs that count as `dtype`.

    Args:
        formula: ignore_index, label_smoothing and softcap.
        wanted: the indices of those among hidden, weight and bias that get a gradient.

    Attributes:
        gradients: an item for each of the three, which `run` fills if it is not None.
    """

    def __init__(
        self, tensors: Items, formula: Items, dtype: torch.dtype, wanted: Sequence[int]
    ) -> None:
        self.hidden, self.weight, self.bias, self.targets, self.class_weight = tensors
        self.formula, least_chunks = formula, _LEAST_CHUNKS
        self.device = device_kind(self.hidden)
        self.dtype = self.real = accumulator_dtype(dtype)
        if dtype is not self.real:
            self.dtype = product_dtype(dtype, self.device)
            least_chunks *= self.dtype.itemsize // dtype.itemsize
        # A narrower copy is made once. A wider one would be the largest tensor here.
        if self.dtype is dtype:
            self.weight = cast(self.weight, dtype)
        if self.bias is not None:
            self.bias = cast(self.bias, self.dtype)
        if self.class_weight is not None:
            self.class_weight = cast(self.class_weight, self.real)
        self.kept = self._kept_rows() if self.device == "cpu" else None
        self.rows = (self.targets if self.kept is None else self.kept).numel()
        self.classes, width = self.weight.shape
        self.step = chunk_rows(self.rows, self.classes, width, self.device, least_chunks)
        # The CPU rounds each product to bfloat16, so a single one gains nothing from a wider sum.
        is_rounded = self.dtype is torch.bfloat16 and self.device == "cpu"
        over_rows = self.dtype if is_rounded and self.rows <= self.step else self.real
        # Slabs are runs of classes. They bound the temporaries that a second dtype needs.
        self.slab = self.classes
        if self.weight.dtype is not self.dtype or (over_rows is not self.dtype and 1 in wanted):
            self.slab = -(-_SLAB_WEIGHTS[self.device] // (8 * (width or 1))) * 8
        over_classes = self.dtype if is_rounded and self.classes <= self.slab else self.real
        self.gradients: list[Any] = [None, None, None]
        for index in wanted:
            x, kind = tensors[index], over_rows if index else over_classes
            self.gradients[index] = x.new_empty(size=x.shape, dtype=kind)

    def _kept_rows(self) -> Tensor | None:
        """The indices of the rows that count, or None if all do."""
        rows = self.targets.numel()
        if rows == 0 or self.targets.min().item() > self.formula[0]:
            return None
        kept = self._counts().nonzero(as_tuple=True)[0]
        return kept if kept.numel() < rows else None

    def _counts(self) -> Tensor:
        return self.targets != self.formula[0]

    def share(self) -> Tensor:
        """What each loss counts for in the mean."""
        if self.class_weight is not None:
            # A target out of range is the kernel's to refuse.
            weights = self.class_weight[self.targets.clamp(0, len(self.class_weight) - 1)]
            total = weights.where(self._counts(), 0).sum()
            return total.reciprocal().where(total != 0, 0)
        if self.device == "cpu":
            return self.targets.new_full((), 1 / (self.rows or 1), dtype=self.real)
        return self._counts().count_nonzero().clamp(min=1).to(self.real).reciprocal_()

    def run(self, upstream: Tensor | None) -> Tensor:
        """Returns the losses [N]. `upstream` is the gradient of each, [N] or [], or None for 1."""
        hidden, targets, rows = self.hidden, self.targets, self.kept
        gradients = tuple(self.gradients)
        if self.device == "cuda":
            # Leaving rows out would make the host wait. Zeros keep a NaN there out of the sums.
            hidden = hidden.where(self._counts()[:, None], 0)
        if rows is None:
            return self._lifted(hidden, targets, upstream, gradients)

        grad_hidden, *others = gradients
        part = None if grad_hidden is None else grad_hidden.new_empty(len(rows), hidden.shape[1])
        if upstream is not None and upstream.ndim:
            upstream = upstream[rows]
        hidden, kept_targets = hidden.index_select(0, rows), targets.index_select(0, rows)
        losses = self._lifted(hidden, kept_targets, upstream, (part, *others))
        if grad_hidden is not None:
            grad_hidden.zero_().index_copy_(0, rows, part)
        return losses.new_zeros(targets.numel()).index_copy_(0, rows, losses)

    def _lifted(
        self, hidden: Tensor, targets: Tensor, upstream: Tensor | None, gradients: Items
    ) -> Tensor:
        losses = torch.empty_like(targets, dtype=self.real)
        if self.rows == 0:
            for gradient in _given(gradients):
                gradient.zero_()
        elif self.dtype is torch.float16 and (wanted := _given(gradients)):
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
        classes, step, slab, dtype = self.classes, self.step, self.slab, self.dtype
        grad_hidden, grad_weight, grad_bias = gradients
        trains = not (grad_hidden is None and grad_weight is None and grad_bias is None)
        # cuBLAS is fastest on rows that start at multiples of 16 bytes.
        logits = hidden.new_empty_strided((step, classes), (-(-classes // 8) * 8, 1), dtype=dtype)
        _native.prepare_pages((logits, grad_weight))

        slabs = _cut((self.weight, self.bias, grad_weight, grad_bias), classes, slab)
        chunks = _cut((hidden, targets, upstream, losses, grad_hidden), self.rows, step)

        for chunk, (x, ids, scales, loss, grad_x) in enumerate(chunks):
            x = cast(x, dtype)
            logits = logits if ids.numel() == step else logits[: ids.numel()]
            parts = (logits,) if classes <= slab else logits.split(slab, 1)
            for place, (w, b, _, _) in enumerate(slabs):
                if b is None:
                    torch.mm(x, cast(w, dtype).t(), out=parts[place])
                else:
                    torch.addmm(b, x, cast(w, dtype).t(), out=parts[place])
            results = loss, logits if trains else None
            _cross_entropy((logits, ids, scales, self.class_weight), self.formula, results, (), ())
            for place, (w, _, grad_w, grad_b) in enumerate(slabs if trains else ()):
                part = parts[place]
                if grad_x is not None:
                    _add_product(grad_x, part, cast(w, dtype), place == 0)
                if grad_w is not None:
                    _add_product(grad_w, part.t(), x, chunk == 0)
                if grad_b is not None:
                    _add_product(grad_b[None], x.new_ones(1, x.shape[0]), part, chunk == 0)
