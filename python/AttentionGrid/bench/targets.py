"""The kinds of goal that a row can have."""

import os
from dataclasses import dataclass

import torch

from AttentionGrid.bench.case import Measurement


def _with_value(goal: str, value: float | None, style: str) -> str:
    return goal if value is None else f"{goal} ({value:{style}})"


@dataclass(frozen=True)
class Speedup:
    """`factor` times as fast as `peer`, or as the best peer when none is named.

    Running at the share `ceiling` of the machine's peak also meets it: physics ends there.
    """

    factor: float
    peer: str | None = None
    ceiling: float | None = None

    def _ratio(self, measurement: Measurement) -> float | None:
        return measurement.ratios.get(self.peer or measurement.best_peer or "")

    def describe(self, measurement: Measurement) -> str:
        goal = f"{self.factor:g}x {self.peer or 'best'}"
        return _with_value(goal, self._ratio(measurement), ".2f")

    def met(self, measurement: Measurement) -> bool | None:
        if self.ceiling is not None and measurement.shares.get("peak", 0) >= self.ceiling:
            return True
        ratio = self._ratio(measurement)
        return None if ratio is None else ratio >= self.factor


@dataclass(frozen=True)
class KeepsUp(Speedup):
    """No more than 5% behind the best peer, which every case of the sweep must be."""

    factor: float = 0.95


@dataclass(frozen=True)
class Share:
    """At least `fraction` of the rate of one of the trial's limits."""

    fraction: float
    limit: str = "peak"

    def describe(self, measurement: Measurement) -> str:
        goal = f"{self.fraction:.0%} {self.limit}"
        return _with_value(goal, measurement.shares.get(self.limit), ".0%")

    def met(self, measurement: Measurement) -> bool | None:
        share = measurement.shares.get(self.limit)
        return None if share is None else share >= self.fraction


@dataclass(frozen=True)
class MemoryUnder:
    """Adds less memory than `factor` times the size of q, k and v."""

    factor: float

    def describe(self, measurement: Measurement) -> str:
        return _with_value(f"memory < {self.factor:g}x qkv", measurement.memory, ".2f")

    def met(self, measurement: Measurement) -> bool | None:
        return None if measurement.memory is None else measurement.memory < self.factor


@dataclass(frozen=True)
class AttentionSpeedup:
    """A whole model spends `factor` times as long in the attention of `peer` as in ours."""

    factor: float
    peer: str

    def _ratio(self, measurement: Measurement) -> float | None:
        seconds = measurement.attention_seconds
        return seconds[self.peer] / seconds["ours"] if self.peer in seconds else None

    def describe(self, measurement: Measurement) -> str:
        goal = f"{self.factor:g}x {self.peer} in attention"
        return _with_value(goal, self._ratio(measurement), ".2f")

    def met(self, measurement: Measurement) -> bool | None:
        ratio = self._ratio(measurement)
        return None if ratio is None else ratio >= self.factor


def cpu_ceiling(train: bool) -> float:
    """The share of the measured peak past which a CPU kernel has little left to gain."""
    return 0.75 if train else 0.85


def cpu_speedup(factor: float, peer: str | None, train: bool) -> Speedup:
    return Speedup(factor, peer, cpu_ceiling(train))


def on_hopper() -> bool:
    """Whether the GPU runs the Hopper kernels, which have higher targets than the portable ones."""
    chosen = os.environ.get("ATTENTIONGRID_CUDA") == "hopper"
    return chosen and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
