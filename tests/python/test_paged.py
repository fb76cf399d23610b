"""Paged attention, and the cache that hands out its pages."""

import pytest
import torch

import AttentionGrid as ag
from AttentionGrid import patterns, reference


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
@pytest.mark.parametrize(("nq", "page_size"), [(1, 256), (3, 7), (80, 16)])
def test_pages_match_the_formula(backend, dtype, nq, page_size):
    width = 4500 // page_size if nq == 1 else 200 // page_size
    table = torch.randperm(2 * width, device=backend).view(2, width)
    q = torch.randn(2, 4, nq, 32, dtype=dtype, device=backend)
    pages = torch.randn(2, 2 * width, 2, page_size, 32, dtype=dtype, device=backend)
    k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in pages)
    lengths = torch.tensor([width * page_size, 70], device=backend)
    options = {"causal": True, "sinks": torch.randn(4, device=backend)}
    ours, _ = ag.paged_attention(q, *pages, table, lengths, **options)
    plain, exact = (
        reference.attention(q.to(t), k.to(t), v.to(t), kv_lengths=lengths, **options)
        for t in (dtype, torch.float64)
    )
    reference.assert_accurate("out", ours, plain, exact)


@pytest.mark.parametrize("axis", ["B", "H", "Nq", "P", "M", "S"])
def test_empty_sizes_give_zeros(device, axis, poisoned):
    n = dict.fromkeys(["B", "H", "Nq", "P", "M", "S"], 2) | {axis: 0}
    q = torch.ones(n["B"], n["H"], n["Nq"], 8, device=device)
    pages = torch.ones(n["P"], 1, n["S"], 8, device=device)
    table = torch.zeros(n["B"], n["M"], dtype=torch.int32, device=device)
    out, _ = ag.paged_attention(q, pages, pages, table, None)
    assert torch.equal(out, torch.zeros_like(q))


def test_a_gradient_is_refused():
    x = torch.ones(1, 1, 1, 4, requires_grad=True)
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        ag.paged_attention(x, x, x, None, None)


def with_alibi(layer):
    layer.use_alibi()
    return layer


