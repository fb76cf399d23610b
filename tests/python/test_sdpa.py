"""The drop-in against PyTorch's own function."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from AttentionGrid import reference, scaled_dot_product_attention


def check(device, leading, mask=None, nq=5, nk=7, **options):
    sizes = {"query": (nq, 8), "key": (nk, 8), "value": (nk, 6)}
    inputs = {
        name: torch.randn(*axes, *size, device=device)
        for axes, (name, size) in zip(leading, sizes.items(), strict=True)
    }
    if mask is not None:
        (inputs if mask.is_floating_point() else options)["attn_mask"] = mask.to(device)
    with sdpa_kernel(SDPBackend.MATH):
        reference.assert_matches(
            lambda **x: scaled_dot_product_attention(**x, **options),
            lambda **x: functional.scaled_dot_product_attention(**x, **options),
            **inputs,
        )


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 3), (2, 3), (2, 3)],
        [(2, 3, 4), (2, 3, 4), (2, 3, 4)],
        [(2, 1, 2, 3), (2, 1, 2, 3), (2, 1, 2, 3)],
        [(2, 3), (1, 3), (1, 3)],
        [(2, 3), (2, 1), (2, 1)],
        [(1, 1), (2, 3), (2, 3)],
        [(2, 3), (2, 1), (1, 3)],
        [(2, 3), (), (3,)],
        [(3,), (3,), (2, 1)],
        [(2, 1, 4), (3, 1), (2, 3, 4)],
    ],
    ids=str,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_ranks_and_broadcasting(device, leading, is_causal):
    check(device, leading, is_causal=is_causal, scale=0.7)


@pytest.mark.parametrize(
    "leading",
    [
        [(2, 6), (2, 2), (2, 2)],
        [(6,), (3,), (3,)],
        [(2, 6), (2, 2), (2, 3)],
        [(2, 8), (1, 2), (2, 4)],
        [(2, 2, 6), (2, 1, 3), (2, 2, 3)],
    ],
    ids=str,
)
def test_grouped_heads(device, leading):
    check(device, leading, enable_gqa=True)


@pytest.mark.parametrize(
    ("leading", "axes"),
    [
        ((), (5, 7)),
        ((3,), (3, 1, 7)),
        ((2, 3), (2, 1, 5, 7)),
        ((2, 3), (3, 5, 7)),
        ((2, 3, 4), (3, 1, 5, 7)),
        ((2, 3, 4), (2, 1, 4, 1, 7)),
        ((2, 3, 4), (1, 1, 4, 5, 7)),
    ],
    ids=str,
)
def test_masks(device, leading, axes):
    check(device, [leading] * 3, torch.randn(axes))
    check(device, [leading] * 3, torch.rand(axes) < 0.7)


def test_more_queries_than_keys_under_the_causal_rule(device):
    check(device, [(2, 3)] * 3, nq=90, nk=20, is_causal=True)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
@pytest.mark.usefixtures("on_device")
def test_causal_bias_objects(bias, diagonal):
    q, k = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8)
    mask = torch.ones(5, 7, dtype=torch.bool).tril(diagonal)
    expected = functional.scaled_dot_product_attention(q, k, k, mask)
    torch.testing.assert_close(scaled_dot_product_attention(q, k, k, bias(5, 7)), expected)


@pytest.mark.usefixtures("on_device")
def test_dropout_is_the_fifth_argument():
    x = torch.randn(1, 1, 4, 8)
    assert scaled_dot_product_attention(x, x, x, None, 1.0).count_nonzero() == 0


@pytest.mark.parametrize(
    ("query", "key", "options", "message"),
    [
        ((8,), (7, 8), {}, "query must have at least 2 axes"),
        ((1, 4, 5, 8), (1, 2, 7, 8), {}, "enable_gqa"),
        ((4, 5, 8), (3, 7, 8), {"enable_gqa": True}, "must divide"),
        ((2, 1, 5, 8), (3, 1, 7, 8), {}, "must broadcast"),
        ((5, 8), (7, 8), {"attn_mask": torch.zeros(2, 5, 7)}, "attn_mask must have at most 2"),
    ],
)
def test_shapes_that_pytorch_refuses(query, key, options, message):
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(torch.ones(query), torch.ones(key), torch.ones(key), **options)
