"""What a row of the benchmark is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

Call = Callable[[], Any]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Bounds on ‖result - reference‖ / ‖reference‖. The 16-bit ones are two units in the last place.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}


@dataclass(frozen=True)
class Settings:
    """How the cases of one run are measured."""

    seed: int = 0
    quick: bool = False
    also: frozenset[str] = frozenset()  # Names of peers to add, of those that run on request.
    without: frozenset[str] = frozenset()  # Names of peers to leave out.
    sweep: bool = False  # A short race, against the peers that run on request too.
    cpp: bool = False  # Times our ops inside C++, on the library's own threads.


@dataclass(frozen=True)
class Peer:
    """Another implementation. `build` may raise: the row then says why the peer is missing."""

    name: str
    build: Callable[[], Call]
    own_threads: bool = False  # It has a thread pool other than torch's.
    checked: bool = True  # False when its result is random.
    on_request: bool = False  # No target needs it, and it is slow to start.


@dataclass(frozen=True)
class Limit:
    """A call that does `work` operations or bytes as fast as they can be done."""

    call: Call
    work: float


@dataclass(frozen=True)
class Trial:
    """Calls that compute the same thing, and a way to tell how wrong their results are."""

    ours: Call
    peers: Sequence[Peer]
    error: Callable[[Any], float]
    work: float
    limits: Mapping[str, Limit]
    unit: Literal["FLOP", "B"] = "FLOP"
    own_threads: bool = False  # Ours has a thread pool other than torch's.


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
    attention_seconds: dict[str, float] = field(default_factory=dict)  # Within a whole model.
    missing: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.

    @property
    def best_peer(self) -> str | None:
        """Our own kernels under another framework are a yardstick, not a rival."""
        rivals = [name for name in self.ratios if not name.startswith("ours ")]
        return min(rivals, key=self.ratios.__getitem__, default=None)


class Target(Protocol):
    def describe(self, measurement: Measurement) -> str:
        """The goal, and the value that was reached."""

    def met(self, measurement: Measurement) -> bool | None:
        """None when what it compares with was not measured."""


@dataclass(frozen=True)
class Case:
    """One row. Nothing is allocated until `measure` is called."""

    mechanism: str
    dtype: torch.dtype
    detail: str
    measure: Callable[[Settings], Measurement]
    targets: Sequence[Target]
    quick: bool = False  # Whether --quick runs it.

    @property
    def name(self) -> str:
        return f"{self.mechanism} {DTYPE_NAMES[self.dtype]} {self.detail}"
