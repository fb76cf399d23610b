"""`attention_weights` and its gradient against the formula."""

import pytest
import torch
from torch.testing import assert_close

from AttentionGrid import attention_weights, patterns, reference
from AttentionGrid.reference import DTYPES, dtype_name
from cases import DIFFERENTIABLE, OPTIONS, Shape, draw_options

pytestmark = pytest.mark.usefixtures("poisoned")
ALL = [name for name in OPTIONS if name not in ("dropout", "return_lse")]


def check(q, k, ours, theirs):
    reference.assert_matches(
        lambda **inputs: attention_weights(**ours | inputs),
        lambda **inputs: reference.weights(**theirs | inputs)[0],
        **{"q": q, "k": k} | {name: ours[name] for name in DIFFERENTIABLE if name in ours},
    )


def check_options(names, shape, device, dtype):
    check(*shape.draw(device, dtype)[:2], *draw_options(names, shape, device, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("names", [[], ALL], ids=["plain", "all"])
def test_no_option_and_all(backend, names, dtype):
    check_options(names, Shape(), backend, dtype)


@pytest.mark.parametrize("name", ALL)
def test_each_option(device, name):
    check_options([name], Shape(), device, torch.float32)


@pytest.mark.parametrize("shape", [Shape(1, 2, 1, 600, 530, 59), Shape(1, 2, 1, 1, 4500, 8)])
def test_many_tiles(device, shape):
    check_options(["causal", "sinks"], shape, device, torch.float32)


@pytest.mark.parametrize("bias", [(9,), (5, 1), (4, 1, 9), (2, 1, 5, 9)])
def test_float64_with_a_broadcast_bias(bias):
    shape = Shape(nq=5, nk=9)
    ours, theirs = draw_options(ALL, shape, "cpu", torch.float64)
    for name, size in {"bias": bias, "relative_bias": (4, 5), "sinks": (4,)}.items():
        ours[name] = theirs[name] = torch.randn(size, dtype=torch.float64)
    check(*shape.draw("cpu", torch.float64)[:2], ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_branches_and_sorted_tokens(device, dtype):
    q, k, _ = Shape(nq=70, nk=70).draw(device, dtype)
    documents = patterns.documents(torch.randint(3, (2, 70), device=device))
    counts = sum(
        (patterns.dilated(size, rate) & documents).to_dense(70, 70, 4).long()
        for size, rate in ((8, 1), (32, 2))
    )
    sinks = {"sinks": torch.randn(4).to(q)}
    check(
        q,
        k,
        sinks | {"pattern": patterns.dilated([8, 32], [1, 2]) & documents},
        sinks | {"mask": counts},
    )


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
def test_16_bit_inputs_give_float32_precision(backend, dtype):
    q, k, _ = Shape().draw(backend, dtype)
    assert_close(
        attention_weights(q, k),
        reference.weights(q.double(), k.double())[0].float(),
        atol=1e-7,
        rtol=1e-5,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_an_entropy_has_a_gradient_beside_hidden_keys(device, dtype):
    q, k, _ = Shape().draw(device, dtype)
    weights = attention_weights(q.requires_grad_(), k, causal=True)
    infinite = -weights.detach().log() - 1
    gradients = [
        torch.autograd.grad(weights, q, upstream, retain_graph=True)
        for upstream in (infinite, infinite.nan_to_num(posinf=0))
    ]
    assert_close(*gradients)
