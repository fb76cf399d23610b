"""Patterns that the planner reorders or splits once they are large."""

import pytest
import torch
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import patterns, reference

N = 700


def scattered():
    begin = torch.randint(-30, N, (2, 2, N, 1))
    end, j = begin + torch.randint(40, begin.shape), torch.arange(N)
    return patterns.intervals(begin[..., 0], end[..., 0]), (begin <= j) & (j < end)


def window_or_buckets():
    ids, j = torch.randint(9, (2, 2, N)), torch.arange(N)
    visible = ((j[:, None] - j).abs() <= 20) | (ids[..., None] == ids[..., None, :])
    return patterns.window(20, 20) | patterns.buckets(ids, ids), visible


def both_united():
    (a, in_a), ids = scattered(), torch.randint(9, (2, N))
    return a | patterns.documents(ids), in_a | (ids[:, None, :, None] == ids[:, None, None])


@pytest.mark.parametrize("make", [scattered, window_or_buckets, both_united])
def test_each_visible_pair_counts_once(make):
    torch.manual_seed(0)
    pattern, visible = make()
    assert torch.equal(pattern.to_dense(N, N), visible)
    assert pattern.density(N, N) == pytest.approx(visible.double().mean().item())

    q, k, v = (torch.randn(2, 2, N, 8, requires_grad=True) for _ in range(3))
    biases = {"alibi_slopes": torch.tensor([0.01, 0.002]), "relative_bias": torch.randn(2, 61)}
    for name, inputs in (("attention", (q, k, v)), ("weights", (q, k))):
        function = ag.attention if name == "attention" else ag.attention_weights
        ours = function(*inputs, pattern, **biases)
        expected = getattr(reference, name)(*inputs, mask=visible, **biases)
        expected = (expected if name == "attention" else expected[0]).float()
        upstream = torch.randn_like(ours)
        assert_close(ours, expected)
        assert_close(*(torch.autograd.grad(x, inputs, upstream) for x in (ours, expected)))
