"""Peak memory, and runs in a child process or on less than the whole machine."""

import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from AttentionGrid import available_isas

Result = TypeVar("Result")

# Each library reads its variable once, so they take a new process. ONNX Runtime has none.
AVX2_ONLY = {
    "ATTENTIONGRID_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _end_with_parent() -> None:
    """The child of a parent that was killed would otherwise wait for work forever."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


_child = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _end_with_parent)
_avx2_child = cache(_child)


def _resident_bytes(field: str) -> int:
    """From Linux's own account: getrusage would report the parent's peak in a child."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def memory_meter(device: str = "cpu") -> Callable[[], int]:
    """Reads how far the peak lies above the bytes in use now. On the CPU a peak never falls."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before
    before = _resident_bytes("VmRSS")
    return lambda: _resident_bytes("VmHWM") - before


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with _child() as child:
        return child.submit(function, *arguments).result()


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """We and every peer follow torch's thread count. None leaves it as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def runs_avx2() -> bool:
    """Whether AVX2 is the most that this process uses already."""
    return AVX2_ONLY.items() <= os.environ.items() or (
        available_isas()[0] == "avx2" and not AVX2_ONLY.keys() & os.environ.keys()
    )


def held_to_avx2(function: Callable[..., Result], *arguments: Any) -> Result:
    """In a child process, which starts on the first call and serves the later ones too."""
    try:
        with patch.dict(os.environ, AVX2_ONLY):
            return _avx2_child().submit(function, *arguments).result()
    except BrokenProcessPool:
        _avx2_child.cache_clear()
        raise
