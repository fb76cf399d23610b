"""An expression over visibility rules, and ways to look at it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils import _pytree

from .. import _native

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KINDS = {name: code for code, name in enumerate(_native.PATTERN_KINDS)}
_SIGNS = {"both": "&", "either": "|", "branches": "+"}
_LONGEST_PLOT = 8192
_PLOT_PIXELS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """Which keys each query sees. It refers to its tensors and does not copy them."""

    codes: tuple[int, ...]
    """Four for each node, in postfix order: its kind, two numbers and how many tensors it takes."""
    tensors: tuple[Tensor, ...]
    """Each has a leading batch axis, and then a head axis if it has more than two."""

    def __and__(self, other: "Pattern") -> "Pattern":
        return join(self, other, "both") if isinstance(other, Pattern) else NotImplemented

    def __or__(self, other: "Pattern") -> "Pattern":
        return join(self, other, "either") if isinstance(other, Pattern) else NotImplemented

    def __repr__(self) -> str:
        stack: list[str] = []
        tensors = iter(self.tensors)
        for start in range(0, len(self.codes), 4):
            code, *numbers, count = self.codes[start : start + 4]
            kind = _native.PATTERN_KINDS[code]
            if kind in _SIGNS:
                stack[-2:] = [f"({stack[-2]} {_SIGNS[kind]} {stack[-1]})"]
                continue
            used = {"window": 2, "ragged": 2, "dilated": 2, "blocks": 1, "prefix": 1 - count}
            shapes = [list(next(tensors).shape) for _ in range(count)]
            stack.append(f"{kind}({', '.join(map(str, shapes + numbers[: used.get(kind, 0)]))})")
        return " ".join(stack)

    def to_dense(
        self, nq: int, nk: int, heads: int = 1, *, device: torch.device | str | None = None
    ) -> Tensor:
        """Whether each pair is visible: booleans that broadcast to [B, H, nq, nk].

        `heads` matters to `dilated` alone, and `device` to a pattern without tensors.
        """
        from ..ops.dense import to_dense

        shape = (*self._extents("to_dense", nq, nk, heads), nq, nk)
        return to_dense(self, shape, self.tensors[0].device if self.tensors else device)

    def density(self, nq: int, nk: int, heads: int = 1) -> float:
        """The share of all pairs that are visible, counted without listing them."""
        tensors = tuple(x.cpu() for x in self.tensors)
        return _native.density(
            tensors, (self.codes, nq, nk, *self._extents("density", nq, nk, heads))
        )

    def plot(
        self, nq: int, nk: int, *, batch: int = 0, head: int = 0, ax: "Axes | None" = None
    ) -> "Axes":
        """Draws the visible pairs of one sequence and head, on `ax` or on a new figure."""
        from matplotlib import pyplot

        if not (0 < nq <= _LONGEST_PLOT and 0 < nk <= _LONGEST_PLOT):
            raise ValueError(
                f"plot: nq and nk must be between 1 and {_LONGEST_PLOT}, got {nq} and {nk}"
            )
        sequence = Pattern(self.codes, tuple(x[[batch]] if len(x) > 1 else x for x in self.tensors))
        has_heads = any(x.ndim > 2 and x.shape[1] > 1 for x in self.tensors)
        visible = sequence.to_dense(nq, nk, 1 if has_heads else head + 1)[0, head]
        pixels = (min(nq, _PLOT_PIXELS), min(nk, _PLOT_PIXELS))
        shades = torch.nn.functional.adaptive_avg_pool2d(visible[None].float(), pixels)[0].cpu()

        ax = pyplot.subplots(figsize=(4, 4), layout="constrained")[1] if ax is None else ax
        extent = (-0.5, nk - 0.5, nq - 0.5, -0.5)
        ax.imshow(shades.numpy(), cmap="Blues", vmin=0, vmax=1, extent=extent)
        ax.set(xlabel="key", ylabel="query")
        return ax

    def _extents(self, caller: str, nq: int, nk: int, heads: int) -> tuple[int, int]:
        """B and H. C++ refuses a tensor that does not fit them."""
        if min(nq, nk, heads) < 0:
            raise ValueError(
                f"{caller}: nq, nk and heads must not be negative, got {nq}, {nk} and {heads}"
            )
        batch = 1
        for x in self.tensors:
            batch = x.shape[0] if batch == 1 else batch
            heads = x.shape[1] if heads == 1 and x.ndim > 2 else heads
        return batch, heads


def rule(kind: str, *tensors: Tensor, numbers: tuple[int, int] = (0, 0)) -> Pattern:
    return Pattern((_KINDS[kind], *numbers, len(tensors)), tensors)


def join(a: Pattern, b: Pattern, kind: str) -> Pattern:
    return Pattern(a.codes + b.codes + rule(kind).codes, a.tensors + b.tensors)


# So that vmap and export find the tensors in a pattern that is passed as an argument.
_pytree.register_pytree_node(
    Pattern,
    lambda pattern: (list(pattern.tensors), list(pattern.codes)),
    lambda tensors, codes: Pattern(tuple(codes), tuple(tensors)),
    serialized_type_name="AttentionGrid.Pattern",
    flatten_with_keys_fn=lambda pattern: (
        [(_pytree.SequenceKey(index), x) for index, x in enumerate(pattern.tensors)],
        list(pattern.codes),
    ),
)
