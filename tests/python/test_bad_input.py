"""Spoiled arguments get the right answer, or an error that names one of them and changes nothing.

The right answer is that of the same call on contiguous float64 copies on the CPU.
"""

import math
import random
import re
import warnings
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from op_table import each_op

pytestmark = pytest.mark.usefixtures("poisoned")


@dataclass
class Change:
    what: str
    value: Any
    must_fail: bool = False
    may_clash: bool = False  # With another tensor, which the error may then name.


def resized(x, axis, size):
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def with_entry(x, value, rng):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[rng.randrange(x.numel())] = value
    return x


def tensor_changes(x, rng):
    yield Change("None", None, may_clash=True)
    for other in (x.cpu().numpy(), x.tolist(), "text", object()):
        yield Change(f"a {type(other).__name__}", other, must_fail=True)
    yield Change("a number", 1.5, must_fail=True)
    yield Change("on the meta device", x.to("meta"), must_fail=True, may_clash=True)
    yield Change("sparse", x.to_sparse(), must_fail=True)
    with warnings.catch_warnings(action="ignore"):
        yield Change("nested", torch.nested.nested_tensor([x, x]), must_fail=True)
    yield Change("complex", x.to(torch.complex64), must_fail=True, may_clash=True)
    dtypes = torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint8
    for dtype in (*dtypes, torch.int16, torch.int32, torch.int64, torch.float32):
        yield Change(str(dtype), x.to(dtype), may_clash=True)
    for shaped in (x.flatten()[0], x[0], x[..., 0], x[None], x[..., None], x[(None,) * 5]):
        yield Change(f"of shape {list(shaped.shape)}", shaped, may_clash=True)
    for axis, size in enumerate(x.shape):
        for other in (0, 1, size - 1, size + 1, 1025):
            yield Change(f"{other} long on axis {axis}", resized(x, axis, other), may_clash=True)
        huge = x.narrow(axis, 0, 1).expand(*x.shape[:axis], 2**44, *x.shape[axis + 1 :])
        yield Change(f"huge on axis {axis}", huge, may_clash=True)
    if not x.is_floating_point() and x.dtype is not torch.bool:
        for value in (-1, -2, 100, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)):
            yield Change(f"holding {value}", with_entry(x, value, rng))
        yield Change("reversed", x.flip(-1))


def scalar_changes(x):
    for other in ("text", object(), torch.ones(3), 1j, {}):
        yield Change(f"a {type(other).__name__}", other, must_fail=True)
    yield Change("nan", math.nan, must_fail=True)
    for other in (None, True, [1], 0, 1, -1, 0.5, -0.5, 1e-30, 1e-300, 1e30, 1e300, math.inf):
        yield Change(repr(other), other, may_clash=True)
    for other in (2**30 - 1, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64, 10**400):
        yield Change(f"{other:#x}"[:20], other, may_clash=True)


def changes(x, rng):
    return tensor_changes(x, rng) if torch.is_tensor(x) and x.numel() else scalar_changes(x)


def is_comparable(x):
    plain = torch.is_tensor(x) and not (x.is_meta or x.is_nested or x.is_sparse)
    return plain and x.numel() < 2**40


def copies(arguments, convert=lambda x: x):
    return {name: convert(x.clone()) if is_comparable(x) else x for name, x in arguments.items()}


def exactly(x):
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype).contiguous()


def fault(op, arguments, changed):
    """What is wrong with the outcome of a call, if anything."""
    arguments = arguments | {name: change.value for name, change in changed.items()}
    given = copies(arguments)
    try:
        torch.manual_seed(0)
        results = op(**given)
    except Exception as error:
        for name in op.written:
            if is_comparable(given[name]) and not exactly(given[name].real).equal(
                exactly(arguments[name].real)
            ):
                return f"{name} was written before {error!r}"
        return unclear(op, error, changed)
    if results[0].is_meta and len(op.tensors) == 1:
        return None
    if len(changed) == 1 and all(change.must_fail for change in changed.values()):
        return "was accepted"

    torch.manual_seed(0)
    exact = copies(arguments, exactly)
    expected = op(**exact) + [exact[name] for name in op.written]
    rough = any(x.itemsize < 4 and x.is_floating_point() for x in results)
    dropped = any(given.get(name) for name in ("dropout", "dropout_p"))
    for ours, theirs in zip(results + [given[x] for x in op.written], expected, strict=True):
        if dropped and not ours.is_cpu:  # Each device has its own generator.
            continue
        tolerance = 0.05 if rough else 2e-3 if ours.is_cuda else 2e-4
        if ours.is_floating_point():  # A state holds the lowest number of its dtype.
            ours, theirs = ours.clamp(min=-1e4), theirs.clamp(min=-1e4)
        if not torch.allclose(exactly(ours), theirs, tolerance, tolerance):
            return "gave another result than in float64"
    op.train(given)
    return None


def unclear(op, error, changed):
    if len(changed) > 1 and "for argument '" in str(error):  # From PyTorch's dispatcher.
        return None
    names = set(changed)
    if any(change.may_clash for change in changed.values()):
        if "allocate" in str(error) or "overflow" in str(error):  # Valid, but too large.
            return None
        names |= set(op.tensors)
    names = {name.removeprefix("more_") for name in names}
    names |= {"tables", "cosines", "sines"} if names & {"cos", "sin"} else set()
    names |= {"pattern"} if op.name.startswith("patterns") else set()
    known = isinstance(error, ValueError | TypeError) or names >= {"sparsity_mode"}
    if known and any(re.search(rf"\b{name}s?\b", str(error).partition(": ")[2]) for name in names):
        return None
    return f"raised {error!r}"[:200]


def assert_no_faults(op, trials):
    faults = [
        f"{', '.join(f'{name} {change.what}' for name, change in changed.items())}: {found}"
        for arguments, changed in trials
        if (found := fault(op, arguments, changed))
    ]
    assert not faults, "\n".join(faults)


def leaves_values_unchecked(device, change):
    """On CUDA, reading an index would stall the stream, so the kernels clamp it."""
    return device.type == "cuda" and change.what.startswith(("holding", "reversed"))


@each_op()
def test_each_argument_spoiled_in_each_way(op, device):
    rng, arguments = random.Random(0), op.draw(device)
    shared = "qkv" if op.name.startswith("patterns") else ""
    trials = [
        (arguments, {name: change})
        for name, x in arguments.items()
        if name not in shared
        for change in changes(x, rng)
        if not leaves_values_unchecked(device, change)
    ]
    assert_no_faults(op, [(arguments, {}), *trials])


@each_op()
def test_random_sizes_with_two_arguments_spoiled(op):
    rng = random.Random(1)

    def trials():
        for _ in range(8):
            sizes = {axis: rng.choice([1, 2, 3, 17]) for axis in "BGNME"}
            arguments = op.draw(**sizes, H=sizes["G"] * rng.randint(1, 3), D=rng.choice([2, 18]))
            names = rng.sample(list(arguments), 2)
            options = {name: list(changes(arguments[name], rng)) for name in names}
            for _ in range(8):
                yield arguments, {name: rng.choice(options[name]) for name in names}

    assert_no_faults(op, trials())
