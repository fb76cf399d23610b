"""Times training steps on one thread, on two, and on two while another process takes a core."""

import subprocess
import sys
import timeit
from collections.abc import Callable

import torch

import AttentionGrid as ag


def step(shape: tuple[int, ...], bias_shape: tuple[int, ...] | None) -> Callable[[], object]:
    q, k, v, dout = (torch.randn(shape, requires_grad=True) for _ in range(4))
    bias = torch.randn(bias_shape, requires_grad=True) if bias_shape else None
    leaves = [x for x in (q, k, v, bias) if x is not None]
    return lambda: torch.autograd.grad(ag.attention(q, k, v, bias=bias), leaves, dout)


def milliseconds(call: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    return 1e3 * sorted(timeit.repeat(call, number=1, repeat=15))[7]


def main() -> None:
    rows = {
        "B16 H8 N256, one bias for all": step((16, 8, 256, 64), (256, 256)),
        "B16 H8 N256, a bias for each head": step((16, 8, 256, 64), (8, 256, 256)),
        "B1 H1 N4096, an ordered reduction": step((1, 1, 4096, 64), None),
    }
    for name, call in rows.items():
        one, two = milliseconds(call, 1), milliseconds(call, 2)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            crowded = milliseconds(call, 2)
            other.kill()
        print(
            f"{name}: {one:.1f} ms on one thread, {one / two:.2f}x as fast on two, "
            f"{one / crowded:.2f}x beside a busy process"
        )


if __name__ == "__main__":
    main()
