"""Times ring attention on the CPU beside one process, and beside all-gather with SDPA.

Each rank has one thread, and the one process has as many as there are ranks. The contenders take
turns, and each figure is a median over the rounds.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from AttentionGrid import attention, patterns
from AttentionGrid.distributed import gather, positions, ring_attention, shard


def gathered_sdpa(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], window: int) -> Tensor:
    """Each chunk of the zigzag meets only the gathered keys that its mask can show."""
    k, v = gather(k, 2), gather(v, 2)
    ends = positions(k.shape[2]).chunk(2)
    outs = []
    for rows, at, mask in zip(q.chunk(2, 2), ends, masks, strict=True):
        keys = slice(max(int(at[0]) - window, 0), int(at[-1]) + 1)
        outs.append(sdpa(rows, k[:, :, keys], v[:, :, keys], mask, enable_gqa=True))
    return torch.cat(outs, 2)


def make_masks(length: int, window: int, dtype: torch.dtype) -> list[Tensor]:
    masks = []
    for at in positions(length).chunk(2):
        behind = at[:, None] - torch.arange(max(int(at[0]) - window, 0), int(at[-1]) + 1)
        masks.append(torch.where((behind >= 0) & (behind <= window), 0, -torch.inf).to(dtype))
    return masks


def step(attend: Callable[..., Tensor], tensors: list[Tensor], train: bool) -> list[Tensor]:
    *inputs, dout = tensors
    inputs = [x.detach().requires_grad_(train) for x in inputs]
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, dout)] if train else [out]


def measure(options: argparse.Namespace, length: int, train: bool) -> dict[str, list[float]]:
    torch.manual_seed(0)
    dtype, window = getattr(torch, options.dtype), options.window or length
    whole = [
        torch.randn(1, heads, length, 64).to(dtype) for heads in (8, *[options.kv_heads] * 2, 8)
    ]
    shards, masks = [shard(x, 2) for x in whole], make_masks(length, window, dtype)

    def one_process() -> list[Tensor]:
        torch.set_num_threads(options.ranks)
        results = step(lambda *x: attention(*x, patterns.window(window)), whole, train)
        torch.set_num_threads(1)
        return results

    calls = {
        "ring": lambda: step(lambda *x: ring_attention(*x, window=window), shards, train),
        "one process": lambda: one_process() if dist.get_rank() == 0 else [],
        "all-gather + SDPA": lambda: step(
            lambda *x: gathered_sdpa(*x, masks, window), shards, train
        ),
    }
    tolerance = 1e-4 if dtype is torch.float32 else 0.1
    expected = [shard(x, 2) for x in one_process()]
    for name in ("ring", "all-gather + SDPA"):
        torch.testing.assert_close(calls[name](), expected, atol=tolerance, rtol=tolerance)

    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(options.rounds):
        for name, call in calls.items():
            time.sleep(0.03)  # Idle threads spin for a while after their work.
            dist.barrier()
            start = time.perf_counter()
            call()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def run(rank: int, options: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", world_size=options.ranks, rank=rank)
    for length in options.lengths:
        for train in (False, True):
            seconds = measure(options, length, train)
            report = f"{length} tokens, {'train' if train else 'forward'}"
            for name, times in seconds.items():
                ratio = statistics.median(
                    x / y for x, y in zip(times, seconds["ring"], strict=True)
                )
                report += f"; {name} {statistics.median(times) * 1e3:.1f} ms ({ratio:.2f})"
            if rank == 0:
                print(report, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--window", type=int, help="plain causal attention by default")
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run, (arguments, f"{folder}/store"), arguments.ranks, start_method="fork"
        )
