"""The choice of the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checks import check_count
from ..layers.checks import refusal
from ..ops.tensors import accumulator_dtype


@dataclass(frozen=True)
class Sampler:
    """Divides the logits by `temperature`, keeps the `top_k` best, and of those the fewest best
    whose probabilities add up to `top_p`. A temperature of 0 takes the best."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        if self.temperature is None or not 0 <= self.temperature < torch.inf:
            raise refusal(
                "generate", "temperature", self.temperature, "a finite value of 0 or more"
            )
        if self.top_k is not None:
            check_count("generate", "top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"generate: top_p is {self.top_p}; expected a value in (0, 1]")

    def __call__(self, logits: Tensor) -> Tensor:
        """[B, 1] from [B, tokens]."""
        logits = logits.to(accumulator_dtype(logits.dtype))
        if self.temperature < torch.finfo(logits.dtype).tiny:
            return logits.argmax(1, keepdim=True)
        tokens = None
        if self.top_k is not None or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # With the maximum at 0, a small temperature cannot overflow.
        weights = ((logits - logits.amax(1, keepdim=True)) / self.temperature).softmax(1)
        if self.top_p is not None:
            weights = weights.where(weights.cumsum(1) - weights <= self.top_p, 0)
        choice = weights.multinomial(1, generator=self.generator)
        return choice if tokens is None else tokens.gather(1, choice)
