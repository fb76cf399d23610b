"""A row of the benchmark, as plain data. Nothing is allocated until it is run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
DTYPES = {"fp32": FP32, "bf16": BF16, "fp16": FP16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# How [B, H, N, D] lies in memory: in that order, as [B, N, H, D], as a third of [B, N, 3, H, D],
# or as [B, H, D, N].
Layout = Literal["contiguous", "token-major", "fused", "transposed"]


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    head_dim: int
    kv_heads: int | None = None  # As many as heads by default.
    queries: int | None = None  # As many as keys by default.

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        queries = f" Q{self.queries}" if self.queries not in (None, 1) else ""
        return f"B{self.batch} H{heads}{queries} N{self.length} D{self.head_dim}"

    @property
    def q(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries or self.length, self.head_dim

    @property
    def kv(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads or self.heads, self.length, self.head_dim

    @property
    def d_model(self) -> int:
        return self.heads * self.head_dim

    def one_head(self) -> tuple[slice, slice]:
        """The place of a random head of the first sequence."""
        head = int(torch.randint(self.heads, ()))
        return slice(1), slice(head, head + 1)


# The shape of most sparse rows on CUDA.
GPU_SHAPE = Shape(1, 16, 16384, 128)
UNSIZED = Shape(1, 1, 1, 1)


@dataclass(frozen=True)
class Case:
    mechanism: str
    prepare: Callable[..., Any]  # Gives a Trial, or a Measurement if it has a method of its own.
    dtype: torch.dtype
    shape: Shape = UNSIZED
    train: bool = False
    quick: bool = False  # Whether --quick runs it.
    options: Mapping[str, Any] = field(default_factory=dict)  # The keywords of `prepare`.
    label: str = ""  # Takes the place of the usual `detail`.
    device: str = "cpu"
    layout: Layout = "contiguous"
    isolated: bool = False  # It runs in a new process, whose peak memory owes nothing to others.

    # The sweep's cases have a number. They are timed briefly, beside the peers on request too.
    number: int | None = None
    interface: str = "function"
    one_thread: bool = False
    avx2: bool = False

    @property
    def swept(self) -> bool:
        return self.number is not None

    @property
    def compiled(self) -> bool:
        """Whether every contender goes through torch.compile."""
        return self.interface == "compiled"

    @property
    def mode(self) -> str:
        return "train" if self.train else "forward"

    @property
    def detail(self) -> str:
        words = [self.mode, str(self.shape), *[self.layout] * (self.layout != "contiguous")]
        for name, value in self.options.items():
            name = name.replace("_", "-")
            if value:
                words.append({bool: name, str: value}.get(type(value), f"{name}-{value}"))
        return self.label or " ".join(words)

    @property
    def name(self) -> str:
        words = [self.mechanism, DTYPE_NAMES[self.dtype], self.detail]
        words += ["1-thread"] * self.one_thread + ["avx2"] * self.avx2
        return " ".join(words + [self.interface, f"#{self.number}"] * self.swept)

    def both(self) -> list["Case"]:
        """Forward, and in training. Only the first can be quick."""
        return [self, replace(self, train=True, quick=False)]

    def having(self, label: str = "", **options: Any) -> "Case":
        return replace(self, label=label, options=options)

    def but(self, **changes: Any) -> "Case":
        """With other fields, or other sizes of its shape."""
        sizes = {name: changes.pop(name) for name in changes.keys() & vars(self.shape)}
        return replace(self, **{"shape": replace(self.shape, **sizes), **changes})

    def on_cuda(self, shape: Shape = GPU_SHAPE) -> "Case":
        return replace(self, device="cuda", dtype=BF16, shape=shape, quick=False)

    def everywhere(self, drawn: Shape | None = None) -> list["Case"]:
        """Forward and in training: as it is, on CUDA, and in bf16 on the `drawn` shape."""
        narrow = [replace(self, dtype=BF16, shape=drawn, quick=False)] if drawn else []
        return [each for case in (self, *narrow, self.on_cuda()) for each in case.both()]


Cases = Iterator[Case]
