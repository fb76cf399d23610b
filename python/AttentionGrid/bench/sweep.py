"""`attentiongrid bench --sweep`: the numbered sequence of random cases that a seed stands for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from random import Random

from AttentionGrid import available_isas

from . import families
from .case import DTYPES, Case
from .runner import Filters
from .sampler import BUDGET, CaseSampler, Swept

# A mechanism through one interface.
Source = tuple[Swept, str]

# How often a mechanism is drawn through each interface that it has.
INTERFACES = {
    "function": 1,
    "cpp": 0.3,
    "layer": 0.4,
    "compiled": 0.06,
    "jax": 1,
    "transformers": 1,
    "swap": 1,
    "enable": 1,
}
DTYPE_WEIGHTS = {"fp32": 3, "bf16": 2, "fp16": 1}
ONE_THREAD_SHARE, AVX2_SHARE = 0.25, 0.12

# Filters that let none of this many cases in a row pass are taken to let none pass at all.
PATIENCE = 50_000


@cache
def sources() -> list[Source]:
    swept = [each for listed in families.find("SWEPT") for each in listed]
    return [(each, interface) for each in swept for interface in each.interfaces]


def draw(source: Source, seed: int, number: int) -> Case:
    """It depends on no other source, so a name outlives the addition of a family."""
    swept, interface = source
    rng = Random(f"{seed} {number} {swept.mechanism} {interface}")
    (dtype,) = rng.choices(swept.dtypes, [DTYPE_WEIGHTS[name] for name in swept.dtypes])
    train = rng.random() < swept.train_share
    # XLA fixes its threads when it starts.
    one_thread = rng.random() < ONE_THREAD_SHARE and interface != "jax"
    avx2 = rng.random() < AVX2_SHARE and "avx2" in available_isas()
    case = Case(swept.mechanism, swept.prepare, DTYPES[dtype], train=train)
    case = replace(case, number=number, interface=interface, one_thread=one_thread, avx2=avx2)
    case = replace(case, quick=not case.compiled)
    return swept.draw(CaseSampler(rng, case, BUDGET / 2 if one_thread else BUDGET))


def _source(seed: int, number: int) -> Source:
    weights = [swept.weight * INTERFACES[interface] for swept, interface in sources()]
    return Random(f"{seed} {number}").choices(sources(), weights)[0]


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


def cases(seed: int, count: int, filters: Filters) -> list[Case]:
    """The first `count` cases that pass the filters. They keep their numbers."""
    filters.check({swept.mechanism for swept, _ in sources()})

    def passing() -> Iterator[Case]:
        number = last = 0
        while (number := number + 1) <= last + PATIENCE:
            swept, interface = source = _source(seed, number)
            if not filters.admit(swept.mechanism, interface):
                continue
            if filters(case := draw(source, seed, number)):
                last = number
                yield case

    return list(islice(passing(), count))
