"""Every layer and function works after `.to(device)`, and a CUDA graph can capture it."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mechanisms import WIDTH
from programs import BATCH, LENGTH, PROGRAMS

# BlockwiseParallel saves the generators' states, which neither meta nor a capture allows.
CAPTURABLE = [name for name in PROGRAMS if name != "blockwise"]


def draw(device, hidden=7):
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [hidden]])
    return torch.randn(BATCH, LENGTH, WIDTH).to(device), mask.to(device)


def train(program, x, mask):
    """The result, and the gradients of x and of the parameters."""
    leaves = [x.detach().requires_grad_(), *program.parameters()]
    out = program(leaves[0], mask)
    if not out.requires_grad:
        return [out]
    upstream = torch.arange(out.numel(), device=x.device).view(out.shape) % 7 / 4 - 0.75
    return [
        out.detach(),
        *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True),
    ]


def assert_near(name, results, expected):
    for ours, exact in zip(results, expected, strict=True):
        tolerance = (2e-2 if "bfloat16" in name else 1e-4) * max(exact.abs().max().item(), 1)
        assert_close(ours.cpu().double(), exact.cpu().double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_trains_as_on_the_cpu(name, device):
    program, (x, mask) = PROGRAMS[name](), draw("cpu")
    expected = train(copy.deepcopy(program).double(), x.double(), mask)
    assert_near(name, train(program.to(device), x.to(device), mask.to(device)), expected)


class OnlyTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or x.ndim == 0 for x in tensors), f"{op} got a tensor of the host"
        if op.namespace == "attentiongrid":
            assert all(x.is_meta and x.dtype is not torch.float64 for x in tensors), op
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_step_reads_nothing_back_and_takes_nothing_from_the_host(name):
    """The meta device holds no values, so it refuses `item`, `nonzero` and the like."""
    program, inputs = PROGRAMS[name]().to("meta"), draw("meta")
    with OnlyTheDevice():
        assert all(x.is_meta for x in train(program, *inputs))


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_cuda_graph_replays_a_step_on_new_inputs(name, device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    program, inputs = PROGRAMS[name]().to(device), draw(device)
    fresh = draw(device, hidden=30)
    expected = train(program, *fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = train(program, *inputs)
    for captured, new in zip(inputs, fresh, strict=True):
        captured.copy_(new)
    graph.replay()
    assert_near(name, results, expected)
