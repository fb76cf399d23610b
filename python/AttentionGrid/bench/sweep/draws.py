"""The numbered sequence of random cases that a seed stands for."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from random import Random

from AttentionGrid import available_isas
from AttentionGrid.bench import runner
from AttentionGrid.bench.case import DTYPES, Case, Measurement, Settings
from AttentionGrid.bench.dice import BUDGET, Dice, Swept
from AttentionGrid.bench.sweep import machine
from AttentionGrid.bench.targets import KeepsUp

# How often a mechanism is drawn through each interface that it has.
INTERFACES = {
    "function": 1,
    "cpp": 0.3,
    "layer": 0.4,
    "compiled": 0.06,
    "jax": 1,
    "transformers": 1,
}
DTYPE_WEIGHTS = {"fp32": 3, "bf16": 2, "fp16": 1}
ONE_THREAD_SHARE, AVX2_SHARE = 0.25, 0.12

# Filters that let none of this many cases in a row pass are taken to let none pass at all.
PATIENCE = 50_000


@dataclass(frozen=True)
class Source:
    """A mechanism through one interface."""

    swept: Swept
    interface: str

    @property
    def weight(self) -> float:
        return self.swept.weight * INTERFACES[self.interface]


@cache
def sources() -> list[Source]:
    swept = [each for family in runner.all_families() for each in getattr(family, "SWEPT", ())]
    return [Source(each, interface) for each in swept for interface in each.interfaces]


def draw(source: Source, seed: int, number: int) -> Case:
    """It depends on no other source, so a name outlives the addition of a family."""
    swept, interface = source.swept, source.interface
    rng = Random(f"{seed} {number} {swept.mechanism} {interface}")
    (dtype,) = rng.choices(swept.dtypes, [DTYPE_WEIGHTS[name] for name in swept.dtypes])
    train = rng.random() < swept.train_share
    # XLA fixes its threads when it starts.
    one_thread = rng.random() < ONE_THREAD_SHARE and interface != "jax"
    avx2 = rng.random() < AVX2_SHARE and "avx2" in available_isas()
    budget = BUDGET / 2 if one_thread else BUDGET
    case = swept.draw(Dice(rng, swept.mechanism, interface, DTYPES[dtype], train, budget))

    def measure(settings: Settings) -> Measurement:
        settings = replace(settings, sweep=True, cpp=interface == "cpp")
        if avx2 and not machine.runs_avx2():
            return machine.held_to_avx2(partial(_measure_named, drawn.name, seed), settings)
        with machine.threads(1 if one_thread else None):
            return case.measure(settings)

    words = [case.detail, *["1-thread"] * one_thread, *["avx2"] * avx2, interface, f"#{number}"]
    # The families' targets are for eager calls.
    targets = [KeepsUp(), *(() if interface == "compiled" else case.targets)]
    quick = case.quick and interface != "compiled"
    drawn = Case(case.mechanism, case.dtype, " ".join(words), measure, targets, quick)
    return drawn


def _measure_named(name: str, seed: int, settings: Settings) -> Measurement:
    return find(name, seed).measure(settings)


def _source(seed: int, number: int) -> Source:
    return Random(f"{seed} {number}").choices(sources(), [each.weight for each in sources()])[0]


def find(name: str, seed: int) -> Case:
    """The case with this number, or with this whole name."""
    name = " ".join(name.split())
    if alone := re.fullmatch(r"#?([0-9]{1,18})", name):
        return draw(_source(seed, int(alone[1])), seed, int(alone[1]))
    if ending := re.search(r" #([0-9]{1,18})$", name):
        for source in sources():
            if (case := draw(source, seed, int(ending[1]))).name == name:
                return case
    raise ValueError(
        f"seed {seed} has no case {name!r}; expected its number, or its whole name up to the number"
    )


def cases(
    seed: int,
    count: int,
    quick: bool = False,
    mechanisms: Collection[str] = (),
    dtypes: Collection[str] = (),
    matches: Collection[str] = (),
    interfaces: Collection[str] = (),
) -> list[Case]:
    """The first `count` cases that pass the filters. They keep their numbers."""
    runner.check_mechanisms(mechanisms, {source.swept.mechanism for source in sources()})

    def passing() -> Iterator[Case]:
        number = last = 0
        while (number := number + 1) <= last + PATIENCE:
            source = _source(seed, number)
            if mechanisms and source.swept.mechanism not in mechanisms:
                continue
            if interfaces and source.interface not in interfaces:
                continue
            for case in runner.select([draw(source, seed, number)], quick, (), dtypes, matches):
                last = number
                yield case

    return list(islice(passing(), count))
