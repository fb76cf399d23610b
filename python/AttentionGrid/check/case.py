"""A call of a kernel beside its formula, and what it must satisfy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from AttentionGrid import reference

# Nothing is more exact than float64, so there the formula's own error is taken to be this.
_FLOAT64_ERROR = 1e-13


def _bits(x: Tensor) -> Tensor:
    return x.flatten().contiguous().view(torch.uint8)


def at_most_half(x: Tensor) -> Tensor:
    """For a result of int16 products, which have the accuracy of float16."""
    return x.half() if x.dtype is torch.float32 else x


@dataclass(frozen=True)
class Case:
    """`function` and `formula` take the `inputs` and the `options` as keywords."""

    name: str
    function: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    trains: bool = True

    def results(
        self, callee: Callable[..., Any], trains: bool, dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        def call(**inputs: Tensor) -> Any:
            return callee(**inputs, **self.options)

        if trains:
            return reference.differentiate(call, self.inputs, dtype)
        inputs = {name: x.to(dtype or x.dtype) for name, x in self.inputs.items()}
        return reference.results_of(call, inputs)

    def verify(self) -> None:
        """Raises AssertionError unless every way to run it is accurate, and repeats agree."""
        exact = self.results(self.formula, self.trains, torch.float64)
        if any(x.dtype == torch.float64 for x in self.inputs.values()):
            plain = {name: x * (1 + _FLOAT64_ERROR) for name, x in exact.items()}
        else:
            plain = self.results(self.formula, self.trains)
        runs = {"inference": self.results(self.function, False)}
        if self.trains:
            runs["training"] = self.results(self.function, True)
        # This mode orders CUDA's atomic sums, and fills each new tensor with NaN. The public
        # switch would import the compiler, which takes longer than most families.
        torch._C._set_deterministic_algorithms(True)
        try:
            runs["deterministic"], *repeats = (
                self.results(self.function, self.trains) for _ in range(3)
            )
        finally:
            torch._C._set_deterministic_algorithms(False)
        for mode, results in runs.items():
            reference.assert_all_accurate(results, plain, exact, f" in {mode} mode")
        for name, first in runs["deterministic"].items():
            if not all(torch.equal(_bits(first), _bits(repeat[name])) for repeat in repeats):
                raise AssertionError(f"{name} differs between repeats")


@dataclass(frozen=True)
class Draw:
    """Random tensors, which are the same on every device."""

    device: str
    dtype: torch.dtype

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device, self.dtype)

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape).to(self.device)

    def flags(self, *shape: int) -> Tensor:
        return self.integers(4, *shape) > 0

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def qkv(
        self, nq: int, nk: int, head_dim: int = 64, batch: int = 2, heads: int = 2
    ) -> dict[str, Tensor]:
        """Two heads share each KV head."""
        k, v = self.normal(2, batch, heads // 2, nk, head_dim)
        return {"q": self.normal(batch, heads, nq, head_dim), "k": k, "v": v}


Family = Callable[[Draw], Iterator[Case]]
