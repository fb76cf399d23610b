"""Sums of more terms than fp32 has digits for, and sums that a 16-bit result is too coarse for."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import patterns, reference

MI = 2**20


def constant(value, length, device):
    return torch.tensor(value, device=device).expand(1, length, 1)


def decode(value, length, state, device):
    """With k = 0 and an open gate, the output is the mean of the values so far."""
    q, k, v = (constant(x, length, device) for x in (100.0, 0.0, value))
    out, state = ag.aft_decode(q, k, v, state)
    return out[0, -1, 0].item(), state


def test_aft_decode_counts_every_token_of_millions(device):
    _, state = decode(0.0, 20 * MI, None, device)
    assert decode(1.0, 20 * MI, state, device)[0] == pytest.approx(0.5, abs=1e-6)
    for _ in range(100):
        mean, state = decode(1.0, 1, state, device)
    assert mean == pytest.approx(100 / (20 * MI + 100), rel=1e-6)
    for _ in range(2000):
        mean, state = decode(0.0, 1, state, device)
    assert mean == pytest.approx(100 / (20 * MI + 2100), rel=1e-6)


@pytest.mark.parametrize("rise", [0.0, 3.0])
@pytest.mark.parametrize("form", ["causal", "bidirectional", "decode"])
def test_aft_does_not_drift_over_millions_of_tokens(device, form, rise):
    length = 2 * MI
    k = torch.linspace(0, rise, length).view(1, -1, 1)
    v = torch.where(torch.arange(length) < MI, 0.3, 0.7).view(1, -1, 1)
    want = (k.double().softmax(1) * v).sum().item()
    inputs = constant(100.0, length, device), k.to(device), v.to(device)
    if form == "decode":
        out = ag.aft_decode(*inputs)[0]
    else:
        out = ag.aft(*inputs, causal=form == "causal")
    assert out[0, -1, 0].item() == pytest.approx(want, rel=1e-5)


def test_a_state_of_version_0_2_continues_after_two_rows_of_zeros():
    q, k, v = torch.randn(3, 1, 4, 5)
    band = torch.randn(1, 3)
    top = k[:, :2].amax(1)
    weights = (k[:, :2] - top).exp()
    stored = torch.stack([top, (weights * v[:, :2]).sum(1), weights.sum(1), k[:, 2], v[:, 2]], 1)
    out, _ = ag.aft_decode(q[:, 3:], k[:, 3:], v[:, 3:], F.pad(stored, (0, 0, 0, 2)), band=band)
    assert_close(out, ag.aft(q, k, v, band=band, causal=True)[:, 3:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("queries", "keys", "branches"),
    [(1, 103, []), (3, 2000, []), (70, 70, [patterns.dilated(8, 1), patterns.dilated(32, 2)])],
    ids=["one pass", "split keys", "two passes"],
)
def test_the_gradient_of_sinks_has_no_error_from_a_rounded_output(dtype, queries, keys, branches):
    q, dout = torch.randn(2, 2, 4, queries, 8).to(dtype)
    k, v = torch.randn(2, 2, 2, keys, 8).to(dtype)
    dlse = torch.randn(2, 4, queries) / 10

    def gradient(attention, q, k, v, sinks, **options):
        out, lse = attention(q, k, v, sinks=sinks.requires_grad_(), return_lse=True, **options)
        return torch.autograd.grad((out * dout).sum() + (lse * dlse).sum(), sinks)[0]

    sinks = torch.randn(4) + 2
    counts = sum(x.to_dense(queries, keys, 4).long() for x in branches) if branches else None
    want = gradient(reference.attention, *(x.double() for x in (q, k, v, sinks)), mask=counts)
    pattern = patterns.dilated([8, 32], [1, 2]) if branches else None
    got = gradient(ag.attention, q, k, v, sinks, pattern=pattern)
    assert (got - want).abs().max() < 1e-4 * want.abs().max()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("rates", [[1], [1, 2]])
def test_a_bias_that_is_constant_along_the_keys_acts_through_lse_and_sinks(has_sinks, rates):
    q, k, v, dout = torch.randn(4, 2, 2, 70, 8).double()
    bias, dlse = torch.randn(2, 70, 1).double().requires_grad_(), torch.randn(2, 2, 70).double()
    options = {"bias": bias, "sinks": torch.randn(2).double() if has_sinks else None}
    counts = sum(patterns.dilated(32, rate).to_dense(70, 70, 2).long() for rate in rates)
    pattern = patterns.dilated([32] * len(rates), rates)
    got = ag.attention(q, k, v, pattern, return_lse=True, **options)
    want = reference.attention(q, k, v, mask=counts, return_lse=True, **options)
    if not has_sinks:
        assert not torch.autograd.grad(got[0], bias, dout, retain_graph=True)[0].any()
    assert_close(*(torch.autograd.grad(x, bias, (dout, dlse)) for x in (got, want)))


@pytest.mark.parametrize("axes", [(300, 90), (4, 300, 90), (16, 1, 1, 90), (300, 1)])
def test_a_shared_bias_has_one_gradient_for_any_number_of_threads(axes):
    q, dout = torch.randn(2, 16, 4, 300, 8)
    k, v = torch.randn(2, 16, 4, 90, 8)
    bias, threads, results = torch.randn(axes, requires_grad=True), torch.get_num_threads(), []
    for count in (1, 2, 5, 40):  # The last gives each sequence and head a sum of its own.
        torch.set_num_threads(count)
        out = ag.attention(q, k, v, bias=bias, sinks=torch.ones(4))
        results += torch.autograd.grad(out, bias, dout)
    torch.set_num_threads(threads)
    assert all(torch.equal(x, results[0]) for x in results)
    exact = reference.attention(q.double(), k.double(), v.double(), bias=bias, sinks=torch.ones(4))
    assert_close(results[0], torch.autograd.grad(exact, bias, dout.double())[0], rtol=0, atol=5e-5)
