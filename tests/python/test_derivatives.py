"""The values of forward-mode and second derivatives."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid as ag
from AttentionGrid import patterns, reference
from AttentionGrid.reference import DTYPES, dtype_name
from cases import DIFFERENTIABLE, OPTIONS, Shape, draw_options, dropout_gains, seeded_attention
from derivatives import all_derivatives, assert_derivatives_match, assert_gradchecks_pass
from pattern_cases import Grid, expressions

F64 = torch.float64
BESIDE_PATTERNS = sorted({*OPTIONS} - {"window", "padding", "kv_lengths"})
some_options, seeds = st.sets(st.sampled_from(BESIDE_PATTERNS), max_size=5), st.integers(0, 2**16)


def draw_case(names, shape, dtype, expression=None, weights=False):
    """Our function, its formula, and their differentiable inputs."""
    names = {*names} - ({"dropout", "return_lse"} if weights else set())
    ours, theirs = draw_options(names, shape, "cpu", dtype)
    if expression is not None:
        grid = Grid(shape.batch, shape.heads, shape.nq, shape.nk, "cpu")
        ours["pattern"], count = grid.build(expression)
        theirs["mask"] = count * theirs.get("mask", 1)
    if "dropout" in names:
        theirs["gains"] = dropout_gains(shape, "cpu")
    inputs = dict(zip("qk" if weights else "qkv", shape.draw("cpu", dtype), strict=False))
    wide = dtype if dtype is F64 else None
    inputs |= {name: ours[name].to(wide) for name in DIFFERENTIABLE if name in ours}
    if weights:
        function = partial(ag.attention_weights, **ours)
        return function, lambda **x: reference.weights(**theirs | x)[0], inputs
    return partial(seeded_attention, **ours), partial(reference.attention, **theirs), inputs


def check(*arguments, **keywords):
    function, formula, inputs = draw_case(*arguments, **keywords)
    assert_derivatives_match(function, formula, **inputs)


@pytest.mark.parametrize("dtype", [*DTYPES, F64], ids=dtype_name)
def test_all_options_on_each_instruction_set(backend, dtype):
    if backend.type == "cuda":
        pytest.skip("runs only on the CPU")
    check(OPTIONS, Shape(1, nq=37, nk=203, width=19, value_width=33), dtype)


@pytest.mark.parametrize("name", ["none", *OPTIONS])
def test_each_option(name):
    check([name], Shape(nq=35, nk=50), F64)


@pytest.mark.usefixtures("poisoned")
@settings(max_examples=20)
@given(expressions, st.tuples(*[st.integers(2, 210)] * 2), some_options, st.booleans(), seeds)
def test_random_patterns_and_options(expression, size, names, weights, seed):
    torch.manual_seed(seed)
    check(names, Shape(2, 2, 1 + seed % 2, *size, 8), F64, expression, weights)


@settings(max_examples=15)
@given(expressions, st.tuples(*[st.integers(2, 12)] * 2), some_options, st.booleans(), seeds)
def test_gradchecks_on_random_patterns_and_options(expression, size, names, weights, seed):
    torch.manual_seed(seed)
    function, _, inputs = draw_case(names, Shape(2, 2, 1, *size, 3), F64, expression, weights)
    # The vmap that batches tangents refuses to draw random numbers, for PyTorch's dropout too.
    with mock.patch("AttentionGrid.ops.operator.draw_seed", return_value=torch.tensor([seed])):
        assert_gradchecks_pass(function, **inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_weights(dtype):
    check(OPTIONS, Shape(1, nq=20, nk=530), dtype, weights=True)


@pytest.mark.parametrize("shape", [(9, 14), (2, 1, 1, 14), (4, 9, 1), (1,)], ids=str)
def test_a_broadcast_bias(shape):
    q, k, v = Shape(nq=9, nk=14).draw("cpu", F64)
    inputs = {"bias": torch.randn(shape, dtype=F64), "sinks": torch.randn(4, dtype=F64)}
    functions = (partial(f, return_lse=True) for f in (ag.attention, reference.attention))
    assert_derivatives_match(*functions, q=q, k=k, v=v, **inputs)


@pytest.mark.parametrize("name", ["q", "k", "v", *DIFFERENTIABLE])
def test_one_input_alone(name):
    function, formula, inputs = draw_case([*DIFFERENTIABLE, "softcap"], Shape(nq=9, nk=14), F64)
    functions = (partial(f, **inputs) for f in (function, formula))
    assert_derivatives_match(*functions, **{name: inputs[name]})


@pytest.mark.parametrize("size", ["batch", "nq", "nk", "width", "value_width"])
@pytest.mark.parametrize("weights", [False, True])
def test_empty_sizes(size, weights):
    shape = Shape(**{"nq": 3, "nk": 4, size: 0})
    check(["sinks", "return_lse"], shape, F64, weights=weights)


# These take each branch of the backward pass's schedule: shared runs, KV splits and shards.
@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (Shape(1, 2, 1, 600, 600, 16), ["causal", "relative_bias", "sinks", "dropout"]),
        (Shape(1, 2, 1, 5, 2400, 16), ["sinks", "return_lse"]),
        (Shape(16, 1, 1, 70, 90, 16), ["bias"]),
    ],
    ids=["runs", "splits", "shards"],
)
def test_any_number_of_threads_gives_the_same_bits(shape, names):
    function, formula, inputs = draw_case(names, shape, torch.float32)
    assert_derivatives_match(function, formula, **inputs)
    found, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            found.append(all_derivatives(function, inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_what_is_hidden_may_be_nan():
    q, k, v = Shape(nq=9, nk=14).draw("cpu")
    q_kept, k_kept = torch.arange(9) % 3 > 0, torch.arange(14) % 4 > 0
    pattern = patterns.from_mask(q_kept[:, None] & k_kept)

    def spoiled(filler):
        def call(q, k, v):  # The tangents and the upstream gradient get the filler too.
            rows, keys = (torch.where(x, 1, filler)[:, None] for x in (q_kept, k_kept))
            q, k, v = (Scaled.apply(*x) for x in ((q, rows), (k, keys), (v, keys)))
            return ag.attention(q, k, v, pattern, softcap=2.0)

        return all_derivatives(call, {"q": q, "k": k, "v": v})

    torch.testing.assert_close(spoiled(torch.nan), spoiled(0.0), rtol=0, atol=0)


class Scaled(torch.autograd.Function):
    """Scales a value and its tangent, and passes a gradient on as it is."""

    @staticmethod
    def forward(x, factor):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * ctx.factor


def test_nan_in_a_tangent_reaches_just_the_queries_that_see_it():
    q, k, v = Shape(nq=9, nk=9).draw("cpu")
    direction = torch.ones_like(v).index_fill(2, torch.tensor(5), torch.nan)
    _, tangent = torch.func.jvp(partial(ag.attention, q, k, causal=True), (v,), (direction,))
    assert tangent[:, :, :5].isfinite().all()
    assert tangent[:, :, 5:].isnan().all()


def merged_by(merge):
    return lambda **x: merge([x["a"], x["b"], x["c"]], list(x["lses"]))


@pytest.mark.parametrize("dtype", [*DTYPES, F64], ids=dtype_name)
def test_merging(dtype):
    inputs = {name: torch.randn(1, 2, 3, 4).to(dtype) for name in "abc"}
    inputs["lses"] = torch.randn(3, 1, 2, 3, dtype=F64 if dtype is F64 else torch.float32)
    inputs["lses"][0, :, :, 1] = -torch.inf
    ours = merged_by(ag.merge_attention)
    # The formula's logsumexp has no second derivative beside -inf.
    formula = merged_by(lambda x, lses: reference.merge_attention(x, [y.clamp(-99) for y in lses]))
    assert_derivatives_match(ours, formula, **inputs)
    if dtype is F64:
        assert_gradchecks_pass(ours, **inputs)


@pytest.mark.parametrize("dtype", [*DTYPES, F64], ids=dtype_name)
def test_rotary_embedding(dtype):
    def cubed(rotate):
        return lambda x: rotate(x, 5, rotary_dim=4, interleaved=True) ** 3

    x = torch.randn(1, 2, 5, 6).to(dtype)
    assert_derivatives_match(cubed(ag.rotary_embedding), cubed(reference.rotary_embedding), x=x)
    if dtype is F64:
        assert_gradchecks_pass(cubed(ag.rotary_embedding), x=x)
        assert_gradchecks_pass(ag.rotary_embedding, x=x)
