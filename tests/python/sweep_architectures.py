"""Compares every transformers architecture with `eager`: `make test-architectures`."""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configurations name a checkpoint.

import torch
import transformers as hf

from architecture_cases import compare
from tiny_models import architectures

SECONDS, BYTES = 30, 4 << 30  # Of processor time and of memory, for one architecture.


def _work(name, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe.send(compare(name) | {"seconds": round(time.process_time(), 2)})


def in_processes(names, jobs):
    """Yields each name with its result. Forking spares each process the imports."""
    context, waiting, running = multiprocessing.get_context("fork"), list(names), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(waiting[0], writer))
            process.start()
            writer.close()
            running[reader] = waiting.pop(0), process
        for reader in wait(running):
            name, process = running.pop(reader)
            try:
                result = reader.recv()
            except EOFError:
                process.join()
                cause = "out of time" if process.exitcode == -signal.SIGXCPU else process.exitcode
                result = {"verdict": "failed", "reason": f"its process ended: {cause}"}
            process.join()
            yield name, result


def is_fault(result):
    return not result["verdict"].startswith(("same", "not shrunk"))


def summarize(results):
    print(f"\ntransformers {hf.__version__}, {len(results)} architectures")
    for verdict, count in sorted(Counter(x["verdict"] for x in results.values()).items()):
        print(f"{count:5}  {verdict}")
    cases = Counter(case for x in results.values() for case in x.get("cases", ()))
    print("Compared:", ", ".join(f"{case} {count}" for case, count in cases.most_common()))
    for name, result in results.items():
        notes = {case: x for case, x in result.get("cases", {}).items() if x != "same"}
        if notes or is_fault(result):
            print(
                f"{name} ({result['verdict']}):",
                result.get("reason") or notes or result["warnings"],
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types (default: all)")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.json"))
    parser.add_argument("--resume", action="store_true", help="run only what is missing or faulty")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(architectures()):
        parser.error(f"no such model types: {', '.join(sorted(unknown))}")

    is_partial = (options.resume or options.names) and options.results.exists()
    results = json.loads(options.results.read_text()) if is_partial else {}
    names = options.names or architectures()
    if options.resume:
        names = [x for x in names if x not in results or is_fault(results[x])]
    options.results.parent.mkdir(parents=True, exist_ok=True)

    hf.logging.set_verbosity(hf.logging.CRITICAL)
    torch.set_num_threads(1)
    compare("llama")  # Loads what transformers and PyTorch import on first use.
    gc.freeze()  # So that no process copies the heap to collect it.
    for name, result in in_processes(names, options.jobs):
        print(f"{name}: {result['verdict']}", flush=True)
        results[name] = result
        options.results.write_text(json.dumps(results))
    gc.unfreeze()
    summarize(results)
    return any(map(is_fault, results.values()))


if __name__ == "__main__":
    sys.exit(main())
