"""Ring attention on several processes gives what one process gives."""

import runpy
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import AttentionGrid
from AttentionGrid import reference
from AttentionGrid.distributed import gather, positions, ring_attention, schedule, shard
from world import World

EXAMPLE = Path(__file__).parents[2] / "examples" / "long_context.py"
LAYOUTS = ["zigzag", "contiguous"]


@pytest.fixture(scope="module", params=[2, 3, 4])
def world(request):
    with World(request.param) as world:
        yield world


@dataclass
class Case:
    length: int = 101
    batch: int = 2
    heads: tuple = (4, 2)
    widths: tuple = (16, 16)
    dtype: torch.dtype = torch.float32
    causal: bool = True
    window: tuple | None = None
    documents: str | None = None
    padding: bool = False
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    layout: str = "zigzag"
    heads_inside: bool = False
    message: int = 4


cases = st.builds(
    Case,
    length=st.integers(0, 9) | st.integers(10, 200),
    batch=st.integers(1, 2),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    widths=st.sampled_from([(16, 16), (5, 24), (59, 8)]),
    dtype=st.sampled_from([torch.float64, *reference.DTYPES]),
    causal=st.booleans(),
    window=st.none() | st.tuples(st.integers(0, 60), st.sampled_from([0, 3, 50, 2**70])),
    documents=st.sampled_from([None, "packed", "shuffled"]),
    padding=st.booleans(),
    scale=st.sampled_from([None, -0.2, 0.0]),
    softcap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
    heads_inside=st.booleans(),
    message=st.sampled_from([4, 1024]),
)


def draw_visibility(case):
    """The sequence's documents and key_mask, and the mask [B, 1, N, N] of all rules but causal."""
    tokens, at = {}, torch.arange(case.length)
    mask = torch.ones(case.batch, case.length, case.length, dtype=torch.bool)
    if case.window:
        left, right = case.window
        mask &= (at >= at[:, None] - left) & (at <= at[:, None] + min(right, case.length))
    if case.documents:
        starts = torch.rand(case.batch, case.length) < 0.04
        ids = starts.cumsum(1) if case.documents == "packed" else torch.randint(3, starts.shape)
        tokens["documents"] = ids
        mask &= ids[:, :, None] == ids[:, None]
    if case.padding:
        first, last = (torch.rand(2, case.batch, 1) * case.length).sort(0).values
        tokens["key_mask"] = (at >= first / 2) & (at <= last) & (at % 11 != 5)
        mask &= tokens["key_mask"][:, None]
    return tokens, mask[:, None]


