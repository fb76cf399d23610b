"""Runs a schedule, forward and backward, with each transfer beside the work before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.autograd import first_derivative_only
from ..ops.fake import empty_like
from ..ops.tensors import accumulator_dtype, as_stored
from ..schema import Items, Signature
from .ranks import Ranks, Transfer
from .schedule import Block, Message, Schedule, Step, Visibility
from .split import Split

Pair = Sequence[Tensor]
"""Keys and values, or their gradients."""

_ACCUMULATE = Signature("attention_accumulate").called("ring_attention")


def _room_for_sums(x: Tensor, width: int | None = None) -> Tensor:
    shape = x.shape if width is None else (*x.shape[:-1], width)
    return empty_like(x, shape, accumulator_dtype(x.dtype))


def _take(tensors: Sequence[Tensor], rows: slice) -> tuple[Tensor, ...]:
    return tuple(x[:, :, rows] for x in tensors)


def _room(messages: list[Message], like: Pair) -> list[Tensor]:
    """An uninitialised pair for each message, one after another."""
    return [x.new_empty(*x.shape[:2], len(keys), x.shape[3]) for keys, _ in messages for x in like]


def _unpack(messages: list[Message], tensors: Sequence[Tensor]) -> Iterator[tuple[Block, Pair]]:
    """Each block, and its rows of the pair of its message."""
    for index, (keys, blocks) in enumerate(messages):
        for block in blocks:
            rows = slice(block.keys.start - keys.start, block.keys.stop - keys.start)
            yield block, _take(tensors[2 * index : 2 * index + 2], rows)


@dataclass
class Ring:
    """One call of `ring_attention` on one rank."""

    ranks: Ranks
    call: int
    split: Split
    visibility: Visibility
    scale: float | None
    softcap: float | None
    dropout: float
    seed: Tensor | None

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.split, self.ranks.rank, self.visibility)

    def forward(self, q: Tensor, kv: Pair, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the maximum and sum of each row."""
        out = _room_for_sums(q, kv[1].shape[3])
        stats = out.new_empty(*q.shape[:3], 2)
        # The sinks count once in each row.
        silent = None if sinks is None else torch.full_like(sinks, -torch.inf)

        def add(block: Block, pair: Pair) -> None:
            rows, sums, row_stats = _take((q, out, stats), self._rows(block.queries))
            inputs = self._inputs(block, rows, pair, sinks if block.is_diagonal else silent)
            _ACCUMULATE.native.run_into(*inputs, (sums, None, row_stats), (), ())

        def visit(step: Step, arrived: Sequence[Tensor]) -> None:
            for block, pair in _unpack(step.incoming, arrived):
                add(block, pair)

        first = self._fetch(0, kv)
        for block in self.schedule.diagonal + self.schedule.crossing:
            add(block, _take(kv, self._rows(block.keys)))
        self._circle(first, kv, visit)
        return out.to(q.dtype), stats

    def backward(
        self, q: Tensor, kv: Pair, sinks: Tensor | None, out: Tensor, stats: Tensor, dout: Tensor
    ) -> Items:
        """The gradients of q, k, v and sinks. Those of a message go straight back to its owner."""
        first = self._fetch(0, kv)
        dq, *dkv = map(_room_for_sums, (q, *kv))
        dsinks = None if sinks is None else torch.zeros_like(sinks)
        returning: list[tuple[Step, Transfer]] = []

        def add(block: Block, pair: Pair, sums: Pair) -> None:
            rows, outs, row_stats, upstream, row_sums = _take(
                (q, out, stats, dout, dq), self._rows(block.queries)
            )
            term = None if sinks is None else torch.zeros_like(sinks)
            _ACCUMULATE.native.run_into(
                *self._inputs(block, rows, pair, sinks),
                (outs, None, row_stats),
                (upstream,),
                _ACCUMULATE.bind(q=row_sums, k=sums[0], v=sums[1], sinks=term)[0],
            )
            if dsinks is not None and term is not None:
                dsinks.add_(term)

        def add_own(blocks: list[Block]) -> None:
            for block in blocks:
                rows = self._rows(block.keys)
                add(block, _take(kv, rows), _take(dkv, rows))

        def add_returned() -> None:
            while returning:
                step, transfer = returning.pop()
                for total, term in zip(
                    self._pack(step.outgoing, dkv), transfer.wait(), strict=True
                ):
                    total += term

        def visit(step: Step, arrived: Sequence[Tensor]) -> None:
            sums = [torch.zeros_like(x, dtype=dq.dtype) for x in arrived]
            for (block, pair), (_, pair_sums) in zip(
                _unpack(step.incoming, arrived), _unpack(step.incoming, sums), strict=True
            ):
                add(block, pair, pair_sums)
            add_returned()
            room = _room(step.outgoing, dkv)
            returning.append((step, self.ranks.exchange(step.source, sums, step.target, room)))

        # The work on this rank's own keys hides the first transfer and the last.
        add_own(self.schedule.diagonal)
        self._circle(first, kv, visit)
        add_own(self.schedule.crossing)
        add_returned()
        return *(x.to(q.dtype) for x in (dq, *dkv)), dsinks

    def _circle(
        self, transfer: Transfer, kv: Pair, visit: Callable[[Step, Sequence[Tensor]], None]
    ) -> None:
        for index, step in enumerate(self.schedule.steps):
            arrived = transfer.wait()
            transfer = self._fetch(index + 1, kv)
            visit(step, arrived)

    def _fetch(self, index: int, kv: Pair) -> Transfer:
        if index == len(self.schedule.steps):
            return Transfer([], (), ())
        step = self.schedule.steps[index]
        leaving = [x.contiguous() for x in self._pack(step.outgoing, kv)]
        return self.ranks.exchange(step.target, leaving, step.source, _room(step.incoming, kv))

    def _pack(self, messages: list[Message], pair: Pair) -> list[Tensor]:
        return [x for keys, _ in messages for x in _take(pair, self._rows(keys))]

    def _rows(self, tokens: range) -> slice:
        return self.split.rows(self.ranks.rank, tokens)

    def _inputs(
        self, block: Block, q: Tensor, kv: Pair, sinks: Tensor | None
    ) -> tuple[Items, Items]:
        """The tensors and options of `attention_accumulate`."""
        # Dropout counts rows from the corner of a block, so each block has a seed of its own.
        corner = block.queries.start * self.split.length + block.keys.start
        seed = None if self.seed is None else self.seed + corner
        tensors = {"q": q, "k": kv[0], "v": kv[1], "sinks": sinks, "seed": seed}
        scores = {"scale": self.scale, "softcap": self.softcap, "dropout": self.dropout}
        visibility = {"pattern": self.visibility.pattern(block), "top_left": True}
        return _ACCUMULATE.bind(**tensors, **scores, **visibility, first=block.is_diagonal)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        with ring.ranks.committed():
            out, stats = ring.forward(q, (k, v), sinks)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, stats)
        return out

    @staticmethod
    @first_derivative_only("ring_attention")
    def backward(ctx: Any, saved: tuple[Any, ...], dout: Tensor) -> Items:
        q, k, v, sinks, out, stats = saved
        ring = ctx.ring
        ring.ranks.agree_on_backward(ring.call)
        with ring.ranks.committed():
            dout = as_stored(ring.ranks.op, "the gradient of out", dout)
            return None, *ring.backward(q, (k, v), sinks, out, stats, dout)
