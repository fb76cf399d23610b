"""Hierarchical attention against its definition, pair by pair."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.reference import assert_matches, differentiate


def check(device, dtype, length, queries=None, heads=(2, 2), widths=(16, 16), **options):
    q = torch.randn(2, queries or length, heads[0], widths[0]).transpose(1, 2)
    k, v = (torch.randn(2, heads[1], length, width) for width in widths)
    q, k, v = (x.to(device, dtype) for x in (q, k, v))
    ours = partial(ag.hierarchical_attention, **options)
    assert_matches(ours, partial(reference.hierarchical_attention, **options), q=q, k=k, v=v)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("length", "block_size"), [(1, 16), (33, 16), (203, 3), (530, 16), (300, 1), (610, 140)]
)
def test_matches_the_formula(device, dtype, causal, length, block_size):
    check(device, dtype, length, block_size=block_size, causal=causal)


@settings(max_examples=40)
@given(
    length=st.integers(1, 150),
    block_size=st.sampled_from([1, 2, 5, 16, 1000]),
    causal=st.booleans(),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    widths=st.sampled_from([(1, 1), (8, 20), (59, 7)]),
    density=st.sampled_from([0.3, 0.9, 1]),
    data=st.data(),
)
def test_masks_groups_and_last_queries(
    device, length, block_size, causal, heads, widths, density, data
):
    mask = torch.rand(2, length) < density
    first = data.draw(st.integers(0, length - 1))
    mask[0, :first] = False
    mask[:, first] = True
    queries = data.draw(st.integers(1, length)) if causal else length
    options = {
        "block_size": block_size,
        "causal": causal,
        "key_mask": mask.to(device),
        "scale": 0.3,
    }
    check(device, torch.float32, length, queries, heads, widths, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("block_size", [5, 260])
def test_masks_and_groups_across_chunks(device, causal, block_size):
    mask = torch.rand(2, 1100) < 0.7
    mask[0, :37] = mask[1, 100:700] = False
    options = {"block_size": block_size, "causal": causal, "key_mask": mask.to(device)}
    check(device, torch.float32, 1100, heads=(2, 1), widths=(5, 3), **options)


@pytest.mark.parametrize("causal", [False, True])
def test_two_blocks_are_exact(device, causal):
    q, k, v = torch.randn(3, 1, 2, 32, 8, device=device)
    assert_close(
        ag.hierarchical_attention(q, k, v, causal=causal), ag.attention(q, k, v, causal=causal)
    )


@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_padding_has_no_effect(device, causal):
    mask = torch.arange(90, device=device) >= torch.tensor([[7], [90]], device=device)
    mask[:, 40:50] = False
    clean = dict(zip("qkv", torch.randn(3, 2, 2, 90, 8, device=device), strict=True))
    dirty = {name: x.masked_fill(~mask[:, None, :, None], torch.nan) for name, x in clean.items()}
    function = partial(ag.hierarchical_attention, block_size=4, causal=causal, key_mask=mask)
    results = differentiate(function, dirty)
    assert_close(results, differentiate(function, clean))
    assert all((x[1] == 0).all() for x in results.values())


@pytest.mark.parametrize("causal", [False, True])
def test_threads_do_not_change_a_bit(causal):
    inputs = dict(zip("qkv", torch.randn(3, 1, 1, 5000, 24), strict=True))
    function = partial(ag.hierarchical_attention, block_size=4, causal=causal)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(differentiate(function, inputs))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_huge_logits_give_the_mean(device, causal):
    q = torch.full((1, 1, 64, 8), 200.0, device=device)
    v = torch.arange(64.0, device=device).view(1, 1, 64, 1)
    out = ag.hierarchical_attention(q, -q, v, 4, causal=causal)
    # Beside a logit of -113137, log(count) keeps two decimal places in fp32.
    assert_close(out, v / 2 if causal else torch.full_like(v, 31.5), rtol=0.01, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_gradcheck_compile_and_vmap(causal):
    inputs = [torch.randn(1, 2, 11, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    function = partial(ag.hierarchical_attention, block_size=2, causal=causal)
    assert torch.autograd.gradcheck(function, inputs)
    arguments = (*inputs, None, [], 2, causal, None, 2)
    torch.library.opcheck(torch.ops.attentiongrid.hierarchical_attention.default, arguments)
    stacked = [torch.stack([x, 2 * x]) for x in inputs]
    assert_close(torch.vmap(function)(*stacked)[1], function(*(2 * x for x in inputs)))


@pytest.mark.parametrize("shape", [(0, 2, 5, 4), (1, 0, 5, 4), (1, 2, 0, 4), (1, 2, 50, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_empty(device, shape, causal):
    x = torch.randn(shape, device=device, requires_grad=True)
    out = ag.hierarchical_attention(x, x, x, causal=causal)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == shape


def test_bad_arguments_are_named():
    x = torch.randn(1, 2, 9, 4)
    with pytest.raises(ValueError, match="block_size"):
        ag.hierarchical_attention(x, x, x, 0)
    with pytest.raises(ValueError, match="q without causal"):
        ag.hierarchical_attention(x[:, :, :3], x, x)
    with pytest.raises(ValueError, match="key_mask"):
        ag.hierarchical_attention(x, x, x, key_mask=torch.ones(1, 8, dtype=torch.bool))
    with pytest.raises(ValueError, match="hierarchical_attention: q"):
        ag.hierarchical_attention(x[0], x, x)


@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("is_ragged", [False, True])
@torch.no_grad()
def test_steps_from_pooled_means_equal_the_full_pass(block_size, is_ragged, device):
    dtype = torch.float64 if device.type == "cpu" else torch.float32
    layer = ag.HierarchicalAttention(8, 4, block_size, True, num_kv_heads=2).to(device, dtype)
    x = torch.randn(3, 140, 8).to(device, dtype)
    mask = torch.ones(3, 140, dtype=torch.bool, device=device)
    if is_ragged:  # Sequences that start late, and one with holes.
        mask[0, :20], mask[1, :7], mask[2, 3:17:2], mask[2, 8:14] = False, False, False, False
    expected, cache, rows = layer(x, mask), layer.new_cache(), torch.arange(3, device=device)
    first = 20 * is_ragged
    if is_ragged:
        layer(x[:, :first], mask[:, :first], cache=cache)
    for size in [1] * 50 + [9] + [1] * (81 - first):
        piece = slice(len(cache), len(cache) + size)
        assert_close(layer(x[rows, piece], cache=cache), expected[rows, piece])
        if len(cache) == 101:
            cache.select(rows := rows[[2, 0, 0, 1]])


@torch.no_grad()
def test_steps_read_few_keys_on_average(monkeypatch):
    layer, lengths = ag.HierarchicalAttention(4, 1, 2, causal=True), []
    cache, x = layer.new_cache(), torch.ones(1, 1, 4)
    layer(x.expand(1, 5000, 4), cache=cache)
    layer(x, cache=cache)

    def counting(q, k, *rest, **options):
        lengths.append(k.shape[2])
        return ag.attention(q, k, *rest, **options)

    monkeypatch.setattr("AttentionGrid.layers.cache.pooled.attention", counting)
    for _ in range(256):
        layer(x, cache=cache)
    assert 256 * 4 < sum(lengths) < 256 * 100
