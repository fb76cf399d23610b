"""Random patterns, each beside a dense definition that shares no code with the library."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from AttentionGrid import patterns, reference


@dataclass
class Grid:
    """Each rule returns a pattern and how often it holds each pair, broadcast to [B, H, Nq, Nk]."""

    batch: int
    heads: int
    nq: int
    nk: int
    device: torch.device

    def __post_init__(self):
        self.j = torch.arange(self.nk)
        self.i = torch.arange(self.nq)[:, None] + self.nk - self.nq

    def number(self, low, high):
        return int(torch.randint(low, high + 1, ()))

    def size_or_one(self, size):
        return size if self.number(0, 2) else 1

    def flags(self, *shape, rates=(0.02, 0.5, 0.9)):
        return torch.rand(self.size_or_one(self.batch), *shape) < rates[self.number(0, 2)]

    def ids(self, *shape):
        ids = torch.randint(-1, self.number(1, 5), (self.size_or_one(self.batch), *shape))
        return ids.sort().values if self.number(0, 1) else ids.int() * 1000

    def at_queries(self, x):
        """x[b, i] as [B, 1, Nq, 1]; meaningless where i is negative."""
        return x[:, None, self.i.clamp(min=0)]

    def causal(self):
        return patterns.causal(), self.j <= self.i

    def window(self):
        left, right = self.number(0, 70), self.number(0, 20) * self.number(0, 1)
        return patterns.window(left, right), (self.i - left <= self.j) & (self.j <= self.i + right)

    def prefix(self):
        lengths = torch.randint(0, self.nk + 1, (self.batch,))
        if self.number(0, 1):
            return patterns.prefix(int(lengths[0])), self.j < lengths[0]
        return patterns.prefix(lengths.to(self.device)), self.j < lengths.view(-1, 1, 1, 1)

    def padding(self):
        kept = self.flags(self.nk)
        return patterns.padding(kept.long().to(self.device)), kept[:, None, None]

    def documents(self):
        ids = self.ids(self.nk)
        same = (self.at_queries(ids) == ids[:, None, None]) & (self.i >= 0)
        return patterns.documents(ids.to(self.device)), same

    def packed(self):
        offsets = torch.randint(0, self.nk + 1, (self.number(2, 6),)).sort().values
        starts, ends = offsets[:-1, None, None], offsets[1:, None, None]
        inside = (starts <= self.i) & (self.i < ends) & (starts <= self.j) & (self.j < ends)
        return patterns.packed(offsets.to(self.device)), inside.any(0)

    def ragged(self):
        count, left, right = self.number(2, 6), self.number(0, self.nk), self.number(0, 9)
        nq = self.i.numel()
        q, k = (torch.randint(0, n + 1, (count, 1, 1)).sort(0).values for n in (nq, self.nk))
        row = torch.arange(nq)[:, None]
        distance = self.j - (row + k[1:] - q[1:])
        inside = (q[:-1] <= row) & (row < q[1:]) & (k[:-1] <= self.j) & (self.j < k[1:])
        inside &= (-left <= distance) & (distance <= right)
        q, k = (x.flatten().to(self.device) for x in (q, k))
        return patterns.ragged(q, k, left, right), inside.any(0)

    def intervals(self):
        begin = torch.randint(-9, self.nk + 9, (self.size_or_one(self.batch), 1, self.nq))
        begin = begin.sort().values if self.number(0, 1) else begin
        end = begin + torch.randint(-5, 150, (self.size_or_one(self.heads), self.nq))
        inside = (begin[..., None] <= self.j) & (self.j < end[..., None])
        return patterns.intervals(begin.int().to(self.device), end.to(self.device)), inside

    def global_tokens(self):
        chosen = self.flags(self.nk, rates=(0.02, 0.1, 0.5))
        either = (self.at_queries(chosen) & (self.i >= 0)) | chosen[:, None, None]
        return patterns.global_tokens(chosen.to(self.device)), either

    def buckets(self):
        q, k = (self.ids(self.size_or_one(self.heads), n) for n in (self.nq, self.nk))
        same = q[..., None] == k[:, :, None]
        return patterns.buckets(q.to(self.device), k.to(self.device)), same

    def keep(self):
        q, k = (self.flags(self.size_or_one(self.heads), n) for n in (self.nq, self.nk))
        return patterns.keep(q.to(self.device), k.to(self.device)), q[..., None] & k[:, :, None]

    def dilated(self, branches=1):
        sizes = [self.number(1, 90) for _ in range(branches)]
        rates = [self.number(1, 4) for _ in range(branches)]
        origins = torch.randint(0, 9, (self.batch,)) if self.number(0, 1) else None
        start = 0 if origins is None else origins.view(-1, 1, 1, 1)
        i, j, h = self.i - start, self.j - start, torch.arange(self.heads).view(-1, 1, 1)
        count = sum(
            (i >= 0) & (j >= 0) & (i // w == j // w) & (i % w % r == h % r) & (j % w % r == h % r)
            for w, r in zip(sizes, rates, strict=True)
        )
        origins = None if origins is None else origins.to(self.device)
        return patterns.dilated(sizes, rates, origins=origins), count

    def blocks(self):
        size = [1, 7, 16, 64][self.number(0, 3)]
        count = -(-self.nk // size)
        layout = self.flags(self.size_or_one(self.heads), count, count)
        visible = layout[:, :, self.i.clamp(min=0) // size, self.j // size] & (self.i >= 0)
        return patterns.blocks(layout.to(self.device), size), visible

    def selected(self):
        size = [1, 1, 3, 16, 40][self.number(0, 4)]
        count = -(-self.nk // size)
        shape = (self.size_or_one(self.batch), self.size_or_one(self.heads), self.nq)
        indices = torch.randint(
            -1, count, (*shape, self.number(0, 1 + count // self.number(2, 20)))
        )
        visible = (indices[..., None] == self.j // size).any(-2)
        indices = indices.int() if self.number(0, 1) else indices
        return patterns.selected(indices.to(self.device), size), visible

    def neighborhood(self):
        shape = [self.nk]
        for _ in range(self.number(0, 2)):
            factors = [n for n in range(1, shape[-1] + 1) if shape[-1] % n == 0]
            size = factors[self.number(0, len(factors) - 1)]
            shape[-1:] = [size, shape[-1] // size]
        kernel = [self.number(1, min(size, 9)) for size in shape]
        options = {
            "stride": [self.size_or_one(self.number(1, k)) for k in kernel],
            "dilation": [
                self.number(1, min(n // k, 3)) for n, k in zip(shape, kernel, strict=True)
            ],
            "causal": [self.number(0, 2) == 0 for _ in shape],
        }
        visible = reference.neighborhood_mask(shape, kernel, **options)[self.i[:, 0].clamp(min=0)]
        return patterns.neighborhood(shape, kernel, **options), visible & (self.i >= 0)

    def from_mask(self):
        mask = self.flags(*map(self.size_or_one, (self.heads, self.nq, self.nk)))
        return patterns.from_mask(mask.to(self.device)), mask

    def build(self, expression):
        """An expression is the name of a rule, or a triple (left, "&" or "|", right)."""
        if isinstance(expression, str):
            pattern, count = (
                self.dilated(3) if expression == "branches" else getattr(self, expression)()
            )
        else:
            (a, in_a), (b, in_b) = self.build(expression[0]), self.build(expression[2])
            pattern, count = (a & b, in_a * in_b) if expression[1] == "&" else (a | b, in_a | in_b)
        return pattern, count.long().expand(self.batch, self.heads, self.nq, self.nk).to(
            self.device
        )


RULES = (
    *("causal", "window", "prefix", "padding", "documents", "packed", "global_tokens"),
    *("buckets", "keep", "dilated", "blocks", "from_mask", "intervals", "selected", "neighborhood"),
)
_unbranched = st.recursive(
    st.sampled_from(RULES), lambda x: st.tuples(x, st.sampled_from("&|"), x), max_leaves=4
)
expressions = st.one_of(
    st.tuples(_unbranched, st.sampled_from("&|"), _unbranched),
    st.tuples(st.sampled_from(RULES), st.just("&"), _unbranched),
    st.tuples(st.just("branches"), st.just("&"), _unbranched),
)
