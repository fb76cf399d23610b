"""Runs a family of cases in a process of its own, so that a crash or a hang is one more result."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import torch

from AttentionGrid import reference, use_isa

from .case import Draw, Family

# The server imports PyTorch once and starts neither CUDA nor threads, so each fork is quick and
# fresh.
_PROCESSES = multiprocessing.get_context("forkserver")

THREADS = 2


@dataclass
class Row:
    family: str
    kernels: str
    status: str = "ok"
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    seconds: float = 0

    def fail(self, status: str, reason: str) -> None:
        self.status = status
        self.failures.append(reason)


def _dtypes(device: str, kernels: str) -> list[torch.dtype]:
    if kernels == "hopper":
        return [torch.bfloat16, torch.float16]
    return reference.DTYPES + [torch.float64] * (device == "cpu")


def _work(family: Family, device: str, kernels: str, pipe: Connection) -> None:
    """Sends (event, text) pairs. It names each case before it runs, in case that is its last."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(THREADS)
    if device == "cpu":
        use_isa(kernels)
    else:
        os.environ["ATTENTIONGRID_CUDA"] = kernels
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For deterministic products.
    try:
        for dtype in _dtypes(device, kernels):
            torch.manual_seed(0)
            for case in family(Draw(device, dtype)):
                pipe.send(("case", f"{case.name}, {reference.dtype_name(dtype)}"))
                try:
                    case.verify()
                    pipe.send(("ok", ""))
                except AssertionError as error:
                    pipe.send(("wrong", str(error)))
                pipe.send(("case", f"after {case.name}, {reference.dtype_name(dtype)}"))
    except Exception as error:  # After a fault in a kernel, CUDA refuses all further work.
        pipe.send(("error", f"{type(error).__name__}: {error}"))
    pipe.send(("end", ""))


def run_family(family: Family, device: str, kernels: str, timeout: float) -> Row:
    """`timeout` is for each case."""
    row, case, start = Row(family.__name__, kernels), "before the first case", time.monotonic()
    reader, writer = _PROCESSES.Pipe(duplex=False)
    # A first backward pass would import the last of these, and with it SymPy.
    ours = [name for name in list(sys.modules) if name.startswith("AttentionGrid.")]
    _PROCESSES.set_forkserver_preload([*ours, "torch.fx.experimental.symbolic_shapes"])
    process = _PROCESSES.Process(target=_work, args=(family, device, kernels, writer), daemon=True)
    process.start()
    writer.close()
    try:
        while reader.poll(timeout):
            event, text = reader.recv()
            if event == "end":
                break
            if event == "case":
                case = text
            elif event == "ok":
                row.passed += 1
            else:
                row.fail(event, f"{case}: {text}")
        else:
            row.fail("hung", f"{case}: no answer in {timeout:g} s")
    except EOFError:
        process.join(timeout)
        code = process.exitcode or 0
        row.fail("crashed", f"{case}: {signal.strsignal(-code) if code < 0 else f'status {code}'}")
    finally:
        process.kill()
        reader.close()
    row.seconds = round(time.monotonic() - start, 2)
    return row
