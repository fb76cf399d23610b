"""What a family needs to draw a random case of the sweep that fits the work budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Any

from .case import DTYPES, Case, Layout, Shape

LONGEST = 1 << 16

# Operations of one call of the slowest peer on all threads, and elements of one input.
BUDGET = 12e9
MOST_ELEMENTS = 1 << 22

# A score's softmax takes about as long as this many operations of a product.
SOFTMAX_COST = 60

# Without 16-bit arithmetic, PyTorch's 16-bit kernels are this much slower, forward and in training.
HALF_COST = (1.5, 6)

# The interfaces in which nothing but the op is timed.
BARE = ("function", "cpp")

STRIDED: tuple[Layout, ...] = ("token-major", "fused")


@dataclass(frozen=True)
class CaseSampler:
    """A case with the choices that are common to all families, and the means to make the others."""

    rng: Random
    case: Case
    budget: float

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def size(self, least: int, most: int) -> int:
        """Even in the logarithm. A third are powers of two, and a third lie next to one."""
        drawn = self.rng.uniform(math.log2(least), math.log2(most))
        power = 1 << round(drawn)
        size = self.rng.choice((round(2**drawn), power, power + self.rng.choice((-1, 1))))
        return min(max(size, least), most)

    def length(self, least: int = 1, most: int = LONGEST) -> int:
        """The longer of two sizes, since time is spent on long sequences."""
        return max(self.size(least, most), self.size(least, most))

    def head_dim(self) -> int:
        if self.chance(0.3):
            return self.rng.randint(1, 160)
        return self.rng.choice((16, 32, 64, 64, 64, 80, 96, 128, 128, 256))

    def fits(self, operations: float) -> bool:
        """Whether a peer whose forward pass in fp32 takes `operations` stays within the budget."""
        slowdown = HALF_COST[self.case.train] if self.case.dtype.itemsize == 2 else 1
        return operations * slowdown * (3.5 if self.case.train else 1) <= self.budget

    def shape(
        self, least: int = 1, most: int = LONGEST, grouped: bool = False, most_queries: int = 0
    ) -> Shape:
        """Of any size. One in five has a single head, which all threads must share.

        `most_queries` is for cross attention.
        """
        length, head_dim = self.length(least, most), self.head_dim()
        batch, heads, kv_heads = 1, 1, None
        if not self.chance(0.2):
            batch, heads = self.size(1, 16), self.size(2, 32)
            if grouped and self.chance(0.4):
                group = self.rng.choice((2, 3, 4, 7, 8))
                kv_heads = -(-heads // group)
                heads = kv_heads * group
        queries = self.size(2, most_queries) if self.case.mechanism == "cross" else None
        return Shape(batch, heads, length, head_dim, kv_heads, queries)

    def cache(self, queries: int = 1) -> Shape:
        """Of a step of decoding."""
        group, kv_heads = self.rng.choice((1, 1, 2, 3, 4, 4, 7, 8, 16)), self.size(1, 8)
        length, batch = self.length(1 if queries == 1 else 512), self.size(1, 8)
        return Shape(batch, group * kv_heads, length, self.head_dim(), kv_heads, queries)

    def kv_dtype(self, case: Case) -> str:
        fits = case.shape.head_dim % 8 == 0 and case.layout != "transposed"
        return "int8" if fits and self.chance(0.35) else ""

    def fit(
        self,
        draw: Callable[[], Shape],
        keys: Callable[[Shape], float] = lambda shape: shape.length,
        heads_by: int = 1,
        layouts: Sequence[Layout] = STRIDED,
        most_elements: int = MOST_ELEMENTS,
    ) -> Case:
        """With the first shape from `draw` that fits the budget, if need be with fewer heads.

        Args:
            keys: for how many keys the slowest peer computes a score for each query.
            heads_by: the number of heads is a multiple of this.
        """

        def fits(s: Shape, slack: float) -> bool:
            elements = max(math.prod(s.q), math.prod(s.kv))
            operations = math.prod(s.q[:3]) * keys(s) * (4 * s.head_dim + SOFTMAX_COST)
            return elements <= most_elements and self.fits(operations / slack)

        def candidates() -> Iterator[tuple[Shape, float]]:
            """The budget widens with each draw, as the family's other choices may leave no fit."""
            for draws in count():
                shape: Shape | None = draw()
                while shape is not None:
                    shape = replace(shape, heads=-(-shape.heads // heads_by) * heads_by)
                    yield shape, 1.01**draws
                    shape = _halved(shape, heads_by)

        shape = next(each for each, slack in candidates() if fits(each, slack))
        layout = self.rng.choice(layouts) if layouts and self.chance(0.35) else "contiguous"
        return replace(self.case, shape=shape, layout=layout)

    def fit_layer(self, draw: Callable[[], Shape], heads_by: int = 1) -> Case:
        """A whole layer runs in float64 too, and PyTorch's 16-bit projections can be far slower."""
        slowdown = 4 if self.case.dtype.itemsize > 2 else 24

        def keys(shape: Shape) -> float:
            projected = shape.length / shape.q[2] if self.case.mechanism == "cross" else 1
            return 4 * shape.length + slowdown * projected * shape.d_model

        return self.fit(draw, keys, heads_by, layouts=())


def _halved(shape: Shape, heads_by: int) -> Shape | None:
    """With about half of the sequences, or else of the heads; None when it has the fewest."""
    if shape.batch > 1:
        return replace(shape, batch=shape.batch // 2)
    if shape.kv_heads and shape.kv_heads > 1:
        half = shape.kv_heads // 2
        return replace(shape, heads=shape.heads // shape.kv_heads * half, kv_heads=half)
    if not shape.kv_heads and shape.heads > heads_by:
        return replace(shape, heads=shape.heads // 2)
    return None


@dataclass(frozen=True)
class Swept:
    """A mechanism that the sweep covers.

    `draw` completes the sampler's case. It allocates nothing, and clears `Case.quick` if a
    contender must compile.
    """

    mechanism: str
    prepare: Callable[..., Any]
    draw: Callable[[CaseSampler], Case]
    interfaces: Sequence[str] = (*BARE, "compiled")
    weight: float = 1
    train_share: float = 0.5
    dtypes: Sequence[str] = tuple(DTYPES)
