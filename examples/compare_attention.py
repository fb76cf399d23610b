"""Compares the causal mechanisms in one small character model, on the CPU.

    python examples/compare_attention.py my_text.txt

Each learns from the same batches. Speed and memory are those of a training step.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import recall
from arguments import positive, read_text
from language_model import CHOICES, Config, build_model, encode, split, train_step, validate

SMALL = Config(batch_size=4, layers=2, d_model=64, d_ff=128, dropout=0.0, warmup=100)


def with_positions(config: Config) -> Config:
    """AFT has no product of queries and keys to rotate, and a recurrence needs no positions."""
    if config.attention == "gated-delta":
        return replace(config, positions="none")
    return replace(config, positions="learned" if "aft" in config.attention else "rotary")


def start(config: Config, ids: Tensor) -> tuple[nn.Module, Callable[[int], float]]:
    """A new model, and the function that takes its training step of a given number."""
    model = build_model(with_positions(config), int(ids.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    windows, _ = split(ids, config)
    return model, partial(train_step, model, optimizer, windows, config=config)


def bits(config: Config, ids: Tensor, steps: int) -> float:
    model, learn = start(config, ids)
    for step in range(1, steps + 1):
        learn(step)
    return validate(model, split(ids, config)[1], config)


def recalled(config: Config, steps: int) -> float:
    model = build_model(with_positions(config), recall.VOCABULARY)
    return recall.accuracy(model.net, config.batch_size, config.seq_len, steps, config.seed)


def peak_bytes(config: Config, ids: Tensor) -> int:
    """Of all tensors, from building the model to the end of its second step."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _, learn = start(config, ids)
        learn(1)
        learn(2)
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda x: x.start_ns())
    return max(itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]"))


def tokens_per_second(configs: list[Config], ids: Tensor, rounds: int) -> list[float]:
    """Medians. The mechanisms take turns, so that a drifting machine treats them alike."""
    learners = [start(config, ids)[1] for config in configs]
    rates: list[list[float]] = [[] for _ in configs]
    for step in range(1, rounds + 2):
        for learn, config, own in zip(learners, configs, rates, strict=True):
            before = time.perf_counter()
            learn(step)
            own.append(config.batch_size * config.seq_len / (time.perf_counter() - before))
    return [statistics.median(own[1:]) for own in rates]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names = parser.add_argument, CHOICES["attention"]
    columns = ["bits", "recall", "speed", "memory"]
    add("text", type=Path, help="a UTF-8 file; its last tenth is for validation")
    add("--attention", nargs="+", choices=names, default=names)
    add("--columns", nargs="+", choices=columns, default=columns)
    add("--steps", type=positive, default=600, help="default: %(default)s")
    add("--long", type=positive, default=4096, help="the second length to time (default: 4096)")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        text = read_text(args.text)
        if len(text) < (least := max(10 * (SMALL.seq_len + 1), 2 * (args.long + 1))):
            raise ValueError(f"the text has {len(text)} characters; expected at least {least}")
    except (OSError, ValueError) as error:
        sys.exit(f"compare_attention: {error}")
    ids = encode(text, sorted(set(text)))

    short = [replace(SMALL, attention=name, seed=args.seed) for name in args.attention]
    long = [replace(config, seq_len=args.long, batch_size=1) for config in short]
    table = {"`--attention`": [f"`{name}`" for name in args.attention]}
    if "bits" in args.columns:
        table["Bits per character"] = [f"{bits(x, ids, args.steps):.2f}" for x in short]
    if "recall" in args.columns:
        table["Recall"] = [f"{recalled(x, args.steps):.0%}" for x in short]
    if "speed" in args.columns:
        for configs, rounds in ((short, 15), (long, 7)):
            title = f"Tokens/s at {configs[0].seq_len:,}"
            table[title] = [f"{round(x, -3):,.0f}" for x in tokens_per_second(configs, ids, rounds)]
    if "memory" in args.columns:
        table[f"Peak MiB at {args.long:,}"] = [f"{peak_bytes(x, ids) / 2**20:.0f}" for x in long]
    for row in (list(table), ["---"] * len(table), *zip(*table.values(), strict=True)):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
