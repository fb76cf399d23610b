"""Each op of AttentionGrid.jax against a float64 formula, or PyTorch's call of the same kernel."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import AttentionGrid
import AttentionGrid.jax as agj
from AttentionGrid import patterns, reference
from jax_support import (
    assert_close,
    assert_equal,
    in_torch,
    normal,
    to_jax,
    to_torch,
    with_gradients,
)
from pattern_cases import Grid, expressions

pytestmark = pytest.mark.usefixtures("jax_device")


def qkv(dtype=torch.float32, nq=37, nk=70, value_width=24):
    shapes = {"q": (2, 6, nq, 19), "k": (2, 2, nk, 19), "v": (2, 2, nk, value_width)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def rows(*shape):
    return {name: torch.randn(shape) for name in "qkv"}


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
def test_attention_with_every_option(dtype):
    shapes = {"bias": (6, 1, 70), "relative_bias": (6, 9), "sinks": (6,)}
    learned = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    options = {
        "causal": True,
        "scale": 0.3,
        "softcap": 4,
        "mask": torch.rand(2, 1, 37, 70) < 0.8,
        "kv_lengths": torch.tensor([70, 50]),
        "alibi_slopes": torch.rand(6) / 8,
        "return_lse": True,
    }
    ours, formula = in_torch(agj.attention, **options), partial(reference.attention, **options)
    reference.assert_matches(ours, formula, **qkv(dtype), **learned)


@pytest.mark.parametrize("decay_shape", [(1, 6, 37), (1, 6, 37, 19)])
def test_linear_attention(decay_shape):
    inputs = {name: torch.randn(1, 2, 37, 19) for name in "qk"} | {"v": torch.randn(1, 6, 37, 24)}
    inputs |= {"decay": -torch.rand(decay_shape), "beta": torch.rand(1, 6, 37)}
    inputs["state"] = torch.randn(2, 6, 19, 24)
    options = {"normalize_qk": True, "return_state": True, "offsets": torch.tensor([0, 9, 37])}
    ours = in_torch(agj.linear_attention, **options)
    reference.assert_matches(ours, partial(reference.linear_attention, **options), **inputs)


def test_causal_conv1d():
    shapes = {"x": (2, 9, 20), "weight": (20, 4), "bias": (20,), "state": (2, 3, 20)}
    options = {"activation": "silu", "return_state": True, "key_mask": torch.rand(2, 9) < 0.7}
    pair = in_torch(agj.causal_conv1d, **options), partial(reference.causal_conv1d, **options)
    reference.assert_matches(*pair, **{name: torch.randn(x) for name, x in shapes.items()})


def test_float64(jax_device):
    if jax_device.type != "cpu":
        pytest.skip("CUDA has no float64")
    with jax.enable_x64():
        ours = in_torch(agj.attention, kv_lengths=torch.tensor([70, 9]))
        formula = partial(reference.attention, kv_lengths=torch.tensor([70, 9]))
        reference.assert_matches(ours, formula, **qkv(torch.float64))


@settings(max_examples=8)
@given(expression=expressions, seed=st.integers(0, 999))
def test_random_patterns(expression, seed):
    torch.manual_seed(seed)
    pattern, count = Grid(2, 6, 37, 70, torch.device("cpu")).build(expression)
    ours = in_torch(jax.jit(agj.attention), pattern=pattern)
    reference.assert_matches(ours, partial(reference.attention, mask=count), **qkv())


def test_rules_take_jax_arrays_and_tracers():
    q, k, v = normal(*[(2, 2, 40, 8)] * 3)
    ids, real = jnp.arange(80, dtype=jnp.uint8).reshape(2, 40) // 11, jnp.arange(40) % 3

    def make(ids, real):
        return patterns.documents(ids) & patterns.padding(real) | patterns.prefix(real[1])

    visible = (ids[:, None, :, None] == ids[:, None, None]) & (real > 0) | (jnp.arange(40) < 1)
    pattern = make(ids, real)
    assert_equal(pattern.to_dense(40, 40), visible)
    assert pattern.density(40, 40) == pytest.approx(float(visible.mean()))
    with pytest.raises(IndexError, match="plot: batch must be from -2 to 1, got 2"):
        pattern.plot(40, 40, batch=2)
    image = pattern.plot(40, 40, batch=1, ax=Figure().subplots()).images[0].get_array()
    assert_equal(image, visible[1, 0])
    traced = jax.jit(lambda *arrays: agj.attention(q, k, v, make(*arrays)))(ids, real)
    assert_close(traced, agj.attention(q, k, v, mask=visible))


def mask(*shape):
    return torch.rand(shape) < 0.8


SAME_KERNEL = {
    "attention": lambda: (qkv(nq=1, nk=300), {}),
    "aft": lambda: (rows(2, 50, 20), {"key_mask": mask(2, 50)}),
    "aft, local": lambda: (rows(2, 50, 20) | {"band": torch.randn(50, 7)}, {"causal": True}),
    "aft, full": lambda: (rows(2, 50, 20) | {"bias": torch.randn(50, 50)}, {}),
    "aft_conv": lambda: (
        rows(2, 5, 7, 8) | {"k": torch.randn(2, 5, 7, 2), "kernel": torch.randn(2, 3, 5)},
        {"key_mask": mask(2, 5, 7)},
    ),
    "fused_landmark_attention": lambda: (qkv(), {"is_mem": ~mask(2, 70), "key_mask": mask(70)}),
    "fused_landmark_attention, top_k": lambda: (
        qkv(),
        {"is_mem": None, "block_size": 8, "top_k": 2, "sm_scale": 0.4},
    ),
    "hierarchical_attention": lambda: (qkv(nq=70), {"block_size": 4, "key_mask": mask(2, 70)}),
    "hierarchical_attention, causal": lambda: (qkv(), {"causal": True, "scale": 0.1}),
    "rotary_embedding": lambda: (
        {"x": torch.randn(2, 3, 9, 16)},
        {"positions": torch.randint(99, (2, 9)), "rotary_dim": 8, "interleaved": True},
    ),
    "rotary_embedding, tables": lambda: (
        {"x": torch.randn(2, 3, 9, 16)},
        {"positions": 2, "tables": tuple(torch.randn(2, 11, 4))},
    ),
    # XLA's threads flush denormals, which must not reach the small values of float16.
    "rotary_embedding, tiny": lambda: (
        {"x": (torch.randn(2, 3, 9, 16) * 1e-5).half()},
        {"positions": 5, "base": 50},
    ),
    "soft_top_k": lambda: ({"scores": torch.randn(2, 3, 20)}, {"k": 4, "mask": mask(20)}),
}


@pytest.mark.parametrize("case", SAME_KERNEL)
def test_results_and_gradients_equal_those_under_pytorch(case):
    name, (inputs, options) = case.partition(",")[0], SAME_KERNEL[case]()
    ours = in_torch(getattr(agj, name), **options)
    theirs = partial(getattr(AttentionGrid, name), **options)
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0)
    exactly(reference.differentiate(ours, inputs), reference.differentiate(theirs, inputs))
    with torch.no_grad():
        exactly(ours(**inputs)[0], theirs(**inputs))


def test_top_k_and_neighborhood_attention_equal_those_under_pytorch():
    def run(library, q, k, v):
        indices = library.top_keys(q, k[:, 0], q[..., 0], 5)
        pattern = patterns.selected(indices[:, None]) | patterns.neighborhood((7, 10), 3)
        return library.attention(q, k, v, pattern)

    ours = in_torch(lambda q, k, v: jax.jit(partial(run, agj))(q, k, v))
    inputs = qkv()
    expected = reference.differentiate(partial(run, AttentionGrid), inputs)
    torch.testing.assert_close(reference.differentiate(ours, inputs), expected, rtol=0, atol=0)


def test_weights_and_their_gradients_are_those_of_the_formula():
    q, k, _ = qkv().values()
    weights = partial(agj.attention_weights, pattern=patterns.causal(), softcap=3.0)
    leaves = [x.double().requires_grad_() for x in (q, k)]
    exact, _ = reference.weights(*leaves, causal=True, softcap=3.0)
    gradients = torch.autograd.grad(
        exact, leaves, to_torch(normal(exact.shape, seed=1)[0]).double()
    )
    expected = exact.detach().numpy(), tuple(x.numpy() for x in gradients)
    assert_close(with_gradients(weights)(to_jax(q), to_jax(k)), expected)


def test_aft_decodes_what_the_full_pass_gives():
    q, k, v, band = normal(*[(2, 20, 8)] * 3, (1, 5))
    first, state = agj.aft_decode(q[:, :13], k[:, :13], v[:, :13], band=band)
    second, _ = agj.aft_decode(q[:, 13:], k[:, 13:], v[:, 13:], state, band=band)
    assert_close(jnp.concatenate([first, second], 1), agj.aft(q, k, v, band=band, causal=True))


def test_merging_two_sets_of_keys_gives_attention_over_both():
    def merged(q, k, v):
        halves = (slice(25), slice(25, None))
        parts = [agj.attention(q, k[:, :, x], v[:, :, x], return_lse=True) for x in halves]
        return agj.merge_attention(*zip(*parts, strict=True))

    formula = partial(reference.attention, return_lse=True)
    reference.assert_matches(in_torch(jax.jit(merged)), formula, **qkv())


@pytest.mark.parametrize(
    "op",
    [
        partial(agj.attention, causal=True),
        partial(agj.fused_landmark_attention, is_mem=None, block_size=8),
        agj.hierarchical_attention,
        lambda q, k, v, **layout: agj.rotary_embedding(q, jnp.int32(3), **layout),
    ],
)
def test_tokens_may_come_before_heads(op):
    def transposed(*arrays):
        return op(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)

    arrays = normal((2, 50, 4, 8), (2, 50, 2, 8), (2, 50, 2, 12))
    ours, expected = (with_gradients(f) for f in (partial(op, layout="BNHD"), transposed))
    assert_equal(jax.jit(ours)(*arrays), jax.jit(expected)(*arrays))


def test_dropout_follows_its_key_and_has_the_same_mask_backward():
    q, k = normal(*[(1, 2, 64, 8)] * 2)
    identity = jnp.broadcast_to(jnp.eye(64), (1, 2, 64, 64))

    def dropped(key):
        attend = partial(agj.attention, q, k, dropout=0.25, dropout_rng=key)
        return with_gradients(jax.checkpoint(attend))(identity)

    out, (grad_v,) = dropped(jax.random.key(0))
    assert_close(out, (out != 0) * agj.attention_weights(q, k) / 0.75)
    assert float((out == 0).mean()) == pytest.approx(0.25, abs=0.02)
    assert_close(grad_v, out.mT @ normal(out.shape, seed=1)[0])
    assert_equal(dropped(jax.random.PRNGKey(0))[0], out)
    assert not (dropped(jax.random.key(1))[0] == out).all()


@pytest.mark.parametrize("axis", range(4))
def test_an_empty_axis(axis):
    shape = [0 if index == axis else 3 for index in range(4)]
    out, gradients = with_gradients(agj.attention)(*normal(shape, shape, shape))
    assert all(x.shape == tuple(shape) for x in (out, *gradients))


def test_the_drop_in_has_the_signature_of_jax():
    def parameters(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert parameters(agj.dot_product_attention) == parameters(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "return_residual": True},
        {"local_window_size": 5, "implementation": "xla"},
        {"local_window_size": (30, 2), "query_seq_lengths": jnp.array([7, 99])},
        {"key_value_seq_lengths": jnp.array([7, 99]), "is_causal": True},
        {"mask": jnp.arange(45) % 3 > 0},
    ],
    ids=lambda options: ", ".join(options),
)
def test_the_drop_in_gives_what_jax_gives(options):
    def run(function):
        def attend(q, k, v, bias, scale):
            return function(q, k, v, bias, scale=scale, **options)

        arrays = normal((2, 33, 4, 8), (2, 45, 2, 8), (2, 45, 2, 8), (4, 33, 45))
        return jax.jit(with_gradients(attend))(*arrays, 0.3)

    assert_close(run(agj.dot_product_attention), run(jax.nn.dot_product_attention))


def test_the_drop_in_without_a_batch_axis():
    arrays = [to_torch(x).numpy() for x in normal(*[(9, 2, 8)] * 3)]
    ours = agj.dot_product_attention(*arrays, return_residual=True)
    assert_close(ours, jax.nn.dot_product_attention(*arrays, return_residual=True))
