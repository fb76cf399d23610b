"""Each limit of docs/limits.md is refused by name, on tensors that take no memory."""

from functools import partial, reduce
from operator import and_

import pytest
import torch

import AttentionGrid as ag
from AttentionGrid import patterns

LONGEST = 2**30 - 1024


def zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


X = zeros(1, 1, 2, 2)


def attend(q, k=None, function=ag.attention, **options):
    k = q if k is None else k
    return partial(function, q, k, k, **options)


def chain(rules):
    return lambda: ag.attention(X, X, X, reduce(and_, rules))


PAST = {
    "the head dimension of q .* 1024, got 1025": attend(zeros(1, 1, 2, 1025)),
    "the head dimension of x .* 512, got 514": partial(ag.rotary_embedding, zeros(1, 1, 2, 514)),
    f"the batch size of q .* {LONGEST}": attend(zeros(2**44, 1, 2, 2)),
    f"the number of heads in q .* {LONGEST}": attend(zeros(1, 2**44, 2, 2)),
    f"the length of k .* {LONGEST}, got {LONGEST + 1}": attend(X, zeros(1, 1, LONGEST + 1, 2)),
    r"B \* H \* max\(Nq, Nk\) .* 2\^40": attend(zeros(1, 2048, 1, 1), zeros(1, 1, LONGEST, 1)),
    r"q must have at most 2\^56 elements": attend(zeros(2**20, 2**20, 2**20, 0)),
    "the radius of relative_bias": attend(X, relative_bias=zeros(1, 2**31 + 1)),
    f"the length of k .* {2**24}": attend(
        X, zeros(1, 1, 2**24 + 1, 2), ag.hierarchical_attention, causal=True
    ),
    f"the length of q .* {2**28}": attend(zeros(1, 2**28 + 1, 0), function=ag.aft),
    f"the width of q .* {2**28}": attend(zeros(1, 0, 2**28 + 1), function=ag.aft),
    r"band must .* below 2\^28": attend(X[0], function=ag.aft, band=zeros(1, 2**28 + 1)),
    f"the number of scores .* {LONGEST // 2}": partial(ag.soft_top_k, zeros(0, LONGEST), 1),
    f"tokens that page_table spans .* {LONGEST}": partial(
        ag.paged_attention, X, X, X, zeros(1, LONGEST, dtype=torch.int32), None
    ),
    f"num_buckets .* {LONGEST}": partial(ag.lsh_buckets, X, LONGEST + 1),
    "the number of rules in pattern .* 24, got 25": chain([patterns.prefix(1)] * 25),
    "the number of branches in pattern .* 64, got 65": chain([patterns.dilated([1] * 65, 1)]),
    "at most 4096 nodes": chain([patterns.causal()] * 10**6),
    "a pattern must have at most 4096": partial(patterns.dilated, [1] * 10**4, 1),
    r"B \* H \* max\(Nq, Nk\) must be at most": partial(
        patterns.causal().density, LONGEST, 1, 2048
    ),
}


@pytest.mark.parametrize("message", PAST)
def test_past_a_limit(message):
    with pytest.raises(ValueError, match=message):
        PAST[message]()


@pytest.mark.parametrize(
    "rules",
    [[patterns.prefix(2)] * 24, [patterns.dilated([2] * 64, 1)], [patterns.window(9, 9)] * 2048],
)
def test_patterns_at_a_limit(rules):
    q, k, v = torch.randn(3, 1, 1, 2, 1024)
    torch.testing.assert_close(ag.attention(q, k, v, reduce(and_, rules)), ag.attention(q, k, v))


def test_the_last_keys_of_the_longest_sequence(device):
    q, k, v = torch.randn(3, 1, 1, 1, 8, device=device)
    k, longest = k.expand(1, 1, LONGEST, 8), v.expand(1, 1, LONGEST, 8)
    out, lse = ag.attention(q * 0, k, longest, patterns.window(9), return_lse=True)
    torch.testing.assert_close((out, lse.exp().item()), (v, 10.0), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("sizes", [("5", 5), (5, 2.5), (5, 2**70), (5, -1), (5, 2**31)])
@pytest.mark.parametrize("method", ["density", "to_dense"])
def test_bad_sizes_of_a_pattern(method, sizes):
    with pytest.raises((TypeError, ValueError), match=f"{method}: .*(nq|nk|keys)"):
        getattr(patterns.causal(), method)(*sizes)
