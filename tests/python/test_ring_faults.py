"""A fault on one rank is an error on all, and never a hang."""

import itertools
import os
import signal
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.two_tensor import TwoTensor

from AttentionGrid.distributed import gather, positions, ring, ring_attention, shard
from AttentionGrid.distributed.ranks import Ranks
from world import World


@pytest.fixture(scope="module")
def world():
    with World(3) as world:
        yield world


def zeros(batch=2, heads=2, length=6, width=8, **options):
    return torch.zeros(batch, heads, length, width, **options)


def all_three(**sizes):
    return dict.fromkeys("qkv", zeros(**sizes))


# What rank 1 alone passes, and the error on every rank.
ODD_ARGUMENTS = [
    (
        all_three(batch=1),
        r"shape of q .* got \[2, 2, N, 8\] on rank 0 and \[1, 2, N, 8\] on rank 1",
    ),
    (all_three(length=9), r"for 21 tokens have lengths \[7, 7, 7\], got \[6, 9, 6\]"),
    (all_three(dtype=torch.bfloat16), "the dtype must be the same"),
    (all_three(requires_grad=True), "the need for a gradient must be the same"),
    ({"k": zeros(heads=1), "v": zeros(heads=1)}, "the shape of k must be the same"),
    ({"v": zeros(width=4)}, "the shape of v must be the same"),
    ({"causal": True}, "causal must be the same on all ranks, got False on rank 0 and True"),
    ({"window": 3}, "window must be the same"),
    ({"documents": torch.zeros(2, 6).long()}, "documents must be the same"),
    ({"key_mask": torch.ones(6).bool()}, "key_mask must be the same"),
    ({"scale": 0.5}, "scale must be the same"),
    ({"softcap": 0.5}, "softcap must be the same"),
    ({"sinks": torch.zeros(2)}, "sinks must be the same"),
    ({"dropout": 0.5}, "dropout must be the same"),
    ({"layout": "contiguous"}, "layout must be the same"),
    ({"q": None}, "q must be a tensor, got NoneType"),
    ({"q": zeros()[0]}, r"q must have shape \[B, H, N, D\], got \[2, 6, 8\]"),
    ({"k": zeros(length=5)}, "k must have the 6 tokens of q, got 5"),
    ({"v": zeros(length=5)}, r"v must have shape .* got \[2, 2, 5, 8\]"),
    ({"k": zeros(dtype=torch.float16)}, "k must be float32, got float16"),
    (all_three(width=1025), "head dimension"),
    (all_three(device="meta"), "q must be on the CPU for gloo"),
    ({"window": -1}, "window must be left or"),
    ({"window": "é" * 5000}, "window must be left or"),
    ({"documents": torch.zeros(2, 6)}, "documents must be a boolean or integer tensor"),
    ({"key_mask": torch.ones(2, 18).bool()}, "key_mask must be this rank's shard"),
    ({"scale": torch.nan}, "scale must be finite"),
    ({"sinks": torch.zeros(3)}, "sinks must have shape"),
    ({"dropout": 2}, "dropout must be between 0 and 1"),
    ({"layout": "striped"}, "layout must be 'zigzag' or 'contiguous'"),
]


def check_still_works():
    assert ring_attention(zeros(), zeros(), zeros() + 3).eq(3).all()


def check_odd_arguments(index):
    odd, message = ODD_ARGUMENTS[index]
    with pytest.raises((TypeError, ValueError), match=f"^ring_attention: .*{message}"):
        ring_attention(**all_three() | (odd if dist.get_rank() == 1 else {}))
    check_still_works()


@pytest.mark.parametrize("index", range(len(ODD_ARGUMENTS)))
def test_odd_arguments_on_one_rank_raise_on_all_and_leave_the_group_usable(world, index):
    world.run(check_odd_arguments, index)


