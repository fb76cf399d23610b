"""Calls that leave out what they cannot see still give what the whole gives."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.integrations.flash_attn import flash_attn_varlen_func, varlen
from AttentionGrid.layers import colt5, local, plain
from mechanisms import MECHANISMS, WIDTH


@pytest.fixture
def keys_given(monkeypatch):
    """The number of keys in each call of `attention` by a layer."""
    counts = []

    def attention(q, k, *arguments, **options):
        counts.append(k.shape[2])
        return ag.attention(q, k, *arguments, **options)

    monkeypatch.setattr(plain, "attention", attention)
    return counts


@torch.no_grad()
@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_a_step_reads_only_its_window_and_the_global_tokens(
    device, keys_given, monkeypatch, kv_dtype
):
    monkeypatch.setattr(local, "_SHORT_CACHE", 0)
    layer = ag.GlobalAttention(16, 2, 3, causal=True, rotary=ag.Rotary()).to(device)
    x, mask = torch.randn(3, 70, 16, device=device), torch.ones(3, 70, device=device).bool()
    is_global = ~mask
    is_global[0, [2, 9, 38, 50]] = is_global[1, 20] = True
    mask[1, :5] = mask[0, 39] = mask[1, 55] = False
    whole = layer(x, mask, is_global, cache=layer.new_cache(kv_dtype=kv_dtype))

    cache, rows, start = layer.new_cache(kv_dtype=kv_dtype), torch.arange(3), 0
    for count in (40, 1, 1, 4, 4, 1, 1, 3, 1, 1, 1, 12):
        piece = rows, slice(start, start + count)
        flags = None if mask[piece].all() else mask[piece]
        marks = is_global[piece] if is_global[piece].any() else None
        assert_close(layer(x[piece], flags, marks, cache=cache), whole[piece], atol=1e-4, rtol=0)
        if flags is None and marks is None:
            assert keys_given[-1] <= 4 + 3 + count
        cache.select([1, 2, 0])
        rows, start = rows[[1, 2, 0]], start + count


@torch.no_grad()
@pytest.mark.parametrize("paged", [False, True])
def test_a_dilated_step_reads_only_the_longest_segment(device, keys_given, paged):
    layer = ag.LongNet(16, 4, [1, 2, 3], [4, 9, 14], causal=True).to(device)
    layer.use_alibi()
    x = torch.randn(3, 90, 16, device=device)
    mask = torch.arange(90, device=device) >= torch.tensor([[0], [13], [62]], device=device)
    whole, cache = layer(x, mask), ag.PagedKVCache(page_size=4) if paged else layer.new_cache()
    keys_given.clear()
    for piece in torch.arange(90).split([50, 1, 1, 20, *[1] * 18]):
        flags = None if mask[:, piece].all() else mask[:, piece]
        assert_close(layer(x[:, piece], flags, cache=cache), whole[:, piece])
    assert keys_given[-1:] == ([] if paged else [15])


@torch.no_grad()
def test_masks_that_hide_nothing_keep_a_step_short(keys_given, monkeypatch):
    monkeypatch.setattr(local, "_SHORT_CACHE", 0)
    layer, x = ag.GlobalAttention(16, 2, 3, causal=True), torch.randn(2, 41, 16)
    cache, tokens = layer.new_cache(), torch.ones(2, 1, dtype=torch.bool)
    layer(x[:, :40], cache=cache)
    step = layer(x[:, 40:], tokens, ~tokens, cache=cache)
    assert keys_given[-1] == 4
    assert_close(step, layer(x)[:, 40:])


@torch.no_grad()
@pytest.mark.parametrize("starts", [[0, 0], [0, 3]])
def test_colt5_routes_once_for_a_run_of_steps(device, monkeypatch, starts):
    sizes = {"num_heavy_tokens_q": 4, "num_heavy_tokens_kv": 12, "light_window_size": 8}
    layer = ag.Colt5Attention(16, causal=True, **sizes).to(device).eval()
    x = torch.randn(2, 45, 16, device=device)
    mask = torch.arange(45, device=device) >= torch.tensor(starts, device=device)[:, None]
    whole, cache, route, calls = layer(x, mask), layer.new_cache(), colt5.route, []
    layer(x[:, :5], mask[:, :5], cache=cache)
    monkeypatch.setattr(colt5, "route", lambda *y: calls.append(1) or route(*y))
    for t in range(5, 45):
        cache.select([1, 0])
        rows = [t % 2, 1 - t % 2]
        assert_close(layer(x[rows, t : t + 1], cache=cache), whole[rows, t : t + 1])
    assert len(calls) == 1 + 5 * len({*starts})


@torch.no_grad()
@pytest.mark.parametrize(
    "build",
    [partial(ag.LatentAttention, 16, 2, 8, 4), partial(ag.LongNet, 16, 2, 1, 8)],
    ids=["latent", "longnet"],
)
def test_a_cache_that_forgets_visible_keys_is_refused(build):
    with pytest.raises(ValueError, match="cache has window=2; expected one that keeps every key"):
        build(causal=True)(torch.randn(1, 5, 16), cache=ag.KVCache(window=2))


@torch.no_grad()
def test_a_step_reuses_nothing_of_cropped_tokens():
    layer, x = ag.HierarchicalAttention(16, 2, 2, causal=True), torch.randn(1, 19, 16)
    cache = layer.new_cache()
    for piece in torch.cat([x[:, :9], torch.randn(1, 9, 16)], 1).split([17, 1], 1):
        layer(piece, cache=cache)
    cache.crop(9)
    layer(x[:, 9:18], cache=cache)
    assert_close(layer(x[:, 18:], cache=cache), layer(x)[:, 18:])


@torch.no_grad()
@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda x: x.name)
def test_no_cache_takes_more_than_its_capacity(mechanism):
    layer = mechanism.build(True)
    with pytest.raises(ValueError, match="expected at most capacity=3"):
        layer(torch.randn(1, 4, WIDTH), cache=layer.new_cache(3))


@torch.no_grad()
def test_select_copies_only_the_slots_in_use(device):
    cache, x = ag.KVCache(1000, 5), torch.randn(3, 2, 12, 8, device=device)
    for piece in x[:, :, :11].split([9, 1, 1], 2):
        cache.append(piece, -piece)
    cache.select([2, 2])
    k, v, _ = cache.append(x[[2, 2], :, 11:], -x[[2, 2], :, 11:])
    assert torch.equal(k, x[[2, 2], :, 6:])
    assert torch.equal(v, -k)


@pytest.mark.parametrize(
    ("window", "positions", "slides"),
    [(3, {"rotary_pos_emb": True}, True), (3, {}, False), (4, {"alibi_pos_bias": True}, False)],
)
@pytest.mark.parametrize("prompt", [3, 11])
def test_generate_keeps_its_cache_where_that_is_exact(device, window, positions, slides, prompt):
    decoder = ag.Decoder(
        16, 2, 2, attention=partial(ag.LocalAttention, window_size=window), **positions
    )
    net = ag.TransformerWrapper(num_tokens=99, max_seq_len=8, attn_layers=decoder).to(device)
    ids, lengths = torch.randint(99, (2, prompt), device=device), []
    mask = torch.arange(prompt, device=device) >= torch.tensor([[0], [2]], device=device)
    generate = partial(ag.AutoregressiveWrapper(net).generate, ids, 20, temperature=0, mask=mask)
    expected = generate(use_cache=False)
    decoder.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert torch.equal(generate(), expected)
    assert lengths[-1] == (1 if slides else 8)


def test_varlen_with_alibi_pads_at_most_twice(monkeypatch):
    q_lengths, k_lengths = torch.tensor([1, 60, 0, 3, 1, 4]), torch.tensor([90, 70, 2, 3, 0, 4])
    offsets = [torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (q_lengths, k_lengths)]
    slopes, slots, attend = torch.rand(6, 4), [], varlen.attend

    def counting(q, k, *arguments, **options):
        slots.append([q.shape[0] * q.shape[1], k.shape[0] * k.shape[1]])
        return attend(q, k, *arguments, **options)

    def ours(q, k, v):
        return flash_attn_varlen_func(q, k, v, *offsets, 60, 90, causal=True, alibi_slopes=slopes)

    def formula(q, k, v):
        parts = q.split(q_lengths.tolist()), *(x.split(k_lengths.tolist()) for x in (k, v))
        outs = (
            reference.attention(
                *(x.transpose(0, 1)[None] for x in qkv), causal=True, alibi_slopes=s
            )
            for *qkv, s in zip(*parts, slopes, strict=True)
        )
        return torch.cat([x[0].transpose(0, 1) for x in outs])

    monkeypatch.setattr(varlen, "attend", counting)
    inputs = {"q": torch.randn(69, 4, 8), "k": torch.randn(169, 2, 8), "v": torch.randn(169, 2, 8)}
    ours(**inputs)
    assert (torch.tensor(slots).sum(0) <= 2 * torch.tensor([69, 169])).all()
    reference.assert_matches(ours, formula, **inputs)
