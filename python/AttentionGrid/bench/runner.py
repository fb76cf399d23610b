"""Chooses cases, and runs each where it belongs."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from . import families, processes
from .case import BF16, DTYPE_NAMES, FP16, FP32, Case
from .compare import Measurement, Settings, compare, explain

# Bounds on ‖result - reference‖ / ‖reference‖. The 16-bit ones are two units in the last place,
# TF32 has the digits of fp16, and an int8 cache those of bf16.
TOLERANCES = {FP32: 1e-5, BF16: 2.0**-6, FP16: 2.0**-9}


@dataclass(frozen=True)
class Filters:
    """An empty filter lets all cases pass."""

    quick: bool = False
    mechanisms: Collection[str] = ()
    dtypes: Collection[str] = ()
    matches: Collection[str] = ()
    interfaces: Collection[str] = ()

    def check(self, known: Collection[str]) -> None:
        for mechanism in self.mechanisms:
            if mechanism not in known:
                choices = ", ".join(sorted(known))
                raise ValueError(f"no mechanism {mechanism!r} here; choose from {choices}")

    def admit(self, mechanism: str, interface: str) -> bool:
        """What can be told before a case is drawn."""
        named = not self.mechanisms or mechanism in self.mechanisms
        return named and (not self.interfaces or interface in self.interfaces)

    def __call__(self, case: Case) -> bool:
        matched = (all(word in case.name for word in text.split()) for text in self.matches)
        return (
            self.admit(case.mechanism, case.interface)
            and (case.quick or not self.quick)
            and (not self.dtypes or DTYPE_NAMES[case.dtype] in self.dtypes)
            and (not self.matches or any(matched))
        )


def fixed_cases(device: str, seed: int, filters: Filters) -> list[Case]:
    cases = [x for rows in families.find("rows") for x in rows(seed) if x.device == device]
    filters.check({case.mechanism for case in cases})
    return list(filter(filters, cases))


class Row(NamedTuple):
    case: Case
    measurement: Measurement

    @property
    def status(self) -> Literal["failed", "wrong", "ok"]:
        if self.measurement.error is None:
            return "failed"
        like = FP16 if self.case.options.get("precision") == "high" else self.case.dtype
        like = BF16 if self.case.options.get("kv_dtype") == "int8" else like
        return "ok" if self.measurement.error <= TOLERANCES[like] else "wrong"

    def rank(self) -> tuple[bool, bool, float]:
        """The worst is least: failed rows, wrong ones, then by the ratio to the best peer."""
        ratio = self.measurement.ratios.get(self.measurement.best_peer or "", math.inf)
        return self.status != "failed", self.status != "wrong", ratio


def _measure(case: Case, settings: Settings) -> Measurement:
    torch.manual_seed(settings.seed)
    if case.compiled:
        torch.compiler.reset()  # Or it would run eagerly after its eighth shape.
    with processes.threads(1 if case.one_thread else None):
        trial = case.prepare(case, **case.options)
        return trial if isinstance(trial, Measurement) else compare(trial, case, settings)


def run(case: Case, settings: Settings) -> Row:
    """A case that raises becomes a failed row, so that the others still run."""
    start = time.perf_counter()
    try:
        if case.isolated:
            result = processes.in_new_process(_measure, case, settings)
        elif case.avx2 and not processes.runs_avx2():
            settings = replace(settings, without=settings.without | {"onnx"})
            result = processes.held_to_avx2(_measure, case, settings)
        else:
            result = _measure(case, settings)
    except Exception as error:
        result = Measurement(failure=explain(error))
    return Row(case, replace(result, elapsed=time.perf_counter() - start))
