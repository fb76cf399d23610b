"""The faults of masks, extreme values and NaN, for every op that takes a softmax over keys.

In a ramp q = k = 0 and v[j] = j, so an output is the mean index of the keys that its row sees.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import patterns
from AttentionGrid.reference import DTYPES, dtype_name

pytestmark = pytest.mark.usefixtures("poisoned")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


@dataclass(frozen=True)
class Mixer:
    name: str
    function: Callable  # Causal: (q, k, v, key_mask [B, Nk], scale) -> out, all [B, H, N, D].
    trains: bool = True
    scales: bool = True
    groups: bool = True  # Whether k and v may have fewer heads, and q fewer tokens.


def plain(q, k, v, seen, scale, pattern=None):
    return ag.attention(q, k, v, pattern, causal=True, mask=seen[:, None, None], scale=scale)


def drop_in(q, k, v, seen, scale):
    nq, nk = q.shape[2], k.shape[2]
    mask = seen[:, None, None] & seen.new_ones(nq, nk).tril(nk - nq)
    return ag.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def by_weights(q, k, v, seen, scale):
    weights = ag.attention_weights(q, k, causal=True, mask=seen[:, None, None], scale=scale)
    v = v.where(seen[:, None, :, None], 0).repeat_interleave(q.shape[1] // v.shape[1], 1)
    return (weights.double() @ v.double()).to(v.dtype)


def merged(q, k, v, seen, scale):
    odd = torch.arange(k.shape[2], device=k.device) % 2 == 1
    parts = [
        ag.attention(q, k, v, patterns.padding(seen & x), causal=True, scale=scale, return_lse=True)
        for x in (odd, ~odd)
    ]
    return ag.merge_attention(*zip(*parts, strict=True))[0]


def paged(q, k, v, seen, scale):
    """Pages of one token, in reverse order."""
    pages = [x.transpose(1, 2).flatten(0, 1).flip(0)[:, :, None] for x in (k, v)]
    table = torch.arange(seen.numel(), device=q.device).flip(0).view_as(seen)
    pattern = patterns.padding(seen)
    return ag.paged_attention(q, *pages, table, None, pattern, causal=True, scale=scale)[0]


def hierarchical(q, k, v, seen, scale):
    return ag.hierarchical_attention(q, k, v, 2, causal=True, key_mask=seen, scale=scale)


def landmark(block_size, top_k):
    return lambda q, k, v, seen, scale: ag.fused_landmark_attention(
        q, k, v, None, scale, block_size, key_mask=seen, top_k=top_k
    )


def sparse(function, labels):
    """`labels(positions, seen)` gives the keywords for the queries' and the keys' labels."""

    def mix(q, k, v, seen, scale):
        def spread(x, tokens):
            return x[:, -tokens.shape[2] :, None].expand(-1, -1, tokens.shape[1])

        positions = torch.arange(k.shape[2], device=k.device).expand_as(seen)
        (q_name, q_labels), (k_name, k_labels) = labels(positions, seen).items()
        named = {q_name: spread(q_labels, q), k_name: spread(k_labels, k)}
        out = function(*(x.transpose(1, 2) for x in (q, k, v)), sm_scale=scale, **named)
        return out.transpose(1, 2)

    return mix


def aft(function):
    """Without its gate, which a NaN in q must still reach."""

    def mix(q, k, v, seen, scale):
        gate, keys, values = (x.transpose(1, 2).flatten(2) for x in (q * 0, k, v))
        out = function(gate, keys, values, seen)
        return 2 * out.unflatten(2, (q.shape[1], -1)).transpose(1, 2)

    return mix


def causal_aft(weights):
    def function(q, k, v, seen):
        zeros = {name: q.new_zeros(shape) for name, shape in weights(q.shape[1]).items()}
        return ag.aft(q, k, v, **zeros, causal=True, key_mask=seen)

    return aft(function)


def aft_conv(q, k, v, seen):
    return ag.aft_conv(q, k, v, q.new_zeros(k.shape[2], 3), causal=True, key_mask=seen)


def aft_decode(q, k, v, seen):
    return ag.aft_decode(q, k, v, band=q.new_zeros(1, 5), key_mask=seen)[0]


CHANNELWISE = {"scales": False, "groups": False}
MIXERS = [
    Mixer("attention", plain),
    Mixer("branches", lambda *x: plain(*x, patterns.dilated([1024, 2048], 1))),
    Mixer("drop-in", drop_in),
    Mixer("weights", by_weights),
    Mixer("merged", merged),
    Mixer("paged", paged, trains=False),
    Mixer("hierarchical", hierarchical),
    Mixer("landmark", landmark(16, None)),
    Mixer("landmark top-k", landmark(12, 1)),
    Mixer(
        "hash",
        sparse(
            ag.hash_sparse_attention,
            lambda j, seen: {"q_bucket_idx": j * 0 + 1, "k_bucket_idx": seen},
        ),
    ),
    Mixer("qk", sparse(ag.qk_sparse_attention, lambda j, seen: {"q_keep": j >= 0, "k_keep": seen})),
    Mixer(
        "moved",
        sparse(
            ag.qk_sparse_attention_kernel, lambda j, seen: {"q_idx": j, "k_idx": j.where(seen, -1)}
        ),
    ),
    Mixer("aft simple", causal_aft(lambda n: {}), **CHANNELWISE),
    Mixer("aft local", causal_aft(lambda n: {"band": (n, 5)}), **CHANNELWISE),
    Mixer("aft full", causal_aft(lambda n: {"bias": (n, n)}), **CHANNELWISE),
    Mixer("aft conv", aft(aft_conv), **CHANNELWISE),
    Mixer("aft decode", aft(aft_decode), trains=False, **CHANNELWISE),
]


def each_mixer(condition=lambda mixer: True):
    return pytest.mark.parametrize("mixer", [*filter(condition, MIXERS)], ids=lambda x: x.name)


def run(mixer, q, k, v, seen=None, scale=None, upstream=None):
    """The output without gradients and with them, which can take different kernels; dq, dk, dv."""
    if seen is None:
        seen = torch.ones(len(k), k.shape[2], dtype=torch.bool, device=k.device)
    out = mixer.function(q, k, v, seen, scale)
    if not mixer.trains:
        return [out, out]
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    trained = mixer.function(*leaves, seen, scale)
    upstream = torch.ones_like(out) if upstream is None else upstream
    return [out, trained.detach(), *torch.autograd.grad(trained, leaves, upstream)]


def ramp(nq, nk, device, dtype=torch.float32):
    q, k = torch.zeros(1, 1, nq, 8), torch.zeros(1, 1, nk, 8)
    return [x.to(device, dtype) for x in (q, k, k + torch.arange(nk)[:, None])]


def normal(device, dtype, length=50):
    return torch.randn(4, 2, 2, length, 16).to(device, dtype)


def assert_rows(results, expected):
    for x in results:
        rows = torch.tensor(expected).to(x)[:, None].expand(-1, x.shape[-1])
        assert_close(x[0, 0, -len(expected) :], rows)


@each_mixer()
@each_dtype
def test_a_sequence_that_sees_nothing(mixer, device, dtype):
    q, k, v, _ = normal(device, dtype)
    seen = torch.tensor([[True], [False]], device=device).repeat(1, 50)
    for x in run(mixer, q, k, v, seen):
        assert x[0].isfinite().all()
        assert x[1].count_nonzero() == 0


@each_mixer()
def test_the_first_tiles_are_empty(mixer, backend):
    seen = torch.arange(640, device=backend)[None] >= 630
    assert_rows(run(mixer, *ramp(640, 640, backend), seen)[:2], [634.5])


@each_mixer()
@each_dtype
def test_huge_scores(mixer, backend, dtype):
    q, k, v = ramp(4, 4, backend, dtype)
    upstream = torch.zeros_like(v)
    upstream[:, :, -1] = 1
    results = run(mixer, q + 200, k - 200, v, upstream=upstream)
    assert_rows(results[:2], [0, 0.5, 1, 1.5])
    assert_rows(results[4:], [0.25] * 4)


@each_mixer()
def test_huge_scores_over_several_blocks_are_as_good_as_none(mixer, device):
    q, k, v = ramp(70, 70, device)
    ours, expected = run(mixer, q + 16, k - 16, v), run(mixer, q, k, v)
    assert_close(ours[:2] + ours[4:], expected[:2] + expected[4:], atol=1e-3, rtol=1e-3)


@each_mixer(lambda mixer: mixer.scales)
@pytest.mark.parametrize("scale", [0, -1])
def test_a_scale_that_is_not_positive(mixer, backend, scale):
    assert_rows(run(mixer, *ramp(4, 4, backend), scale=scale)[:2], [0, 0.5, 1, 1.5])
    q, k, v, _ = normal(backend, torch.float32)
    ours, expected = run(mixer, q, k, v, scale=scale), run(mixer, q * scale, k, v, scale=1)
    assert_close(ours[:2] + ours[3:], expected[:2] + expected[3:], atol=2e-3, rtol=2e-3)


@each_mixer()
@each_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_hidden_key_may_hold_anything(mixer, device, dtype, poison):
    q, k, v, upstream = normal(device, dtype)
    seen = torch.rand(2, 50, device=device) < 0.7
    spoiled = [x.where(seen[:, None, :, None], poison) for x in (k, v)]
    assert_close(
        run(mixer, q, *spoiled, seen, None, upstream), run(mixer, q, k, v, seen, None, upstream)
    )


@each_mixer()
@each_dtype
def test_nan_in_a_query_stays_in_its_row(mixer, device, dtype):
    q, k, v, _ = normal(device, dtype)
    expected = run(mixer, q, k, v)[:2]
    for x in (q, *expected):
        x[1, 1, 37] = torch.nan
    assert_close(run(mixer, q, k, v)[:2], expected, equal_nan=True)


@each_mixer(lambda mixer: mixer.groups)
def test_the_last_query_sits_at_the_last_key(mixer, backend):
    assert_rows(run(mixer, *ramp(2, 5, backend))[:2], [1.5, 2])


@each_mixer(lambda mixer: not mixer.name.startswith("landmark"))
def test_a_ramp_of_each_length_around_a_tile(mixer, backend):
    for length in (1, 15, 16, 17, 63, 64, 65, 191, 192, 193):
        results = run(mixer, *ramp(length, length, backend))
        assert_rows(results[:2], [i / 2 for i in range(length)])


@each_mixer(lambda mixer: mixer.groups)
def test_nine_heads_on_three_of_an_odd_width(mixer, device):
    q, (k, v) = torch.randn(2, 9, 30, 59, device=device), torch.randn(2, 2, 3, 30, 59).to(device)
    expected = run(mixer, q, *(x.repeat_interleave(3, 1) for x in (k, v)))
    expected[3:] = [x.unflatten(1, (3, 3)).sum(2) for x in expected[3:]]
    assert_close(run(mixer, q, k, v), expected, atol=2e-3 if q.is_cuda else 2e-5, rtol=1e-3)
