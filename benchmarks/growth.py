"""Checks that time and memory follow the visible pairs, at one size and at ten times it.

Usage: python benchmarks/growth.py [CASE ...]. It exits with 1 if either grows over 1.5 times as
fast as the pairs. It needs Linux and glibc.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import AttentionGrid as ag
from AttentionGrid import patterns
from AttentionGrid.bench.processes import memory_meter, threads
from AttentionGrid.integrations.flash_attn import flash_attn_varlen_func

SLACK = 1.5
LEAST_BYTES = 1 << 20  # Smaller peaks are lost in the allocator's own.
HEADS, WIDTH = 2, 32
PR_SET_THP_DISABLE = 41

# A size -> a call, and a number that is proportional to the pairs that it sees.
Call = Callable[[], object]
Case = Callable[[int], tuple[Call, float]]


def under(pattern: patterns.Pattern, n: int) -> Call:
    return partial(ag.attention, *torch.randn(3, 1, HEADS, n, WIDTH), pattern)


def scattered_intervals(n: int) -> tuple[Call, float]:
    begin = torch.randint(n - 64, (1, 1, n))
    return under(patterns.intervals(begin, begin + 64), n), n


def window_or_buckets(n: int) -> tuple[Call, float]:
    ids = torch.randint(n // 64, (1, 1, n))
    return under(patterns.window(64, 64) | patterns.buckets(ids, ids), n), n


def uneven_lengths(n: int) -> torch.Tensor:
    """One long sequence among ever more short ones."""
    return torch.tensor([n] + [64] * (n // 64))


def paged_step(n: int, **options: Any) -> tuple[Call, float]:
    lengths = uneven_lengths(n)
    pages = lengths // 64
    table = (pages.cumsum(0) - pages)[:, None] + torch.arange(n // 64)
    q, pool = torch.randn(len(lengths), HEADS, 1, WIDTH), torch.randn(n // 32, HEADS, 64, WIDTH)
    return partial(ag.paged_attention, q, pool, pool, table, lengths, causal=True, **options), n


def varlen_with_alibi(n: int) -> tuple[Call, float]:
    lengths = uneven_lengths(n)
    offsets = torch.arange(len(lengths) + 1), torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    q, k = torch.randn(len(lengths), HEADS, WIDTH), torch.randn(2 * n, HEADS, WIDTH)
    call = partial(flash_attn_varlen_func, q, k, k, *offsets, 1, n)
    return partial(call, causal=True, alibi_slopes=torch.rand(HEADS)), n


def select(n: int) -> tuple[Call, float]:
    """Both capacities are so large that each copy gets new pages from the system."""
    cache = ag.KVCache(capacity=10 * n)
    cache.append(*torch.randn(2, 4, HEADS, 500, WIDTH))
    return partial(cache.select, [1, 0, 3, 3]), 1


def generate(n: int) -> tuple[Call, float]:
    """A prompt of max_seq_len tokens, and as many again."""
    window = partial(ag.LocalAttention, window_size=8)
    decoder = ag.Decoder(WIDTH, 2, HEADS, rotary_pos_emb=True, attention=window)
    net = ag.TransformerWrapper(num_tokens=64, max_seq_len=n // 64, attn_layers=decoder)
    return partial(ag.AutoregressiveWrapper(net).generate, torch.arange(n // 64) % 64, n // 64), n


def step(build: Callable[[], ag.AbstractAttention], sees: float = 0, paged: bool = False) -> Case:
    """After n tokens, of which a query sees n to the power `sees`, times a constant."""

    def case(n: int) -> tuple[Call, float]:
        layer = build().eval()
        cache = ag.PagedKVCache() if paged else layer.new_cache()
        layer(torch.randn(2, n, WIDTH), cache=cache)
        return partial(layer, torch.randn(2, 1, WIDTH), cache=cache), n**sees

    return case


def layer(
    kind: Callable[..., ag.AbstractAttention], *sizes: object
) -> Callable[[], ag.AbstractAttention]:
    return partial(kind, WIDTH, HEADS, *sizes, causal=True)


LONGNET = layer(ag.LongNet, [1, 2], [64, 256])
CASES: dict[str, Case] = {
    "intervals": scattered_intervals,
    "window|buckets": window_or_buckets,
    "paged-alibi": partial(paged_step, alibi_slopes=torch.rand(HEADS)),
    "paged-branches": partial(paged_step, pattern=patterns.dilated([1 << 20] * 2, [1, 2])),
    "varlen-alibi": varlen_with_alibi,
    "select": select,
    "generate": generate,
    "local-step": step(layer(ag.LocalAttention, 64)),
    "local-paged-step": step(layer(ag.LocalAttention, 64), paged=True),
    "global-step": step(layer(ag.GlobalAttention, 64)),
    "longnet-step": step(LONGNET),
    "longnet-paged-step": step(LONGNET, paged=True),
    "hierarchical-step": step(layer(ag.HierarchicalAttention)),
    "aft-conv-step": step(layer(ag.AFTConv1d, 5)),
    "hash-step": step(layer(ag.HashAttention, 64), sees=1),
    "landmark-step": step(layer(ag.LandmarkAttention, 64, 2), sees=1),
}


def added_bytes(call: Call) -> int:
    """In small pages, and with the scratch memory that the ops keep between calls."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    with threads(2):  # They give it up when the number of threads changes.
        ag.attention(*torch.zeros(3, 1, 1, 1, 1))
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    added = memory_meter()
    call()
    libc.prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)
    return added()


def measure(case: Case, n: int) -> tuple[float, float, float]:
    """The pairs, the seconds and the added bytes of one call."""
    call, pairs = case(n)
    call()
    times, peaks = [], [added_bytes(call) for _ in range(5)]
    for _ in range(7):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return pairs, min(times), max(min(peaks), LEAST_BYTES)


def main(names: list[str]) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"growth.py: got {sorted(unknown)}; expected any of {list(CASES)}")
    torch.set_num_threads(1)
    patterns.set_plan_cache_limit(0)
    print(f"{'':20}{'pairs':>8}{'time':>8}{'memory':>8}  at the larger size")
    failures = 0
    for name in names or CASES:
        torch.manual_seed(0)
        with torch.no_grad():
            small, large = (measure(CASES[name], n) for n in (6400, 64000))
        pairs, seconds, memory = (b / a for a, b in zip(small, large, strict=True))
        failed = max(seconds, memory) > SLACK * pairs
        failures += failed
        print(
            f"{name:20}{pairs:7.1f}x{seconds:7.1f}x{memory:7.1f}x  "
            f"{large[1] * 1e3:.2f} ms, {large[2] / 2**20:.0f} MiB{'  FAILED' * failed}",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
