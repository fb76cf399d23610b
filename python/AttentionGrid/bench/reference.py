"""The float64 result for one KV head, drawn at random, of a workload."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from AttentionGrid.bench.workload import Attend, Workload

# (batch, head) -> the [Nq, Nk] factors by which dropout multiplies that head's probabilities.
DropoutFactors = Callable[[int, int], Tensor]

Place = tuple[int | slice | Tensor, ...]

# Scores held at once.
CHUNK_SCORES = {"cpu": 1 << 20, "cuda": 1 << 25}
SAMPLED_ROWS = 128


class Reference:
    """Attention as it is defined, with gradients by autograd, a few rows at a time.

    The gradients of k and v sum over all rows. So when rows are sampled, it clears the workload's
    `dout` in the other rows of its heads.
    """

    def __init__(self, work: Workload, dropout: DropoutFactors | None = None) -> None:
        batch, all_heads, queries, _ = work.q.shape
        _, kv_heads, keys, _ = work.k.shape
        group = all_heads // kv_heads
        b, kv_head = int(torch.randint(batch, ())), int(torch.randint(kv_heads, ()))
        whole = queries * keys <= work.most_scores
        rows = torch.arange(queries) if whole else torch.randperm(queries)[:SAMPLED_ROWS]
        rows = rows.to(work.q.device)

        heads = slice(kv_head * group, (kv_head + 1) * group)
        if work.dout is not None and not whole:
            kept = work.dout[b, heads, rows]
            work.dout[b, heads] = 0
            work.dout[b, heads, rows] = kept
        self._work, self._dropout = work, dropout
        self._in_rows, self._in_keys = (b, heads, rows), (b, kv_head)

    @cached_property
    def _expected(self) -> list[tuple[int, Place, Tensor]]:
        """(position in a step's result, where to look in that tensor, what must be there)"""
        work, dropout, (b, heads, rows) = self._work, self._dropout, self._in_rows
        places: list[Place] = [self._in_rows, self._in_keys, self._in_keys, self._in_rows]
        inputs = [
            tensor.detach()[place].double().requires_grad_(work.dout is not None)
            for tensor, place in zip(work.inputs, places, strict=False)
        ]
        out = torch.stack(
            [
                _head(work, inputs, b, head, rows, dropout(b, head) if dropout else None)
                for head in range(heads.start, heads.stop)
            ]
        )
        expected = [(0, places[0], out)]
        for position, (tensor, place) in enumerate(zip(inputs, places, strict=False), start=1):
            if tensor.grad is not None:
                expected.append((position, place, tensor.grad))
        return expected

    def error(self, result: Sequence[Tensor]) -> float:
        pairs = (
            (result[position][place], expected) for position, place, expected in self._expected
        )
        return worst_error(result, pairs)


def worst_error(result: Sequence[Tensor], pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The largest ‖part - reference‖ / ‖reference‖; infinite if any of `result` is not finite."""
    if not all(tensor.isfinite().all() for tensor in result):
        return math.inf
    return max(distance(part, exact) for part, exact in pairs)


def distance(x: Tensor, exact: Tensor) -> float:
    """‖x - exact‖ / ‖exact‖, or the root mean square of `x` where it should be 0, as the gradient
    of q is with a single key."""
    norm = float(exact.norm())
    return float((x.to(exact) - exact).norm()) / (norm if norm > 1e-10 else math.sqrt(x.numel()))


def error_against(work: Workload, form: Attend) -> Callable[[Sequence[Tensor]], float]:
    """Compares one head, drawn at random, with `form` in float64."""
    head = int(torch.randint(work.q.shape[1], ()))

    def part(x: Tensor) -> Tensor:
        return x.detach()[:1, head : head + 1].double()

    q, k, v = (part(x).requires_grad_(x.requires_grad) for x in work.inputs)
    expected = Workload(q, k, v, None if work.dout is None else part(work.dout)).step(form)()
    return lambda result: worst_error(result, zip(map(part, result), expected, strict=True))


def _head(
    work: Workload, inputs: list[Tensor], b: int, head: int, rows: Tensor, factors: Tensor | None
) -> Tensor:
    """One head's output. In training it also adds to the gradients of `inputs`."""
    q, k, v, *bias = inputs
    member = head % len(q)
    all_keys = torch.arange(len(k), device=k.device)
    step = max(1, CHUNK_SCORES[k.device.type] // len(k))
    pieces = []
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        i = rows[chunk, None]
        keys: Tensor | slice = slice(None)
        hidden = k.new_zeros((), dtype=torch.bool)
        if work.visible is not None:
            visible = work.visible(i.new_tensor(b), i.new_tensor(head), i, all_keys[None])
            keys = all_keys[visible.any(0)]
            hidden = ~visible[:, keys]

        logits = q[member, chunk] @ k[keys].T / math.sqrt(k.shape[1])
        if bias:
            logits = logits + bias[0][member, chunk][:, keys]
        # A finite floor keeps a row that sees nothing free of NaN; the second fill then zeroes it.
        weights = logits.masked_fill(hidden, -1e300).softmax(-1).masked_fill(hidden, 0)
        if factors is not None:
            weights = weights * factors[rows[chunk]][:, keys]
        out = weights @ v[keys]
        if work.dout is not None:
            out.backward(work.dout[b, head, rows[chunk]].double())
        pieces.append(out.detach())
    return torch.cat(pieces)