@contextmanager
def poisoned_memory():
    """In this mode PyTorch fills what it allocates with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def check_case(case, group=None, device="cpu"):
    cut = partial(shard, group=group, layout=case.layout)
    (heads, kv_heads), (width, v_width) = case.heads, case.widths
    sizes = {"q": (heads, width), "k": (kv_heads, width), "v": (kv_heads, v_width)}
    inputs = {x: torch.randn(case.batch, h, case.length, d) for x, (h, d) in sizes.items()}
    inputs = {name: x.to(device, case.dtype) for name, x in inputs.items()}
    if case.sinks:
        inputs["sinks"] = torch.randn(heads).to(device, case.dtype)
    tokens, mask = draw_visibility(case)
    options = {"causal": case.causal, "scale": case.scale, "softcap": case.softcap}

    def own_rows(q, k, v, sinks=None):
        if case.padding:
            hidden = ~tokens["key_mask"][:, None, :, None].to(device)
            k, v = k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.nan)
        if case.heads_inside:
            shards = [cut(x.transpose(1, 2), 1).transpose(1, 2) for x in (q, k, v)]
        else:
            shards = [cut(x, 2) for x in (q, k, v)]
        local = {name: cut(x.to(device), 1) for name, x in tokens.items()}
        out = ring_attention(
            *shards, group, window=case.window, sinks=sinks, layout=case.layout, **local, **options
        )
        assert out.dtype == case.dtype
        rows = positions(case.length, group, layout=case.layout, device=device)
        return out.new_zeros(*q.shape[:3], v_width).index_copy(2, rows, out)

    with patch.object(schedule, "SHORTEST_MESSAGE", case.message), poisoned_memory():
        ours = reference.differentiate(own_rows, inputs)
    ours = {name: x.double().contiguous() for name, x in ours.items()}
    for x in ours.values():
        dist.all_reduce(x, group=group)
    if dist.get_rank(group) == 0:
        formula = partial(reference.attention, mask=mask.to(device), **options)
        plain = reference.differentiate(formula, inputs)
        exact = reference.differentiate(formula, inputs, torch.float64)
        for name in exact:
            factor = 2 if name.startswith("result") else 3
            reference.assert_accurate(name, ours[name], plain[name], exact[name], factor)


@settings(max_examples=40, phases=[Phase.explicit, Phase.generate])
@given(case=cases)
@example(case=Case(length=1))
@example(case=Case(batch=0, documents="packed"))
@example(case=Case(widths=(0, 8)))
@example(case=Case(widths=(8, 0)))
@example(case=Case(length=1301, batch=1, heads=(2, 1), message=64))
def test_results_and_gradients_are_those_of_one_process(world, case):
    world.run(check_case, case)


def test_one_rank_for_each_device(device):
    with World(torch.cuda.device_count() if device.type == "cuda" else 1, device.type) as world:
        for dtype in reference.DTYPES:
            case = Case(dtype=dtype, window=(40, 0), documents="packed", padding=True, sinks=True)
            world.run(check_case, case, None, device.type)


def check_subgroups():
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
    check_case(Case(length=50 + rank % 2, documents="packed"), groups[rank % 2])
    with pytest.raises(ValueError, match="group must be a process group with this rank"):
        ring_attention(*torch.zeros(3, 1, 1, 4, 8), groups[1 - rank % 2])


def test_subgroups_work_side_by_side(world):
    world.run(check_subgroups)


def check_huge_logits():
    q = torch.full((1, 1, 13, 8), 1e15)
    v = shard(torch.arange(13.0).view(1, 1, 13, 1), 2).requires_grad_()
    out = ring_attention(shard(q, 2), shard(-q, 2), v)
    out.sum().backward()
    torch.testing.assert_close(out, torch.full_like(out, 6))
    torch.testing.assert_close(v.grad, torch.ones_like(v))


def test_the_sum_survives_beside_a_huge_maximum(world):
    world.run(check_huge_logits)


def check_partial_results_are_wide():
    # Each half of the values sums to more digits than bf16 holds, and the halves nearly cancel.
    v = torch.tensor([256.0, 1.0] * 12 + [-256.0, 1.0] * 12).view(1, 1, 48, 1).bfloat16()
    v = shard(v, 2).requires_grad_()
    zeros = torch.zeros_like(v)
    out = ring_attention(zeros, zeros, v)
    out.backward(v.detach())
    assert out.eq(0.5).all()
    assert v.grad.eq(0.5).all()


def test_partial_results_are_not_rounded_to_16_bits(world):
    world.run(check_partial_results_are_wide)


def check_the_gradient_of_sinks():
    # Each row gives 1128 / 49, which bf16 rounds to 23.
    v = shard(torch.arange(48.0).view(1, 1, 48, 1).bfloat16(), 2)
    zeros, sinks = torch.zeros_like(v), torch.zeros(1, requires_grad=True)
    ring_attention(zeros, zeros, v, sinks=sinks).sum().backward()
    dist.all_reduce(sinks.grad)
    assert sinks.grad.item() == pytest.approx(-48 * 1128 / 49**2, rel=1e-5)


def test_the_gradient_of_sinks_does_not_come_from_the_rounded_output(world):
    world.run(check_the_gradient_of_sinks)


def check_dropout():
    length = 96
    q = shard(torch.zeros(1, 1, length, 8), 2)
    v = shard(torch.eye(length)[None, None], 2).requires_grad_()
    dout = torch.randn(1, 1, length, length)
    attend = partial(ring_attention, dropout=0.25)
    out = checkpoint(attend, q, q, v, use_reentrant=False)
    out.backward(shard(dout, 2))
    weights = gather(out.detach(), 2)
    torch.testing.assert_close(gather(v.grad, 2), weights.mT @ dout)
    kept = weights[0, 0] > 0
    torch.testing.assert_close(weights[0, 0], kept / length / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    tiles = kept.unfold(0, 12, 12).unfold(1, 12, 12).flatten(0, 1)
    assert len(tiles.unique(dim=0)) == len(tiles)


def test_dropout_differs_between_tiles_and_repeats_under_checkpointing(world):
    world.run(check_dropout)


def check_framework():
    q, k, v = torch.randn(3, 1, 2, 37, 8)
    at = positions(37)
    turned = [AttentionGrid.rotary_embedding(shard(x, 2), at) for x in (q, k)]
    with torch.autocast("cpu", torch.bfloat16):
        out = ring_attention(*turned, shard(v, 2).bfloat16(), causal=True)
        turned = map(AttentionGrid.rotary_embedding, (q, k))
        expected = AttentionGrid.attention(*turned, v, causal=True)
    torch.testing.assert_close(gather(out, 2), expected, atol=0.02, rtol=0.02)

    x = shard(q, 2).requires_grad_()
    out = ring_attention(x, x, x)
    assert torch.equal(out, ring_attention(x, x, x))
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="ring_attention: second derivatives"):
        torch.autograd.grad((gradient * x).sum(), x)


def test_rotary_autocast_and_second_derivatives(world):
    world.run(check_framework)


def check_compiled():
    def model(x):
        return gather(ring_attention(x.sin(), x, x, causal=True).cos(), 2)

    x = shard(torch.randn(1, 2, 21, 8), 2).requires_grad_()
    results = [f(x) for f in (model, torch.compile(model, backend="eager"))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_a_compiled_model_can_call_it():
    with World(2) as world:
        world.run(check_compiled)


def train_the_example():
    return list(runpy.run_path(str(EXAMPLE))["train"](length=203, steps=12, device="cpu"))


def test_the_example_learns_on_three_ranks_what_it_learns_on_one():
    with World(1) as one, World(3) as three:
        (expected,) = one.run(train_the_example)
        assert three.run(train_the_example) == [pytest.approx(expected, abs=1e-3)] * 3
    assert expected[-1] < expected[0] - 1


def check_sharding():
    for layout in LAYOUTS:
        for length in (0, 1, 3, 8, 29):
            whole = torch.randn(2, length, 3)
            at = positions(length, layout=layout)
            x = shard(whole, -2, layout=layout).requires_grad_()
            assert torch.equal(x, whole[:, at])
            assert torch.equal(gather(at, 0, layout=layout), torch.arange(length))
            joined = gather(x, 1, layout=layout)
            assert torch.equal(joined, whole)
            joined.backward(whole * (dist.get_rank() + 1))
            torch.testing.assert_close(x.grad, whole[:, at] * sum(range(dist.get_world_size() + 1)))


def test_gather_undoes_shard(world):
    world.run(check_sharding)


def peak_bytes(length):
    """The most that the tensors of a training step take at once, its inputs included."""
    with torch.profiler.profile(profile_memory=True) as profile:
        q, k, v = (torch.randn(1, 8, len(positions(length)), 64, requires_grad=True) for _ in "qkv")
        with patch.object(schedule, "SHORTEST_MESSAGE", 32):
            out = ring_attention(q, k, v, causal=True)
        out.backward(torch.randn_like(out))
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def test_memory_falls_as_one_over_the_ranks(world):
    length = 3072
    shard_bytes = 8 * length * 64 * 4 / world.size
    # q, k, v, the output and their gradients make 8.
    assert all(8 < peak / shard_bytes < 13 for peak in world.run(peak_bytes, length))