def check_lazy_tensors():
    q, k, v, upstream = torch.randn(4, 2, 2, 6, 8)
    values = {"q": q, "k": k, "v": v, "sinks": torch.randn(2), "upstream": upstream}

    def train(upstream, **inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out = ring_attention(**leaves, causal=True)
        return out, torch.autograd.grad(out, [*leaves.values()], upstream)

    expected = train(**values)
    for name, x in values.items():
        for negated in (torch.complex(x, -x).conj().imag, torch._neg_view(-x)):
            torch.testing.assert_close(train(**values | {name: negated}), expected)
    zero = torch._efficientzerotensor(upstream.shape)
    assert not any(x.any() for x in train(**values | {"upstream": zero})[1])
    with pytest.raises(TypeError, match="ring_attention: k must be an ordinary tensor"):
        ring_attention(q, TwoTensor(k, k), v)
    check_still_works()


def test_tensors_whose_memory_is_not_their_value(world):
    world.run(check_lazy_tensors)


def check_talks_from_the_gpu_of_its_tensor():
    x = Mock(spec=torch.Tensor, is_cuda=True, device=torch.device("cuda", 1))
    with patch.object(torch.cuda, "device") as guard, Ranks("gather", None, x).committed():
        guard.assert_called_once_with(1)
        guard.return_value.__enter__.assert_called_once()


def test_a_rank_talks_from_the_gpu_of_its_tensor(world):
    world.run(check_talks_from_the_gpu_of_its_tensor)


def check_odd_calls():
    odd, x = dist.get_rank() == 1, zeros(requires_grad=True)
    first, second = ring_attention(x, x, x), ring_attention(x, x, x)
    for call, message in [
        (lambda: gather(x, 2) if odd else ring_attention(x, x, x), "the function must be the same"),
        (
            lambda: ring_attention(x, x, x) if odd else first.sum().backward(retain_graph=True),
            "the pass must",
        ),
        (lambda: (first if odd else second).sum().backward(), "the call to differentiate must"),
        (lambda: gather(x, 1 if odd else 2), "the shape of x must be the same"),
        (lambda: gather(x, 4 if odd else 2), "dim must be an axis of x"),
        (lambda: gather(x[:, :, odd * 4 :], 2), "must hold the zigzag shards"),
        (lambda: shard(x, 4), "shard: dim must be an axis of x"),
        (lambda: positions(-1), "positions: length must be an integer, 0 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    check_still_works()


def test_ranks_in_different_calls_raise(world):
    world.run(check_odd_calls)


def test_a_process_without_a_group_is_told_to_start_one():
    with pytest.raises(RuntimeError, match=r"ring_attention: call .*init_process_group"):
        ring_attention(**all_three())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise torch.OutOfMemoryError("out of memory")


def train_until_a_fault(fault, backward, calls):
    """Rank 1 meets the fault at one call of a kernel. The others stay alive after their error."""
    count, run = itertools.count(), ring._ACCUMULATE.native.run_into

    def faulty(*arguments):
        counts = dist.get_rank() == 1 and bool(arguments[-1]) == backward
        return fault() if counts and next(count) == calls else run(*arguments)

    def train():
        x = zeros(requires_grad=True)
        for _ in range(2):
            ring_attention(x, x, x).sum().backward()

    kernels = patch.object(ring._ACCUMULATE, "native", Mock(run_into=faulty))
    with kernels, pytest.raises(RuntimeError) as caught:
        train()
    assert "ring_attention: rank" in caught.value.__notes__[0]


@pytest.mark.parametrize("fault", [die, run_out_of_memory])
@pytest.mark.parametrize(
    ("size", "backward", "calls"),
    [
        (2, False, 0),
        (4, False, 5),
        (3, True, 3),
        (4, True, 15),
    ],
)
def test_a_rank_that_fails_midway_stops_all(fault, size, backward, calls):
    with World(size) as world:
        world.run(train_until_a_fault, fault, backward, calls, dies=1 if fault is die else None)
