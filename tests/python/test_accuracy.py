"""Results and gradients against the float64 reference, on every back end."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid
from AttentionGrid.reference import DTYPES, dtype_name
from cases import (
    DIFFERENTIABLE,
    OPTIONS,
    Shape,
    check,
    check_options,
    draw_options,
    seeded_attention,
)

pytestmark = pytest.mark.usefixtures("poisoned")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
DECODE = Shape(heads=8, nq=2, nk=300, width=64)


@each_dtype
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("shape", [Shape(), DECODE], ids=["prefill", "decode"])
def test_each_option(backend, shape, option, dtype):
    check_options([option], shape, backend, dtype)


@pytest.mark.parametrize("options", list(combinations(OPTIONS, 2)), ids="+".join)
def test_each_pair_of_options(device, options):
    check_options(options, Shape(), device, torch.float32)
    check_options(options, Shape(width=64), device, torch.bfloat16)
    check_options(options, DECODE, device, torch.float16)


@each_dtype
def test_all_options_at_once(backend, dtype):
    check_options(OPTIONS, Shape(nq=130, nk=200), backend, dtype)


@each_dtype
@pytest.mark.parametrize("tile", [2, 16, 32, 64, 96, 128, 192])
def test_lengths_around_a_tile(backend, tile, dtype):
    for length in (tile - 1, tile, tile + 1):
        shape = Shape(batch=1, heads=2, nq=length, nk=length, width=32)
        check_options([], shape, backend, dtype)
        check_options(["causal"], shape, backend, dtype)


@each_dtype
@pytest.mark.parametrize(
    "widths", [(1, 1), (59, 59), (64, 64), (128, 128), (192, 128), (7, 300), (256, 256), (512, 512)]
)
def test_head_widths(backend, widths, dtype):
    for nq in (1, 67):
        check_options(["causal"], Shape(1, 2, 1, nq, 131, *widths), backend, dtype)


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (5, 1), (3, 3), (32, 1)])
def test_head_groups(backend, heads, kv_heads, dtype):
    for nq in (1, 40):
        check_options(["alibi_slopes"], Shape(2, heads, kv_heads, nq, 50), backend, dtype)


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [Shape(1, 1, 1, 700, 700, 64), Shape(1, 4, 1, 1, 5000, 128), Shape(1, 1, 1, 900, 40, 16)],
    ids=["square", "long cache", "more queries than keys"],
)
def test_many_tiles(backend, shape, dtype):
    check_options(["causal", "return_lse"], shape, backend, dtype)


@pytest.mark.parametrize(
    "axes",
    [(), (101,), (70, 1), (70, 101), (4, 1, 1), (2, 1, 1, 101), (2, 1, 70, 101), (2, 4, 70, 101)],
)
def test_broadcast_mask_and_bias(backend, axes):
    inputs = Shape().draw(backend)
    check(*inputs, {"mask": torch.rand(axes, device=backend) < 0.8})
    check(*inputs, {"bias": torch.randn(axes, device=backend)})


def test_float32_bias_and_slopes_for_each_sequence_beside_bfloat16(backend):
    options = {"bias": torch.randn(70, 101), "alibi_slopes": torch.rand(2, 4) / 8}
    check(*Shape().draw(backend, torch.bfloat16), {k: x.to(backend) for k, x in options.items()})


def test_minus_infinity_in_a_bias_hides_a_key(backend):
    bias = torch.randn(70, 101).masked_fill(torch.rand(70, 101) < 0.5, -torch.inf)
    bias[3] = -torch.inf
    check(*Shape().draw(backend), {"bias": bias.to(backend), "return_lse": True})


@st.composite
def shapes(draw):
    kv_heads = draw(st.integers(1, 3))
    return Shape(
        batch=draw(st.integers(1, 2)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        nq=draw(st.integers(1, 4) | st.integers(1, 150)),
        nk=draw(st.integers(2, 220)),
        width=draw(st.integers(1, 80)),
        value_width=draw(st.none() | st.integers(1, 80)),
    )


@settings(max_examples=40)
@given(shapes(), st.sets(st.sampled_from(OPTIONS)), st.sampled_from(DTYPES), st.integers(0, 2**16))
def test_random_shapes_and_options(backend, shape, options, dtype, seed):
    torch.manual_seed(seed)
    check_options(options, shape, backend, dtype)


def test_float64_matches_the_reference():
    check_options(OPTIONS, Shape(), "cpu", torch.float64)


def test_gradcheck():
    shape = Shape(1, 2, 1, 3, 5, 2)
    options, _ = draw_options(OPTIONS, shape, "cpu")

    def function(q, k, v, *learned):
        return seeded_attention(
            q, k, v, **options | dict(zip(DIFFERENTIABLE, learned, strict=True))
        )

    inputs = [*shape.draw("cpu"), *(options[name] for name in DIFFERENTIABLE)]
    assert torch.autograd.gradcheck(function, [x.double().requires_grad_() for x in inputs])


def test_only_the_log_sum_exp_is_used(device):
    q, k, v = (x.requires_grad_() for x in Shape(kv_heads=4).draw(device))
    _, lse = AttentionGrid.attention(q, k, v, scale=0.25, return_lse=True)
    upstream = torch.randn_like(lse)
    ours = torch.autograd.grad(lse, (q, k, v), upstream)
    expected = torch.autograd.grad((q @ k.mT / 4).logsumexp(-1), (q, k), upstream)
    torch.testing.assert_close(ours, (*expected, torch.zeros_like(v)))
