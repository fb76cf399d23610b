"""Turns a trial into a measurement: checks each contender, then times those that are right."""

import statistics
from dataclasses import replace

from AttentionGrid.bench.case import Call, Measurement, Peer, Settings, Trial
from AttentionGrid.bench.timing import InCpp, Pace, median_ratio, time_in_turn

# A peer may round more coarsely than we do. Past this error it computes something else.
PEER_TOLERANCE = 0.05


def explain(error: Exception) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def _ready(peer: Peer, trial: Trial) -> Call:
    call = peer.build()
    result = call()
    if peer.checked and not (error := trial.error(result)) <= PEER_TOLERANCE:
        raise ValueError(f"its result is off by {error:.1e}")
    return call


def race(trial: Trial, pace: Pace, settings: Settings) -> Measurement:
    if settings.sweep:
        pace = replace(pace, turn=pace.turn / 4, budget=0.4, most_rounds=9)
    if settings.cpp:
        trial = replace(trial, ours=InCpp(trial.ours, warm=trial.unit != "B"))
    measurement = Measurement(error=trial.error(trial.ours()), work=trial.work, unit=trial.unit)

    peers: dict[str, Call] = {}
    for peer in trial.peers:
        if peer.on_request and not (settings.sweep or peer.name in settings.also):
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
    own_threads += ["ours"] * (settings.cpp or trial.own_threads)
    samples = time_in_turn({**limits, "ours": trial.ours, **peers}, pace, own_threads)

    ours = samples["ours"]
    measurement.seconds = statistics.median(ours)
    measurement.rounds = len(ours)
    for name in peers:
        measurement.peer_seconds[name] = statistics.median(samples[name])
        measurement.ratios[name] = median_ratio(samples[name], ours)
    for name, limit in trial.limits.items():
        measurement.limit_rates[name] = limit.work / statistics.median(samples[name])
        measurement.shares[name] = median_ratio(samples[name], ours) * trial.work / limit.work
    return measurement
