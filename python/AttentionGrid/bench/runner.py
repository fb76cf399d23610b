"""Finds the cases, runs them one by one and judges them."""

import importlib
import pkgutil
import random
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

import torch

from AttentionGrid.bench import families
from AttentionGrid.bench.case import DTYPE_NAMES, TOLERANCES, Case, Measurement, Settings
from AttentionGrid.bench.race import explain


class Verdict(IntEnum):
    """From worst to best."""

    FAILED = 0  # It raised.
    WRONG = 1  # Its error is past the tolerance.
    MISSED = 2
    UNKNOWN = 3  # A target needs a peer that is missing.
    MET = 4


@dataclass(frozen=True)
class Row:
    case: Case
    measurement: Measurement
    failure: str | None = None

    @property
    def verdict(self) -> Verdict:
        error = self.measurement.error
        if error is None:
            return Verdict.FAILED
        if not error <= TOLERANCES[self.case.dtype]:
            return Verdict.WRONG
        outcomes = [target.met(self.measurement) for target in self.case.targets]
        if False in outcomes:
            return Verdict.MISSED
        return Verdict.UNKNOWN if None in outcomes else Verdict.MET


def all_cases(device: str, seed: int) -> list[Case]:
    """The cases of every family. A family's random shapes depend on the seed alone."""
    cases: list[Case] = []
    for module in pkgutil.iter_modules(families.__path__):
        family = importlib.import_module(f"{families.__name__}.{module.name}")
        cases += family.cases(device, random.Random(f"{seed} {module.name}"))
    return cases


def select(
    cases: list[Case],
    quick: bool = False,
    mechanisms: Collection[str] = (),
    dtypes: Collection[str] = (),
    matches: Collection[str] = (),
) -> list[Case]:
    """The cases that pass every filter. An empty filter lets all pass."""
    known = sorted({case.mechanism for case in cases})
    for mechanism in mechanisms:
        if mechanism not in known:
            raise ValueError(f"no mechanism {mechanism!r} here; choose from {', '.join(known)}")

    def has_words(case: Case, match: str) -> bool:
        return all(word in case.name for word in match.split())

    return [
        case
        for case in cases
        if (case.quick or not quick)
        and (not mechanisms or case.mechanism in mechanisms)
        and (not dtypes or DTYPE_NAMES[case.dtype] in dtypes)
        and (not matches or any(has_words(case, match) for match in matches))
    ]


def run(case: Case, settings: Settings) -> Row:
    """Measures a case. One that raises becomes a failed row, so that the others still run."""
    try:
        torch.manual_seed(settings.seed)
        return Row(case, case.measure(settings))
    except Exception as error:
        return Row(case, Measurement(), explain(error))


def worst_first(rows: list[Row]) -> list[Row]:
    """By verdict, then by the ratio to the best peer."""

    def key(row: Row) -> tuple[Verdict, float]:
        return row.verdict, min(row.measurement.ratios.values(), default=float("inf"))

    return sorted(rows, key=key)
