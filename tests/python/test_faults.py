"""Inputs that have broken attention kernels, each with its right value.

In a ramp q = k = 0 and v[j] = j, so an output is the mean index of the keys that its row sees.
"""

import pytest
import torch

import AttentionGrid
from AttentionGrid import attention, patterns, scaled_dot_product_attention
from AttentionGrid.reference import DTYPES, dtype_name
from cases import RATE, Shape, check, dropout_gains, seeded_attention

pytestmark = pytest.mark.usefixtures("poisoned")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def ramp(nq, nk, device, dtype=torch.float32, width=8):
    q, k = torch.zeros(1, 1, nq, width), torch.zeros(1, 1, nk, width)
    v = torch.arange(nk).view(1, 1, nk, 1).repeat(1, 1, 1, width)
    return [x.to(device, dtype).requires_grad_() for x in (q, k, v)]


def assert_rows(x, expected):
    expected = torch.tensor(expected).to(x)[:, None].expand(-1, x.shape[-1])
    torch.testing.assert_close(x.detach()[0, 0], expected)


def assert_output(expected, *inputs, **options):
    """With gradients and without, which can take different kernels."""
    assert_rows(attention(*inputs, **options), expected)
    with torch.no_grad():
        assert_rows(attention(*inputs, **options), expected)


def with_gradients(q, k, v, upstream, **options):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*inputs, **options)
    return out, attention(q, k, v, **options), *torch.autograd.grad(out, inputs, upstream)


@each_dtype
def test_a_row_that_sees_nothing(backend, dtype):
    q, k, v = ramp(2, 4, backend, dtype)
    mask = torch.tensor([[True], [False]], device=backend).repeat(1, 4)
    assert_output([1.5, 0], q, k, v, mask=mask)
    out, lse = attention(q, k, v, mask=mask, return_lse=True)
    assert lse[0, 0, 1] == -torch.inf
    out[:, :, 1].sum().backward()
    assert all(x.grad.count_nonzero() == 0 for x in (q, k, v))


def test_the_first_tiles_are_empty(backend):
    behind = torch.arange(640, device=backend)[:, None] - torch.arange(640, device=backend)
    out = attention(*ramp(640, 640, backend), mask=(behind >= 0) & (behind < 10))
    assert_rows(out[:, :, -1:], [634.5])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float32, -1e9), (torch.bfloat16, -1e9), *((x, torch.finfo(x).min) for x in DTYPES)],
)
def test_a_huge_finite_bias_is_an_ordinary_bias(backend, dtype, value):
    q, k, v = ramp(1, 4, backend, dtype)
    bias = torch.full((1, 4), value, dtype=dtype, device=backend)
    assert_output([1.5], q, k, v, bias=bias)
    attention(q, k, v, bias=bias).sum().backward()
    assert_rows(v.grad, [0.25] * 4)


@each_dtype
def test_huge_scores(backend, dtype):
    q, k, v = ramp(1, 4, backend, dtype)
    assert_output([1.5], q + 200, k - 200, v)
    attention(q + 200, k - 200, v).sum().backward()
    assert_rows(v.grad, [0.25] * 4)


@each_dtype
@pytest.mark.parametrize("scale", [0, -1])
def test_a_scale_that_is_not_positive(backend, scale, dtype):
    assert_output([0, 0.5, 1, 1.5], *ramp(4, 4, backend, dtype), causal=True, scale=scale)
    check(*Shape(width=8).draw(backend, dtype), {"causal": True, "scale": scale})


@each_dtype
@pytest.mark.parametrize("nq", [1, 70])
@pytest.mark.parametrize("how", ["padding", "mask", "dense mask", "bias", "kv_lengths", "window"])
def test_nan_in_keys_that_no_query_sees(backend, how, nq, dtype):
    q, k, v = Shape(nq=nq, nk=150, width=64).draw(backend, dtype)
    j, lengths = torch.arange(150, device=backend), torch.tensor([131, 77], device=backend)
    seen = {"kv_lengths": j < lengths[:, None], "window": j >= 150 - nq - 9}.get(how, j % 7 != 3)
    seen = seen.expand(2, -1)
    options = {
        "padding": {"pattern": patterns.padding(seen)},
        "mask": {"mask": seen[:, None, None]},
        "dense mask": {"mask": seen[:, None, None].repeat(1, 1, nq, 1)},
        "bias": {"bias": seen[:, None, None].to(dtype).log()},
        "kv_lengths": {"kv_lengths": lengths},
        "window": {"pattern": patterns.window(9)},
    }[how]
    upstream = torch.randn_like(q)
    spoiled = [x.masked_fill(~seen[:, None, :, None], torch.nan) for x in (k, v)]
    torch.testing.assert_close(
        with_gradients(q, *spoiled, upstream, **options),
        with_gradients(q, k, v, upstream, **options),
        **({} if dtype is torch.float32 else {"atol": 4 * torch.finfo(dtype).eps, "rtol": 0.02}),
    )


@each_dtype
@pytest.mark.parametrize("nq", [3, 70])
def test_nan_in_a_query_stays_in_its_row(backend, nq, dtype):
    q, k, v = Shape(nq=nq, width=64).draw(backend, dtype)
    expected = attention(q, k, v, causal=True)
    q[1, 2, 1, 5] = expected[1, 2, 1] = torch.nan
    torch.testing.assert_close(attention(q, k, v, causal=True), expected, equal_nan=True)


