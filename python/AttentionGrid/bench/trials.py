"""The case and the trial that most families need."""

from collections.abc import Callable, Sequence

import torch

from AttentionGrid.bench import limits
from AttentionGrid.bench.case import Case, Measurement, Peer, Settings, Target, Trial
from AttentionGrid.bench.race import race
from AttentionGrid.bench.reference import DropoutFactors, Reference
from AttentionGrid.bench.timing import Pace
from AttentionGrid.bench.workload import Attend, Spec, Workload


def timed_case(
    mechanism: str,
    spec: Spec,
    prepare: Callable[[Spec], Trial],
    targets: Sequence[Target],
    quick: bool = False,
) -> Case:
    """A row that races the trial which `prepare` makes from `spec`."""

    def measure(settings: Settings) -> Measurement:
        if spec.compiled:
            torch.compiler.reset()  # Or it would run eagerly after its eighth shape.
        return race(prepare(spec), Pace.of(spec.device, settings.quick), settings)

    return Case(mechanism, spec.dtype, str(spec), measure, targets, quick)


def attention_trial(
    work: Workload, attend: Attend, peers: Sequence[Peer], dropout: DropoutFactors | None = None
) -> Trial:
    """A trial whose limit is the machine's arithmetic."""
    return Trial(
        ours=work.step(attend),
        peers=peers,
        error=Reference(work, dropout).error,
        work=work.flops(),
        limits={"peak": limits.arithmetic(work.q.device.type, work.q.dtype)},
    )
