"""Turns a trial into a measurement: checks each contender, then times those that are right."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .case import Case
from .limits import Limit
from .timing import Call, InCpp, Pace, median_ratio, time_in_turn

# A peer may round more coarsely than we do. Past this error it computes something else.
PEER_TOLERANCE = 0.05


@dataclass(frozen=True)
class Settings:
    """How the cases of one run are measured."""

    seed: int = 0
    quick: bool = False
    seconds: float | None = None  # After these a row starts no further round.
    also: frozenset[str] = frozenset()  # Names of peers to add, of those that run on request.
    without: frozenset[str] = frozenset()  # Names of peers to leave out.


@dataclass(frozen=True)
class Peer:
    """Another implementation. `build` may raise: the row then says why the peer is missing."""

    name: str
    build: Callable[[], Call]
    own_threads: bool = False  # It has a thread pool other than torch's.
    checked: bool = True  # False when its result is random, or differs by design.
    on_request: bool = False  # It is slow to start, or seldom the best.


@dataclass(frozen=True)
class Trial:
    """Calls that compute the same thing, and a way to tell how wrong their results are."""

    ours: Call
    peers: Sequence[Peer]
    error: Callable[[Any], float]
    work: float = 0
    limits: Mapping[str, Limit] = field(default_factory=dict)
    unit: Literal["FLOP", "B"] = "FLOP"
    input_bytes: int = 0
    # The names of the contenders that were timed -> more fields of the measurement.
    figures: Callable[[list[str]], dict[str, Any]] = lambda _: {}


@dataclass
class Measurement:
    """Times are per call. Ratios and shares are medians of the values of single rounds."""

    error: float | None = None
    seconds: float | None = None
    rounds: int = 0
    work: float = 0
    unit: str = "FLOP"
    peer_seconds: dict[str, float] = field(default_factory=dict)
    limit_rates: dict[str, float] = field(default_factory=dict)  # In units a second.
    ratios: dict[str, float] = field(default_factory=dict)  # The peer's time over ours.
    shares: dict[str, float] = field(default_factory=dict)  # Our rate over the limit's.
    memory: float | None = None  # Added memory over the size of q, k and v.
    memory_ratios: dict[str, float] = field(default_factory=dict)  # The peer's peak over ours.
    attention_seconds: dict[str, float] = field(default_factory=dict)  # Within a whole model.
    missing: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.
    failure: str | None = None  # Why there are no figures.
    elapsed: float = 0  # The seconds that the whole row took, with its checks.

    @property
    def best_peer(self) -> str | None:
        """Our own kernels under another framework are a yardstick, not a rival."""
        rivals = [name for name in self.ratios if not name.startswith("ours ")]
        return min(rivals, key=self.ratios.__getitem__, default=None)


def explain(error: Exception) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def _ready(peer: Peer, trial: Trial) -> Call:
    call = peer.build()
    result = call()
    if peer.checked and not (error := trial.error(result)) <= PEER_TOLERANCE:
        raise ValueError(f"its result is off by {error:.1e}")
    return call


def compare(trial: Trial, case: Case, settings: Settings) -> Measurement:
    if case.interface == "cpp":
        trial = replace(trial, ours=InCpp(trial.ours))
    measurement = Measurement(error=trial.error(trial.ours()), work=trial.work, unit=trial.unit)

    peers: dict[str, Call] = {}
    for peer in trial.peers:
        if peer.on_request and not (case.swept or peer.name in settings.also):
            continue
        if peer.name.removesuffix(" in fp32") in settings.without:
            measurement.missing[peer.name] = "left out on request"
            continue
        try:
            peers[peer.name] = _ready(peer, trial)
        except Exception as error:
            measurement.missing[peer.name] = explain(error)

    limits = {name: limit.call for name, limit in trial.limits.items()}
    for call in limits.values():
        call()
    own_threads = [peer.name for peer in trial.peers if peer.own_threads]
    own_threads += ["ours"] * (case.interface in ("cpp", "jax"))
    pace = Pace.of(case, settings.quick)
    pace = replace(pace, budget=settings.seconds or pace.budget)
    samples = time_in_turn({**limits, "ours": trial.ours, **peers}, pace, own_threads)

    ours = samples["ours"]
    for name in peers:
        measurement.peer_seconds[name] = statistics.median(samples[name])
        measurement.ratios[name] = median_ratio(samples[name], ours)
    for name, limit in trial.limits.items():
        measurement.limit_rates[name] = limit.work / statistics.median(samples[name])
        measurement.shares[name] = median_ratio(samples[name], ours) * trial.work / limit.work
    measurement.seconds, measurement.rounds = statistics.median(ours), len(ours)
    return replace(measurement, **trial.figures(["ours", *peers]))