def test_tokens_after_the_last_packed_sequence(backend):
    pattern = patterns.packed(torch.tensor([0, 3, 6], device=backend))
    assert_output([1, 1, 1, 4, 4, 4, 0, 0], *ramp(8, 8, backend), pattern)


def test_the_two_causal_rules(backend):
    assert_output([1.5, 2], *ramp(2, 5, backend), causal=True)
    assert_rows(scaled_dot_product_attention(*ramp(2, 5, backend), is_causal=True), [0, 0.5])


def test_a_window_includes_both_ends(backend):
    assert_output([0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5], *ramp(8, 8, backend), patterns.window(3))


@pytest.mark.parametrize("axis", ["batch", "heads", "nq", "nk", "width", "value_width"])
def test_an_empty_axis(backend, axis):
    sizes = {"value_width": 4, "kv_heads": 1, axis: 0}
    shape = Shape(**sizes)
    bias = torch.randn(shape.nq, shape.nk, device=backend)
    check(*shape.draw(backend), {"causal": True, "bias": bias, "return_lse": True})


LAYOUTS = {
    "tokens outside heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "transposed": lambda x: x.mT.contiguous().mT,
    "stepped rows": lambda x: x.repeat_interleave(2, dim=2)[:, :, ::2],
    "stepped columns": lambda x: x.repeat_interleave(3, dim=3)[..., ::3],
    "expanded batch": lambda x: x[:1].expand_as(x),
    "expanded rows": lambda x: x[:, :, :1].expand_as(x),
    "expanded columns": lambda x: x[..., :1].expand_as(x),
    "odd offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_a_contiguous_copy(backend, layout, dtype):
    for nq in (1, 37):
        q, k, v = Shape(nq=nq, nk=45, width=32).draw(backend, dtype)
        bias = torch.randn(2, 4, nq, 45).to(q)
        inputs = {"q": q, "k": k, "v": v, "upstream": torch.randn_like(q)}
        inputs |= {"bias": bias, "mask": bias > -1}
        for name, x in inputs.items():
            strided = LAYOUTS[layout](x)
            tolerance = 16 * torch.finfo().eps if dtype is torch.float32 else torch.finfo(dtype).eps
            torch.testing.assert_close(
                with_gradients(**inputs | {name: strided}),
                with_gradients(**inputs | {name: strided.contiguous().clone()}),
                atol=4 * tolerance,
                rtol=4 * tolerance,
            )


@pytest.mark.parametrize("shape", [Shape(65536, 1, 1, 2, 3, 8), Shape(1, 65536, 32768, 2, 3, 8)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(device, shape):
    check(*shape.draw(device, torch.bfloat16), {"causal": True})


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stride_of_two_to_the_thirty(device, axis):
    # On the CPU only the pages that are touched take memory.
    memory = torch.UntypedStorage(2 * (2**31 + 4096), device=device)
    strides = [2**30 if index == axis else x for index, x in enumerate([576, 192, 64, 1])]
    x = torch.tensor([], dtype=torch.bfloat16, device=device).set_(
        memory, 0, (3, 3, 3, 64), strides
    )
    x.copy_(torch.randn(x.shape))
    torch.testing.assert_close(with_gradients(x, x, x, x), with_gradients(*[x.contiguous()] * 4))


@pytest.mark.slow
def test_more_than_two_to_the_thirty_one_elements(device):
    q, k, v = Shape(1, 1, 1, 4096, 4, 128).draw(device, torch.bfloat16)
    heads = 2**31 // q.numel() + 1
    out = attention(q.expand(1, heads, -1, -1).contiguous(), k, v)
    for head in (0, heads // 2, heads - 1):
        torch.testing.assert_close(out[:, head : head + 1], attention(q, k, v))


def test_dropout_keeps_the_stated_share_independently(backend):
    kept = (dropout_gains(Shape(2, 2, 1, 256, 256), backend) > 0).double() - (1 - RATE)
    variance = RATE * (1 - RATE)
    assert abs(kept.mean()) < 4 * (variance / kept.numel()) ** 0.5
    for axis in range(4):
        assert abs((kept * kept.roll(1, axis)).mean()) < 6 * variance / kept.numel() ** 0.5


def test_dropout_follows_the_generator(device):
    inputs = Shape().draw(device)
    first = seeded_attention(*inputs, dropout=0.5)
    assert not torch.equal(first, attention(*inputs, dropout=0.5))
    assert torch.equal(first, seeded_attention(*inputs, dropout=0.5))
    assert attention(*inputs, dropout=1.0).count_nonzero() == 0


@pytest.mark.parametrize("isa", AttentionGrid.available_isas())
def test_a_single_key_gives_its_logit_no_gradient(isa):
    previous = AttentionGrid.current_isa()
    AttentionGrid.use_isa(isa)
    try:
        q, k, v = (torch.randn(1, 2, n, 59, requires_grad=True) for n in (300, 1, 1))
        dq, dk = torch.autograd.grad(attention(q, k, v), (q, k), torch.randn_like(q))
    finally:
        AttentionGrid.use_isa(previous)
    assert dq.count_nonzero() == dk.count_nonzero() == 0


def test_a_lone_key_gives_no_gradient_to_its_query_under_dropout():
    q, k, v = torch.randn(3, 2, 4, 40, 16, requires_grad=True).unbind()
    out = attention(q, k, v, patterns.window(0), dropout=0.3)
    assert not any(x.any() for x in torch.autograd.grad(out, (q, k), torch.randn_like(out)))
