"""DTensors, jagged nested tensors and the FLOP counter, against PyTorch's own attention."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import AttentionGrid as ag
from world import World


def leaves(*shapes):
    return [torch.randn(x, requires_grad=True) for x in shapes]


def with_gradients(out, inputs):
    return out, *torch.autograd.grad(out.square().sum(), inputs, retain_graph=True)


def on_each_rank():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, whole = init_device_mesh("cpu", (2,)), Replicate()

    def check(ours, theirs, inputs, placements, result):
        expected = with_gradients(theirs(*inputs), inputs)
        placed = [distribute_tensor(x, mesh, [y]) for x, y in zip(inputs, placements, strict=True)]
        got = with_gradients(ours(*placed), placed)
        assert got[0].placements == (result,)
        assert_close([x.full_tensor() for x in got], list(expected), atol=1e-4, rtol=1e-4)

    def grouped(function):
        return lambda *x: function(*x, enable_gqa=True)

    pair = grouped(ag.scaled_dot_product_attention), grouped(F.scaled_dot_product_attention)
    for kv_heads, bias in ((2, (4, 6, 6)), (1, (2, 1, 6, 6))):
        inputs = leaves((2, 4, 6, 8), (2, kv_heads, 6, 8), (2, kv_heads, 6, 8), bias)
        for axis in range(3):
            kv = whole if axis == kv_heads == 1 else Shard(axis)
            check(*pair, inputs, [Shard(axis), kv, kv, whole], whole if axis == 2 else Shard(axis))

    pattern = ag.patterns.documents(torch.arange(12).view(2, 6) // 4)

    def layer(q, k, sinks):
        return ag.attention(ag.rotary_embedding(q), k, k, pattern, sinks=sinks)

    for cut in (Shard(0), Shard(1)):
        check(layer, layer, leaves((2, 4, 6, 8), (2, 2, 6, 8), 4), [cut, cut, whole], cut)
    x = distribute_tensor(torch.ones(2, 1, 64, 1), mesh, [Shard(0)])
    assert not torch.equal(*ag.attention(x, x, x, dropout=0.5).full_tensor())


def test_dtensors():
    with World(2) as world:
        world.run(on_each_rank)


def nest(parts):
    return torch.nested.as_nested_tensor(parts, layout=torch.jagged)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["self", "cross", "holes"])
def test_jagged_sdpa(kind, causal):
    q, k = leaves((3, 9, 4, 8), (3, 9, 2, 8))
    q_lengths, k_lengths = torch.tensor([[5, 1, 8], [5, 1, 8] if kind == "self" else [2, 7, 8]])
    qs, ks = (
        [y[1 : n + 1] for y, n in zip(*x, strict=True)] for x in ((q, q_lengths), (k, k_lengths))
    )
    queries, keys = nest(qs), nest(ks)
    if kind == "self":
        keys = torch.nested.nested_tensor_from_jagged(keys.values(), queries.offsets())
    if kind == "holes":
        starts = torch.tensor([1, 10, 19, 27])
        queries = torch.nested.nested_tensor_from_jagged(q.flatten(0, 1), starts, q_lengths)
        keys = torch.nested.nested_tensor_from_jagged(k.flatten(0, 1), starts.clone(), k_lengths)
    options = {"is_causal": causal, "enable_gqa": True}
    out = ag.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (queries, keys, keys)), **options
    )
    out = out.transpose(1, 2)
    assert out.shape == queries.shape
    spans = zip(out.offsets(), q_lengths, strict=False)
    got = torch.cat([out.values()[start : start + n] for start, n in spans])
    expected = [
        F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (a, b, b)), **options)
        for a, b in zip(qs, ks, strict=True)
    ]
    expected = torch.cat(expected, 1).transpose(0, 1)
    assert_close(with_gradients(got, (q, k)), with_gradients(expected, (q, k)))


def test_jagged_multihead():
    theirs = nn.MultiheadAttention(16, 2, batch_first=True)
    ours = ag.swap_attention(copy.deepcopy(theirs))
    xs, contexts = leaves((5, 16), (2, 16)), leaves((3, 16), (7, 16))
    x, context = nest(xs), nest(contexts)
    for keys, parts in ((x, xs), (context, contexts)):
        got = (x + ours(x, keys, keys, need_weights=False)[0]).values()
        expected = torch.cat([a + theirs(a, b, b)[0] for a, b in zip(xs, parts, strict=True)])
        assert_close(
            with_gradients(got, ours.in_proj_weight),
            with_gradients(expected, theirs.in_proj_weight),
            atol=1e-4,
            rtol=1e-4,
        )
    with pytest.raises(ValueError, match="need_weights"):
        ours(x, x, x)
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    assert (
        not ag.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.999999).values().any()
    )
    with pytest.raises(ValueError, match="attn_mask must be None"):
        ag.scaled_dot_product_attention(heads, heads, heads, torch.ones(5, 5))
    with pytest.raises(ValueError, match="k must be a jagged"):
        ag.attention(heads, torch.ones(2, 2, 5, 8), heads)


def flops(function, *inputs, trains=True):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if trains:
            out.sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_its_own():
    q, k, v = leaves((2, 4, 10, 8), (2, 4, 12, 8), (2, 4, 12, 6))
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops(F.scaled_dot_product_attention, q, k, v, trains=False)
        both = flops(F.scaled_dot_product_attention, q, k, v)
    assert flops(ag.attention, q, k, v, trains=False) == forward > 0
    # A fused backward pass computes the logits again.
    assert flops(ag.attention, q, k, v) == both + flops(torch.matmul, q, k.mT, trains=False)
    assert flops(ag.attention_weights, q, k) == flops(torch.matmul, q, k.mT)
    head, targets = leaves((9, 8), (20, 8)), torch.arange(9)
    assert flops(ag.linear_cross_entropy, *head, targets) == flops(F.linear, *head)


def test_flops_of_pages_and_int8_rows_are_those_of_the_keys_that_they_hold():
    q, k, v = torch.randn(2, 4, 3, 16), torch.randn(2, 2, 32, 16), torch.randn(2, 2, 32, 8)
    expected = flops(ag.attention, q, k, v, trains=False)
    pages = torch.randn(9, 2, 8, 16), torch.randn(9, 2, 8, 8), torch.arange(8).view(2, 4), None
    with FlopCounterMode(display=False) as counter:
        ag.paged_attention(q, *pages)
        ag.paged_attention(q, k, v, None, None)
        ag.attention(q, *ag.quantize_kv(k, v))
    assert counter.get_total_flops() == 3 * expected > 0


@pytest.mark.parametrize(("causal", "pairs"), [(True, 32 * 16), (False, 32 * 8 + 16 * 4 + 8 * 4)])
def test_flops_of_hierarchical_attention_follow_its_levels(causal, pairs):
    q, k, v = torch.randn(3, 1, 2, 32, 8, requires_grad=True)
    dense = flops(ag.attention, q, k, v)
    assert flops(partial(ag.hierarchical_attention, block_size=16, causal=causal), q, k, v) == dense
    ours = flops(partial(ag.hierarchical_attention, block_size=4, causal=causal), q, k, v)
    assert ours * 32 * 32 == dense * pairs


def test_flops_of_the_other_mixers_are_those_of_their_plain_products():
    x, w = torch.randn(2, 12, 6, requires_grad=True), torch.randn(12, 12, requires_grad=True)
    full = flops(lambda x, w: ag.aft(x, x, x, bias=w), x, w)
    assert full == 2 * flops(torch.matmul, w.expand(2, -1, -1), x)
    assert flops(lambda x, w: ag.aft(x, x, x, band=w[:, :3]), x, w) == full // 4
    assert flops(lambda x, w: ag.aft_conv(x, x, x, w[:6, :3]), x, w) == full // 4
    assert flops(lambda x: ag.aft_decode(x, x, x)[0], x, trains=False) == full // 12 // 3

    taps = torch.randn(6, 4)
    depthwise = partial(F.conv1d, groups=6)
    expected = flops(depthwise, torch.randn(2, 6, 15), taps[:, None], trains=False)
    assert flops(ag.causal_conv1d, x, taps, trains=False) == expected

    q, state = x[:, None], torch.randn(2, 1, 6, 6, requires_grad=True)
    read = flops(torch.matmul, q, state)
    assert flops(ag.linear_attention, q, q, q) == 2 * read
    assert flops(partial(ag.linear_attention, beta=torch.rand(2, 1, 12)), q, q, q) == 3 * read
    scores = flops(torch.matmul, q, q.mT, trains=False)
    assert flops(partial(ag.top_keys, top_k=2), q, x, q[..., 0], trains=False) == scores
