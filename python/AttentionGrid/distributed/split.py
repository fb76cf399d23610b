"""Which tokens of a sequence each rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

Layout: TypeAlias = Literal["zigzag", "contiguous"]


def check_layout(op: str, layout: Layout) -> None:
    if layout not in get_args(Layout):
        raise ValueError(f"{op}: layout must be 'zigzag' or 'contiguous', got {layout!r}")


@dataclass(frozen=True)
class Split:
    """A sequence cut into chunks as `torch.tensor_split` cuts it.

    In a zigzag, rank r of R holds chunks r and 2R - 1 - r. An early chunk goes with a late one, so
    all ranks see the same number of keys under a causal rule.
    """

    length: int
    ranks: int
    layout: Layout

    @classmethod
    def of_shards(cls, op: str, lengths: Sequence[int], layout: Layout) -> "Split":
        split = cls(sum(lengths), len(lengths), layout)
        expected = [split.shard_length(rank) for rank in range(split.ranks)]
        if list(lengths) != expected:
            raise ValueError(
                f"{op}: the ranks must hold the {layout} shards of one sequence, which for "
                f"{split.length} tokens have lengths {expected}, got {list(lengths)}"
            )
        return split

    def chunks(self, rank: int) -> list[range]:
        """The positions that `rank` holds, in the order of its shard."""
        indices = [rank, 2 * self.ranks - 1 - rank] if self.layout == "zigzag" else [rank]
        size, longer = divmod(self.length, self.ranks * len(indices))
        return [
            range(i * size + min(i, longer), (i + 1) * size + min(i + 1, longer)) for i in indices
        ]

    def shard_length(self, rank: int) -> int:
        return sum(map(len, self.chunks(rank)))

    def rows(self, rank: int, tokens: range) -> slice:
        """Where some tokens of one chunk lie in the shard of `rank`."""
        first, *others = self.chunks(rank)
        late = others and tokens.start >= others[0].start
        offset = others[0].start - len(first) if late else first.start
        return slice(tokens.start - offset, tokens.stop - offset)

    def cut(self, x: Tensor, dim: int, rank: int) -> Tensor:
        """A copy of the shard of `rank`."""
        return torch.cat([x.narrow(dim, c.start, len(c)) for c in self.chunks(rank)], dim)

    def join(self, shards: Sequence[Tensor], dim: int) -> Tensor:
        """The whole sequence, from shards that may be padded at their ends."""
        chunks = {
            chunk.start: shard.narrow(dim, self.rows(rank, chunk).start, len(chunk))
            for rank, shard in enumerate(shards)
            for chunk in self.chunks(rank)
            if chunk
        }
        return torch.cat([chunks[start] for start in sorted(chunks)] or [shards[0]], dim)
