"""The soft top-k, the router and the CoLT5 layers against their definitions."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.ops.routing import route
from AttentionGrid.reference import assert_matches


def choose(scores, tokens, k, take):
    """The best of `tokens` and their weights."""
    order = scores[tokens].detach().argsort(descending=True, stable=True)[:take]
    return tokens[order], reference.soft_top_k(scores[tokens], k)[order]


@settings(max_examples=30)
@given(
    length=st.integers(1, 70),
    k=st.sampled_from([0.5, 1, 3, 7.25, 100]),
    epsilon=st.sampled_from([0.3, 1.0, 4.0]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_soft_top_k_matches_the_formula(device, length, k, epsilon, dtype):
    mask = (torch.rand(3, length) < 0.8).to(device)
    options = {"k": k, "epsilon": epsilon, "mask": mask}
    scores = (2 * torch.randn(length, 3)).to(device, dtype).T
    assert_matches(
        partial(ag.soft_top_k, **options), partial(reference.soft_top_k, **options), scores=scores
    )


def test_soft_top_k_on_extreme_scores(device):
    inf = torch.inf
    scores = torch.tensor(
        [[3e38, 1e4, -1e4, -3e38], [0, 0, 0, 0], [-inf, 1, -inf, -inf], [inf, 0, 0, -inf]]
    )
    weights = [[1, 1, 0, 0], [0.5] * 4, [0, 1, 0, 0], [1, 0.5, 0.5, 0]]
    assert_close(ag.soft_top_k(scores.to(device), 2), torch.tensor(weights, device=device))
    assert ag.soft_top_k(scores.to(device), 0).count_nonzero() == 0
    assert ag.soft_top_k(torch.empty(2, 3, 0, device=device), 2).shape == (2, 3, 0)


def test_a_nan_score_is_not_hidden(device):
    scores = torch.tensor([[0, torch.nan, 1, 2], [0, 1, 2, 3]], device=device)
    weights = ag.soft_top_k(scores, 2)
    assert weights[0].isnan().any()
    assert_close(weights[1].sum().item(), 2.0, rtol=1e-6, atol=0)


def test_ties_go_to_the_lower_index(device):
    scores = torch.tensor([[0.0, 1, -0.0, 1, 0, 1, 0, 0]], device=device)
    assert route(scores, 4, 5).indices.tolist() == [[[1, 3, 5, 0, 2]]]
    assert route(scores, 2, 2, run=2, queries=2).indices[0, 0].tolist() == [1, 3]


@pytest.mark.parametrize("run", [0, 1, 5])
def test_route_under_gradcheck_and_opcheck(run):
    scores = (2 * torch.randn(2, 23, dtype=torch.float64)).requires_grad_()
    mask = torch.arange(23) >= torch.tensor([[0], [4]])
    assert torch.autograd.gradcheck(lambda x: route(x, 3, 4, mask, run, 17).weights, scores)
    arguments = (scores, mask, [], 3.0, 1.0, 4, run, 17, 3)
    torch.library.opcheck(torch.ops.attentiongrid.route.default, arguments)


def test_bad_arguments_are_named():
    scores = torch.randn(2, 5)
    for name, arguments in [
        ("k", {"k": -1}),
        ("epsilon", {"k": 1, "epsilon": 0}),
        ("mask", {"k": 1, "mask": torch.ones(4, dtype=torch.bool)}),
    ]:
        with pytest.raises(ValueError, match=f"soft_top_k: {name}"):
            ag.soft_top_k(scores, **arguments)


def attend(branch, x, context, visible=None):
    q, k, v = (
        branch.split_heads(p(y[None]))[0]
        for p, y in ((branch.q_proj, x), (branch.k_proj, context), (branch.v_proj, context))
    )
    logits = q @ k.mT * branch.head_dim**-0.5
    if visible is not None:
        logits = logits.masked_fill(~visible, -torch.inf)
    return branch.out_proj((logits.softmax(-1) @ v).transpose(0, 1).flatten(1))


def attention_formula(layer, x, take):
    tokens = torch.arange(len(x), device=x.device)
    behind = tokens[:, None] - tokens
    out = attend(layer.light, x, x, (behind.abs() <= 3) & ((behind >= 0) | (not layer.causal)))
    heavy, scores = layer.heavy, x @ layer.heavy.kv_router.weight
    if not layer.causal:
        queries, gates = choose(x @ heavy.q_router.weight, tokens, 8, take)
        keys, weights = choose(scores, tokens, 8, take)
        routed = attend(heavy, x[queries], x[keys] * weights[:, None])
        return out.index_add(0, queries, gates[:, None] * routed)
    for start in range(6, len(x), 6):
        keys, weights = choose(scores, tokens[:start], 8, take)
        run = tokens[start : start + 6]
        out = out.index_add(0, run, attend(heavy, x[run], x[keys] * weights[:, None]))
    return out


def feed_forward_formula(layer, x, take):
    tokens, weights = choose(
        x @ layer.router.weight, torch.arange(len(x), device=x.device), 8, take
    )
    return layer.light(x).index_add(0, tokens, weights[:, None] * layer.heavy(x[tokens]))


def build(kind):
    if kind == "feed-forward":
        return ag.Colt5FeedForward(12, num_heavy_tokens=8), feed_forward_formula
    sizes = {"light_heads": 2, "light_dim_head": 8, "heavy_heads": 3, "heavy_dim_head": 4}
    counts = {"num_heavy_tokens_q": 8, "num_heavy_tokens_kv": 8, "light_window_size": 6}
    return ag.Colt5Attention(12, causal=kind == "causal", **sizes, **counts), attention_formula


@pytest.mark.parametrize("kind", ["plain", "causal", "feed-forward"])
@pytest.mark.parametrize(("training", "length"), [(False, 37), (True, 37), (True, 5)])
def test_layers_match_the_formula(device, kind, training, length):
    dtype, tolerance = (torch.float64, 1e-9) if device.type == "cpu" else (torch.float32, 2e-4)
    layer, formula = build(kind)
    layer.to(device, dtype).train(training)
    x = torch.randn(2, length, 12).to(device, dtype).requires_grad_()
    upstream, leaves = torch.randn_like(x), [x, *layer.parameters()]
    ours, exact = (
        (out, *torch.autograd.grad(out, leaves, upstream, materialize_grads=True))
        for out in (layer(x), torch.stack([formula(layer, row, 9 if training else 8) for row in x]))
    )
    assert_close(ours, exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["plain", "causal", "feed-forward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_layers_in_16_bits(device, kind, dtype):
    layer = build(kind)[0].to(device, dtype)
    x = torch.randn(2, 37, 12).to(device, dtype)
    out = layer(x)
    assert out.dtype is dtype
    assert_close(out.float(), layer.float()(x.float()), rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_feed_forward_ignores_padding(device):
    layer = build("feed-forward")[0].to(device)
    x = torch.randn(1, 30, 12, device=device)
    mask = (torch.arange(30, device=device) - 15).abs()[None] < 9
    out = layer(x.masked_fill(~mask[..., None], torch.nan), mask)
    assert_close(out[mask], layer(x[mask][None])[0])
    assert out[~mask].count_nonzero() == 0
