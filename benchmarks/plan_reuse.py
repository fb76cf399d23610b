"""Times one step of decoding with no kept plans, with a new pattern, and with a kept plan."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from AttentionGrid import attention, patterns

KEYS = 2048
POSITIONS = torch.arange(KEYS).repeat(2, 1)
CASES: dict[str, tuple[Callable[[Tensor], patterns.Pattern], Tensor]] = {
    "padding": (patterns.padding, POSITIONS >= KEYS // 8),
    "documents": (patterns.documents, POSITIONS // (KEYS // 8)),
    "window(128) \\| global_tokens": (
        lambda flags: patterns.window(128) | patterns.global_tokens(flags),
        POSITIONS % 100 == 0,
    ),
    "buckets": (lambda ids: patterns.buckets(ids[..., -1:], ids), torch.randint(16, (2, 4, KEYS))),
}


def microseconds(name: str, max_bytes: int, changes: bool) -> float:
    make, source = CASES[name]
    q, kv = torch.randn(2, 4, 1, 64), torch.randn(2, 4, KEYS, 64)
    patterns.set_plan_cache_limit(0)
    patterns.set_plan_cache_limit(max_bytes)
    times = []
    for step in range(200):
        tensor = source.clone() if changes else source
        if changes:
            tensor[..., step] = tensor[..., step] == 0
        pattern = make(tensor)
        start = time.perf_counter()
        attention(q, kv, kv, pattern, causal=True)
        del pattern, tensor  # Freeing a plan is part of its cost.
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    torch.set_num_threads(1)
    limit = patterns.plan_cache_info().max_bytes
    modes = ((0, True), (limit, True), (limit, False))
    print("| One query | Limit of 0 | New pattern | Kept plan |\n|---|---|---|---|")
    for name in CASES:
        rounds = [[microseconds(name, *mode) for mode in modes] for _ in range(5)]
        best = (f"{min(times):.0f} µs" for times in zip(*rounds, strict=True))
        print(f"| `{name}` | {' | '.join(best)} |")


if __name__ == "__main__":
    main()
