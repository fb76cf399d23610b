"""Which keys travel between which ranks, and which queries attend to them there."""

from dataclasses import dataclass
from itertools import permutations, starmap
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .. import patterns
from ..patterns import Pattern
from .split import Split

# A chunk of keys travels in several messages, so that little memory is in transit. Each message
# costs its readers one more merge, and must be long enough to hide that.
MOST_MESSAGES = 4
SHORTEST_MESSAGE = 1024


class Block(NamedTuple):
    """A block of scores: positions of queries from one chunk, and of keys from one chunk."""

    queries: range
    keys: range

    @property
    def is_diagonal(self) -> bool:
        return self.queries == self.keys


class Message(NamedTuple):
    """Keys that travel together, and their blocks of scores on the rank that reads them."""

    keys: range
    blocks: list[Block]


class Step(NamedTuple):
    """This rank receives keys from `source`, while its own go to `target`."""

    source: int
    incoming: list[Message]
    target: int
    outgoing: list[Message]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _columns(tokens: range) -> tuple[slice, slice]:
    return slice(None), slice(tokens.start, tokens.stop)


def _trim(tokens: range, needed: np.ndarray) -> range:
    """From the first to the last of `tokens` that some sequence of the batch needs."""
    found = np.flatnonzero(needed.any(0))
    return tokens[found[0] : found[-1] + 1] if found.size else range(0)


def _between(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (ids >= others.min(1, keepdims=True)) & (ids <= others.max(1, keepdims=True))


@dataclass(frozen=True)
class Visibility:
    """Query i sees key j if i - left <= j <= i + right, their ids are equal and the key is kept.

    The tensors are [B or 1, N], for the whole sequence.
    """

    left: int
    right: int
    ids: Tensor | None
    key_mask: Tensor | None

    def pattern(self, block: Block) -> Pattern:
        """The rule within a block, where query row i sits at key i."""
        queries, keys = map(_columns, block)
        lead = block.queries.start - block.keys.start
        pattern = patterns.window(self.left - lead, self.right + lead)
        if self.ids is not None:
            pattern &= patterns.buckets(self.ids[queries][:, None], self.ids[keys][:, None])
        if self.key_mask is not None:
            pattern &= patterns.padding(self.key_mask[keys])
        return pattern


class Schedule:
    """The work of one rank. Sender and receiver derive the same messages from the same facts.

    At shift s, rank r reads from rank r - s directly. No rank passes on the keys of another, so
    keys that a rank does not need never reach it.
    """

    def __init__(self, split: Split, rank: int, visibility: Visibility) -> None:
        self._split, self._visibility = split, visibility
        self._ids, self._key_mask = (
            None if x is None else x.cpu().numpy() for x in (visibility.ids, visibility.key_mask)
        )
        longest = len(split.chunks(0)[0])
        count = min(max(longest // SHORTEST_MESSAGE, 1), MOST_MESSAGES)
        size = -(-longest // count)

        chunks = split.chunks(rank)
        self.diagonal = [Block(chunk, chunk) for chunk in chunks if chunk]
        """Each chunk with itself. These cover every token of the shard once, so they go first
        and overwrite the sums that the others add to."""
        self.crossing = list(filter(all, starmap(self._visible, permutations(chunks, 2))))
        """The other blocks within the shard."""
        self.steps = []
        for shift in range(1, split.ranks):
            source, target = (rank - shift) % split.ranks, (rank + shift) % split.ranks
            incoming, outgoing = self._messages(rank, source), self._messages(target, rank)
            for index in range(count):
                part = slice(index * size, (index + 1) * size)
                self.steps.append(
                    Step(source, self._cut(incoming, part), target, self._cut(outgoing, part))
                )

    def _messages(self, reader: int, owner: int) -> list[Message]:
        messages = []
        for keys in self._split.chunks(owner):
            candidates = (self._visible(queries, keys) for queries in self._split.chunks(reader))
            if blocks := list(filter(all, candidates)):
                first = min(block.keys.start for block in blocks)
                end = max(block.keys.stop for block in blocks)
                messages.append(Message(range(first, end), blocks))
        return messages

    def _cut(self, messages: list[Message], part: slice) -> list[Message]:
        parts = []
        for keys, blocks in messages:
            candidates = (self._in_window(m.queries, _overlap(m.keys, keys[part])) for m in blocks)
            if left_over := list(filter(all, candidates)):
                parts.append(Message(keys[part], left_over))
        return parts

    def _in_window(self, queries: range, keys: range) -> Block:
        left, right = self._visibility.left, self._visibility.right
        keys = _overlap(keys, range(queries.start - left, queries.stop + right))
        return Block(_overlap(queries, range(keys.start - right, keys.stop + left)), keys)

    def _visible(self, queries: range, keys: range) -> Block:
        """Drops the tokens at both ends that take no part, which may be all of them."""
        queries, keys = self._in_window(queries, keys)
        if self._key_mask is not None and keys:
            keys = _trim(keys, self._key_mask[_columns(keys)])
        if self._ids is not None and queries and keys:
            query_ids, key_ids = self._ids[_columns(queries)], self._ids[_columns(keys)]
            queries = _trim(queries, _between(query_ids, key_ids))
            keys = _trim(keys, _between(key_ids, query_ids))
        return Block(queries, keys)
