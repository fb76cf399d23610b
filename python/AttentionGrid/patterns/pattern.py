"""An expression over visibility rules, and ways to look at it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _native
from .frameworks import AnyArray, framework_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")

_KINDS = {name: code for code, name in enumerate(_native.PATTERN_KINDS)}
_SIGNS = {"both": "&", "either": "|", "branches": "+"}
# As in C++, which would refuse more only once the nodes were joined or the pairs allocated.
_MOST_NODES = 4096
_LONGEST = 2**30 - 1024
_LONGEST_PLOT = 8192
_PLOT_PIXELS = 1024


@dataclass(eq=False, repr=False)
class Pattern:
    """Says which keys each query sees.

    The functions of `AttentionGrid.patterns` make patterns. `a & b` shows the pairs that both show,
    and `a | b` those that either does. A pattern refers to its tensors and does not copy them. It
    is a pytree for both PyTorch and JAX.

    Args:
        codes: Four integers for each node, in postfix order: its kind, two numbers and how many
            tensors it takes. A node of the kind "numbers" only holds two more numbers for the next
            one.
        tensors: The tensors of its rules. Each has a leading batch axis, and then a head axis if it
            has more than two.

    Examples:
        >>> ag.patterns.window(128) | ag.patterns.prefix(4)
        (window(128, 0) | prefix(4))
    """

    codes: tuple[int, ...]
    tensors: tuple[Any, ...]

    def __and__(self, other: "Pattern") -> "Pattern":
        return join(self, other, "both") if isinstance(other, Pattern) else NotImplemented

    def __or__(self, other: "Pattern") -> "Pattern":
        return join(self, other, "either") if isinstance(other, Pattern) else NotImplemented

    def __repr__(self) -> str:
        return fold(self, _describe, lambda a, b, kind: f"({a} {_SIGNS[kind]} {b})")

    def to_dense(self, nq: int, nk: int, heads: int = 1, *, device: Any = None) -> Any:
        """Lists whether each pair is visible.

        Args:
            nq: The number of queries.
            nk: The number of keys.
            heads: The number of heads, which matters to `dilated` alone.
            device: The device of the result. By default it is that of the pattern's tensors.

        Returns:
            Booleans that broadcast to `[B, H, nq, nk]`. They are a JAX array if the pattern holds
            one, or if the program uses `AttentionGrid.jax` and has not imported PyTorch.
        """
        shape = (*self._extents("to_dense", nq, nk, heads), nq, nk)
        return framework_for(self.tensors).to_dense(self, shape, device)

    def density(self, nq: int, nk: int, heads: int = 1) -> float:
        """Counts the visible pairs without listing them.

        Args:
            nq: The number of queries.
            nk: The number of keys.
            heads: The number of heads, which matters to `dilated` alone.

        Returns:
            Their share of all pairs.
        """
        sizes = (nq, nk, *self._extents("density", nq, nk, heads))
        return framework_for(self.tensors).density(self, sizes)

    def plot(
        self, nq: int, nk: int, *, batch: int = 0, head: int = 0, ax: "Axes | None" = None
    ) -> "Axes":
        """Draws the visible pairs of one sequence and head. It needs the `plots` extra.

        Args:
            nq: The number of queries, up to 8,192.
            nk: The number of keys, up to 8,192.
            batch: The index of the sequence.
            head: The index of the head.
            ax: The matplotlib axes to draw on. By default it makes a new figure.

        Returns:
            The axes that it drew on.
        """
        from matplotlib import pyplot

        if not (0 < nq <= _LONGEST_PLOT and 0 < nk <= _LONGEST_PLOT):
            raise ValueError(
                f"plot: nq and nk must be between 1 and {_LONGEST_PLOT}, got {nq} and {nk}"
            )
        sequences, heads = self._extents("plot", nq, nk, 1)
        for name, index, size in (("batch", batch, sequences), ("head", head, heads)):
            # An axis of size 1 serves every index. JAX would clamp one that is out of range.
            lowest, end = (0, _LONGEST) if size == 1 else (-size, size)
            if not lowest <= whole_number(f"plot: {name}", index) < end:
                raise IndexError(f"plot: {name} must be from {lowest} to {end - 1}, got {index}")
        tensors = tuple(x[batch][None] if len(x) > 1 else x for x in self.tensors)
        dense = Pattern(self.codes, tensors).to_dense(nq, nk, 1 if heads > 1 else head + 1)
        visible = dense[0, head]
        shades = _shrink(_shrink(framework_for(tensors).to_numpy(visible)).T).T

        ax = pyplot.subplots(figsize=(4, 4), layout="constrained")[1] if ax is None else ax
        extent = (-0.5, nk - 0.5, nq - 0.5, -0.5)
        ax.imshow(shades, cmap="Blues", vmin=0, vmax=1, extent=extent)
        ax.set(xlabel="key", ylabel="query")
        return ax

    def _extents(self, caller: str, nq: int, nk: int, heads: int) -> tuple[int, int]:
        """B and H. C++ refuses a tensor that does not fit them."""
        for name, size in (("nq", nq), ("nk", nk), ("heads", heads)):
            if not 0 <= whole_number(f"{caller}: {name}", size) <= _LONGEST:
                raise ValueError(f"{caller}: {name} must be between 0 and {_LONGEST}, got {size}")
        batch = 1
        for x in self.tensors:
            batch = x.shape[0] if batch == 1 else batch
            heads = x.shape[1] if heads == 1 and x.ndim > 2 else heads
        return batch, heads


def _shrink(image: Any) -> Any:
    """The means of runs of rows, so many that they fit the plot."""
    import numpy as np

    runs = np.array_split(image, min(len(image), _PLOT_PIXELS))
    return np.stack([run.mean(0) for run in runs])


def whole_number(name: str, x: Any) -> Any:
    """An integer of any type, also a symbolic one."""
    if not isinstance(x, int) and not (hasattr(x, "__index__") and getattr(x, "ndim", 0) == 0):
        raise TypeError(f"{name} must be an integer, got {x!r}")
    return x


def rule(kind: str, *tensors: AnyArray, numbers: tuple[int, int] = (0, 0)) -> Pattern:
    return Pattern((_KINDS[kind], numbers[0], numbers[1], len(tensors)), tensors)


def fold(pattern: Pattern, of_rule: Callable[..., T], joined: Callable[[T, T, str], T]) -> T:
    """Evaluates it with `of_rule(kind, numbers, tensors)`, and `joined(a, b, operator)`."""
    stack: list[T] = []
    tensors = iter(pattern.tensors)
    more: tuple[int, ...] = ()
    for start in range(0, len(pattern.codes), 4):
        code, first, second, count = pattern.codes[start : start + 4]
        kind = _native.PATTERN_KINDS[code]
        if kind in _SIGNS:
            stack[-2:] = [joined(stack[-2], stack[-1], kind)]
        elif kind == "numbers":
            more += (first, second)
        else:
            own = tuple(next(tensors) for _ in range(count))
            stack.append(of_rule(kind, more or (first, second), own))
            more = ()
    return stack[0]


def kinds_of(pattern: Pattern) -> set[str]:
    """The kinds of its rules."""
    return fold(pattern, lambda kind, *_: {kind}, lambda a, b, _: a | b)


def _describe(kind: str, numbers: tuple[int, ...], tensors: tuple[Any, ...]) -> str:
    if kind == "neighborhood":
        shape, kernel, stride, dilation, causal = (list(numbers[i::6]) for i in range(5))
        return f"{kind}({shape}, {kernel}, {stride=}, {dilation=}, {causal=})"
    used = {"window": 2, "ragged": 2, "dilated": 2, "blocks": 1, "selected": 1}
    used["prefix"] = 1 - len(tensors)
    shown = [*(list(x.shape) for x in tensors), *numbers[: used.get(kind, 0)]]
    return f"{kind}({', '.join(map(str, shown))})"


def join(a: Pattern, b: Pattern, kind: str) -> Pattern:
    codes = a.codes + b.codes + (_KINDS[kind], 0, 0, 0)
    if len(codes) > 4 * _MOST_NODES:
        raise ValueError(
            f"Pattern: a pattern must have at most {_MOST_NODES} nodes (rules and operators), "
            f"got {len(codes) // 4}"
        )
    return Pattern(codes, a.tensors + b.tensors)