LAYERS = {
    "rotary": lambda: ag.MultiQueryAttention(32, 4, 2, causal=True, rotary=ag.Rotary()),
    "alibi": lambda: with_alibi(ag.SelfAttention(32, 4, causal=True)),
    "local": lambda: ag.LocalAttention(32, 4, 5, causal=True),
    "dilated": lambda: ag.DilatedAttention(32, 4, [1, 2], [4, 6], causal=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_decoding_equals_one_pass(device, name):
    layer, cache = LAYERS[name]().to(device).eval(), ag.PagedKVCache(page_size=4)
    x, mask = torch.randn(3, 30, 32, device=device), torch.rand(3, 30, device=device) < 0.7
    mask[2, :9], mask[:, 25:] = False, True
    sizes = [9, 1, 15, 1, 4]
    pieces = [
        layer(y, mask=None if flags.all() else flags, cache=cache)
        for y, flags in zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
    ]
    for out, tokens, flags in zip(torch.cat(pieces, 1), x, mask, strict=True):
        torch.testing.assert_close(out[flags], layer(tokens[flags][None])[0])
    assert torch.equal(cache.lengths, mask.sum(1))
    assert cache.pages_in_use == ((mask.sum(1) + 3) // 4).sum()


def test_sequences_fork_leave_and_join(device):
    layer, cache = LAYERS["rotary"]().to(device), ag.PagedKVCache(7, page_size=4)
    x, more = torch.randn(2, 10, 32, device=device), torch.randn(4, 2, 32, device=device)
    layer(x, cache=cache)
    cache.select(torch.tensor([1, 1, 1]))
    assert cache.pages_in_use == 3
    cache.add()
    out = layer(more, cache=cache)
    whole = torch.cat([x[[1, 1, 1]], more[:3]], 1)
    torch.testing.assert_close(out, torch.cat([layer(whole)[:, 10:], layer(more[3:])]))
    assert cache.lengths.tolist() == [12, 12, 12, 2]
    assert cache.pages_in_use == 2 + 3 + 1


def test_a_refused_step_changes_nothing(device):
    layer, cache = LAYERS["rotary"]().to(device), ag.PagedKVCache(4, page_size=4)
    x = torch.randn(2, 9, 32, device=device)
    layer(x[:, :3], cache=cache)
    with pytest.raises(ValueError, match="num_pages=4"):
        layer(x[:, 3:], cache=cache)
    with pytest.raises(ValueError, match="PagedKVCache: q has shape"):
        cache.attend(*torch.ones(3, 1, 2, 3, 8, device=device))
    with pytest.raises(ValueError, match="k_pages"):
        cache.attend(*torch.ones(3, 2, 2, 3, 16, device=device))
    assert (len(cache), cache.pages_in_use) == (3, 2)
    torch.testing.assert_close(layer(x[:, 3:8], cache=cache), layer(x[:, :8])[:, 3:])


def test_a_layer_that_is_more_than_a_pattern_refuses_pages():
    with pytest.raises(ValueError, match="got a PagedKVCache"):
        ag.HashAttention(32, 4, 4, causal=True)(torch.ones(1, 2, 32), cache=ag.PagedKVCache())


def laid_out(x, layout):
    if layout == "token-major":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    return x.mT.contiguous().mT


@pytest.mark.parametrize("dtype", [*reference.DTYPES, torch.int8], ids=reference.dtype_name)
@pytest.mark.parametrize("layout", ["token-major", "transposed"])
def test_decoding_gives_the_same_bits_from_any_layout(backend, dtype, layout):
    if backend.type == "cuda" or (dtype is torch.int8 and layout == "transposed"):
        pytest.skip("CUDA may gather, and int8 rows must be contiguous")
    for length, head_dim in ((400, 8), (1616, 72)):
        q = torch.randn(2, 18, 1, head_dim).to(dtype if dtype.is_floating_point else torch.float32)
        kv = torch.randn(2, 2, 6, length, head_dim).to(q.dtype)
        kv = kv if dtype.is_floating_point else ag.quantize_kv(*kv)
        lengths = torch.tensor([length - 3, 0 if head_dim == 8 else 200])
        expected = ag.attention(q, *kv, kv_lengths=lengths)
        moved = [laid_out(x, layout) for x in kv]
        assert torch.equal(ag.attention(q, *moved, kv_lengths=lengths), expected)
        order = torch.randperm(2 * length // 16)
        pages = (x.unflatten(2, (-1, 16)).transpose(1, 2).flatten(0, 1)[order] for x in kv)
        pages = [laid_out(x, layout) for x in pages]
        out, _ = ag.paged_attention(q, *pages, order.argsort().view(2, -1), lengths)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
@pytest.mark.parametrize("heads", [4, 16, 40])
def test_values_that_are_columns_of_wide_keys(backend, dtype, heads):
    if backend.type == "cuda":
        pytest.skip("heads are at most 512 wide on CUDA")
    q, k = torch.randn(1, heads, 1, 576).to(dtype), torch.randn(1, 1, 420, 576).to(dtype)
    seen = torch.rand(420) < 0.9
    spoiled = k.where(seen[:, None], torch.nan)
    plain, exact = (
        reference.attention(q.to(t), k.to(t), k[..., :512].to(t), mask=seen)
        for t in (dtype, torch.float64)
    )
    ours = ag.attention(
        q, spoiled, spoiled[..., :512], mask=seen[None].expand(heads, 1, -1).clone()
    )
    reference.assert_accurate("out", ours, plain, exact)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
@pytest.mark.parametrize("heads", [1, 3, 4])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(1, 5), (6, 40), (16, 16), (40, 23), (31, 2)])
def test_narrow_heads_take_nothing_from_beside_their_rows(
    backend, dtype, heads, head_dim, value_dim
):
    q = torch.randn(2, 2 * heads, 1, head_dim, device=backend).to(dtype)
    seen = torch.rand(203, device=backend) < 0.8
    wide = torch.full((2, 2, 203, 50 + value_dim), torch.nan, dtype=dtype, device=backend)
    k, v = (wide[..., start : start + n].normal_() for start, n in ((0, head_dim), (47, value_dim)))
    plain, exact = (
        reference.attention(q.to(t), k.to(t), v.to(t), mask=seen) for t in (dtype, torch.float64)
    )
    mask = seen.expand(2 * heads, 1, -1)
    clean = ag.attention(q, k.contiguous(), v.contiguous(), mask=mask)
    reference.assert_accurate("out", clean, plain, exact)
    wide[:, :, ~seen] = torch.nan
    torch.testing.assert_close(ag.attention(q, k, v, mask=mask), clean, rtol=0, atol=0)


@pytest.mark.parametrize("nq", [1, 20])
@pytest.mark.parametrize("name", ["dilated", "documents", "global", "selected"])
def test_sequences_of_very_unlike_lengths_keep_their_own_options(device, name, nq):
    with device:
        lengths = torch.tensor([40, 25, 6000, 0, 30, 20, 5100, 4000, 64])
        batch, keys = len(lengths), 6000
        table = torch.randint(50, (batch, keys // 16))
        q, pages = torch.randn(batch, 2, nq, 8), torch.randn(2, 50, 1, 16, 8)
        j = torch.arange(keys)
        at = (lengths.view(-1, 1, 1, 1) - nq + torch.arange(nq)[:, None]).clamp(min=0)
        if name == "dilated":
            pattern, head = patterns.dilated([64, 2048], [1, 2]), torch.arange(2).view(2, 1, 1)
            far = (at // 2048 == j // 2048) & (at % 2 == head) & (j % 2 == head)
            mask = far.long() + (at // 64 == j // 64)
        elif name == "documents":
            ids = torch.randint(3, (batch, 1, 1, keys))
            pattern, mask = patterns.documents(ids[:, 0, 0]), ids == ids.take_along_dim(at, 3)
        elif name == "global":
            flags = torch.rand(batch, 1, 1, keys) < 0.1
            pattern = patterns.window(9, 0) | patterns.global_tokens(flags[:, 0, 0])
            mask = (at - j <= 9) | flags | flags.take_along_dim(at, 3)
        else:
            indices = torch.randint(80, (batch, 1, nq, 30))
            pattern, mask = patterns.selected(indices), (indices[..., None] == j).any(3)
        options = {
            "causal": True,
            "alibi_slopes": torch.rand(batch, 2) / 100,
            "bias": torch.randn(batch, 1, 1, keys),
        }
    k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in pages)
    ours, _ = ag.paged_attention(q, *pages, table, lengths, pattern, **options)
    plain, exact = (
        reference.attention(q.to(t), k.to(t), v.to(t), mask=mask, kv_lengths=lengths, **options)
        for t in (torch.float32, torch.float64)
    )
    reference.assert_accurate("out", ours, plain, exact)
