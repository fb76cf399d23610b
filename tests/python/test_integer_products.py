"""The forward pass in int16: 16-bit inputs, and fp32 at precision="high"."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid as ag
from AttentionGrid import patterns, reference


@pytest.fixture
def integers(backend):
    """Each instruction set. The same must hold for those that multiply floats at "high"."""
    if backend.type != "cpu":
        pytest.skip("only the CPU has integer products")


def high(q, k, v, pattern=None, **options):
    return ag.attention(q, k, v, pattern, precision="high", **options)


def to_tf32(x):
    return ((x.float().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32).double()


def assert_as_good_as_tf32(q, k, v, pattern=None, **options):
    got = high(q, k, v, pattern, **options)
    if pattern is not None:
        options["mask"] = pattern.to_dense(q.shape[2], k.shape[2], q.shape[1])
    exact = reference.attention(q.double(), k.double(), v.double(), **options)
    weights = to_tf32(reference.weights(to_tf32(q), to_tf32(k), **options)[0])
    plain = weights @ to_tf32(v).repeat_interleave(q.shape[1] // k.shape[1], 1)
    assert (got - exact).norm() <= (plain - exact).norm()


@pytest.mark.usefixtures("integers")
@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    lengths=st.tuples(st.integers(64, 230), st.integers(64, 600)),
    dims=st.tuples(st.integers(32, 131), st.integers(32, 131)),
    group=st.sampled_from([1, 3]),
    gain=st.sampled_from([0.5, 1, 3, 10]),
    pattern=st.sampled_from([None, patterns.causal(), patterns.window(37) | patterns.prefix(3)]),
    softcap=st.sampled_from([None, 20.0]),
)
def test_high_has_no_more_error_than_tf32(seed, lengths, dims, group, gain, pattern, softcap):
    torch.manual_seed(seed)
    q = gain * torch.randn(1, group, lengths[0], dims[0])
    k, v = (torch.randn(1, 1, lengths[1], dim) for dim in dims)
    assert_as_good_as_tf32(q, k, v, pattern, softcap=softcap)


def outlier_channels(q, k, v):
    q[..., 0], k[..., 0] = 3000, 0
    return q, k, v


def a_few_large_rows(q, k, v):
    q[:, :, ::7, 1], k[:, :, ::50, 2] = 500, 500
    q[..., 2], k[..., 1] = 0, 0
    return q, k, v


def a_sink_with_a_tiny_value(q, k, v):
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0, 0], v[:, :, 0] = 12, 1e-5
    return q, k, v


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize(
    "change",
    [
        outlier_channels,
        a_few_large_rows,
        a_sink_with_a_tiny_value,
        lambda q, k, v: (q * 1e25, k * 1e-25, v),
        lambda q, k, v: (q, k, v * 1e30),
        lambda q, k, v: (q, k, v * 1e-30),
        lambda q, k, v: (q, k, v * 10 ** (8 * torch.rand(400, 1) - 4)),
    ],
)
def test_hard_inputs_have_no_more_error_than_tf32(change):
    assert_as_good_as_tf32(*change(*torch.randn(3, 1, 1, 400, 64)))


@pytest.mark.usefixtures("integers")
def test_a_large_channel_of_v_takes_no_bits_from_the_others():
    q, k, v = torch.randn(3, 1, 1, 200, 64)
    v[:, :, ::2, 0] = 1e4
    assert (high(q, k, v) - ag.attention(q, k, v))[..., 1:].abs().max() < 1e-3


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("size", [1.0, -1.0])
def test_the_largest_sums_fit(size):
    q, k, v = torch.ones(3, 1, 1, 384, 64)
    out, lse = high(q, size * k, size * v, return_lse=True)
    torch.testing.assert_close(out, size * v, rtol=0, atol=1e-4)
    torch.testing.assert_close(lse, torch.full_like(lse, 8 * size + 5.950643), rtol=0, atol=2e-3)


@pytest.mark.usefixtures("integers")
def test_many_weights_below_one_step_still_count():
    q, k, v = torch.zeros(1, 1, 64, 32), torch.zeros(1, 1, 192, 32), torch.ones(1, 1, 192, 32)
    bias = torch.full((192,), -11.2)
    bias[0] = 0
    assert (high(q, k, v, bias=bias) - 1).abs().max() < 1e-4


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30, 300.0, 0.0])
def test_hidden_keys_and_later_tokens_change_no_bit(junk):
    q, k, v = torch.randn(3, 1, 2, 300, 64)
    mask = torch.rand(300) < 0.8
    before = high(q, k, v, causal=True, mask=mask)
    k[:, :, ~mask], v[:, :, ~mask] = junk, junk
    q[:, :, 211:], k[:, :, 211:], v[:, :, 211:, 3] = junk, junk, junk
    assert torch.equal(high(q, k, v, causal=True, mask=mask)[:, :, :211], before[:, :, :211])


@pytest.mark.usefixtures("integers")
def test_a_nan_reaches_the_rows_that_see_it():
    q, k, v = torch.randn(3, 1, 1, 100, 32)
    q[..., 5, 0], v[..., 80, 2], k[..., 90, 1] = torch.nan, torch.nan, torch.nan
    assert torch.equal(
        high(q, k, v, causal=True).isnan(), ag.attention(q, k, v, causal=True).isnan()
    )


@pytest.mark.usefixtures("integers")
def test_the_number_of_threads_changes_no_bit():
    q, k, v = torch.randn(3, 1, 1, 1500, 48)
    q[:, :, ::100] *= 50
    threads, results = torch.get_num_threads(), []
    for count in (1, 2, 7):
        torch.set_num_threads(count)
        results.append(high(q, k, v, patterns.window(101, 14)))
    torch.set_num_threads(threads)
    assert all(torch.equal(x, results[0]) for x in results)


@pytest.mark.usefixtures("integers")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pattern", [None, patterns.dilated([64, 256], [1, 2])])
def test_16_bit_inputs_match_the_training_pass(dtype, pattern):
    q, k, v = torch.randn(3, 2, 2, 257, 80).to(dtype)
    options = {"causal": True, "sinks": torch.randn(2), "dropout": 0.1}
    torch.manual_seed(1)
    got = ag.attention(q, k, v, pattern, **options)
    torch.manual_seed(1)
    want = ag.attention(q.float(), k.float(), v.float(), pattern, **options)
    assert (got - want).norm() < torch.finfo(dtype).eps / 2 * want.norm()


@pytest.mark.usefixtures("integers")
def test_the_default_is_pytorchs_setting_and_training_keeps_fp32():
    q, k, v = torch.randn(3, 1, 1, 64, 32)
    exact, quick = ag.attention(q, k, v), high(q, k, v)
    compiled = torch.compile(lambda: ag.attention(q, k, v), backend="eager", fullgraph=True)
    assert torch.equal(compiled(), exact)
    assert not torch.equal(quick, exact)
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.equal(ag.attention(q, k, v), quick)
        assert torch.equal(compiled(), quick)
        assert torch.equal(ag.scaled_dot_product_attention(q, k, v), quick)
        assert torch.equal(ag.attention(q, k, v, precision="highest"), exact)
        assert torch.equal(high(q.requires_grad_(), k, v), exact)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_jax_takes_precision():
    from AttentionGrid import jax as agj

    q = torch.randn(1, 1, 64, 32)
    got = agj.attention(*[q.numpy()] * 3, precision="high")
    assert torch.equal(torch.from_dlpack(got), high(q, q, q))


def test_another_precision_is_refused():
    q = torch.zeros(1, 1, 1, 1)
    with pytest.raises(ValueError, match=r"attention: precision must be .* got 'low'"):
        ag.attention(q, q, q, precision="low")
