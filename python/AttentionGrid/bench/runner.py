"""Finds the cases, runs them one by one and judges them."""

import importlib
import pkgutil
import random
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from types import ModuleType

import torch

from AttentionGrid.bench import families
from AttentionGrid.bench.case import DTYPE_NAMES, TOLERANCES, Case, Measurement, Settings
from AttentionGrid.bench.race import explain
from AttentionGrid.bench.targets import KeepsUp


class Verdict(IntEnum):
    """From worst to best."""

    FAILED = 0  # It raised.
    WRONG = 1  # Its error is past the tolerance.
    BEHIND = 2  # A case of the sweep that is more than 5% behind its best peer.
    MISSED = 3
    UNKNOWN = 4  # A target needs a peer that is missing.
    MET = 5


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
            first_miss = self.case.targets[outcomes.index(False)]
            return Verdict.BEHIND if isinstance(first_miss, KeepsUp) else Verdict.MISSED
        return Verdict.UNKNOWN if None in outcomes else Verdict.MET


def all_families() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    return [importlib.import_module(f"{families.__name__}.{name}") for name in names]


def all_cases(device: str, seed: int) -> list[Case]:
    """The cases of every family. A family's random shapes depend on the seed alone."""
    cases: list[Case] = []
    for family in all_families():
        if hasattr(family, "cases"):
            name = family.__name__.rpartition(".")[2]
            cases += family.cases(device, random.Random(f"{seed} {name}"))
    return cases


def check_mechanisms(mechanisms: Collection[str], known: Collection[str]) -> None:
    for mechanism in mechanisms:
        if mechanism not in known:
            choices = ", ".join(sorted(known))
            raise ValueError(f"no mechanism {mechanism!r} here; choose from {choices}")


def select(
    cases: list[Case],
    quick: bool = False,
    mechanisms: Collection[str] = (),
    dtypes: Collection[str] = (),
    matches: Collection[str] = (),
) -> list[Case]:
    """The cases that pass every filter. An empty filter lets all pass."""
    check_mechanisms(mechanisms, {case.mechanism for case in cases})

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


def worst_first(rows: list[Row], by_ratio: bool = False) -> list[Row]:
    """By verdict, then by the ratio to the best peer. With `by_ratio`, only the verdicts of failed
    and wrong rows count."""

    def key(row: Row) -> tuple[Verdict, float]:
        verdict = min(row.verdict, Verdict.BEHIND) if by_ratio else row.verdict
        return verdict, row.measurement.ratios.get(row.measurement.best_peer or "", float("inf"))

    return sorted(rows, key=key)
