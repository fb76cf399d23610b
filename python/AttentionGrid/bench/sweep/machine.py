"""Runs a case on less than the whole machine: on one thread, or with AVX2 alone."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch

from AttentionGrid import available_isas
from AttentionGrid.bench.case import Measurement, Settings

Measure = Callable[[Settings], Measurement]

# Each library reads its variable once, so they take a new process. ONNX Runtime has none.
AVX2_ONLY = {
    "ATTENTIONGRID_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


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


@cache
def _child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _seeded(measure: Measure, settings: Settings) -> Measurement:
    torch.manual_seed(settings.seed)
    return measure(settings)


def held_to_avx2(measure: Measure, settings: Settings) -> Measurement:
    """In a child process, which starts on the first call and serves the later ones too."""
    settings = replace(settings, without=settings.without | {"onnx"})
    try:
        with patch.dict(os.environ, AVX2_ONLY):
            return _child().submit(_seeded, measure, settings).result()
    except BrokenProcessPool:
        _child.cache_clear()
        raise
