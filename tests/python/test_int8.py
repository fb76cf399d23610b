"""Keys and values in int8: the rounding, the kernels that read it, and the caches."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid as ag
from AttentionGrid import patterns, reference
from AttentionGrid.utils import pad_batch
from mechanisms import MECHANISMS


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def keys(*shape, device="cpu"):
    """A few channels are far larger than the others, as in trained models."""
    return (torch.randn(shape) * torch.randn(shape[-1]).exp() / 2).to(device)


def assert_reads(out, q, k8, v8, **options):
    """Rounding the queries to int16 leaves the accuracy of float16."""
    k, v = reference.dequantize_kv(k8, v8)
    exact = reference.attention(q.double(), k, v, **options)
    plain = reference.attention(q, k.to(q.dtype), v.to(q.dtype), **options)
    reference.assert_accurate("out", out, plain.half() if q.itemsize == 4 else plain, exact)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=reference.dtype_name)
def test_each_element_is_within_half_a_step(device, dtype):
    k = keys(2, 3, 50, 72, device=device).to(dtype)
    k[0, 0, 0], k[0, 0, 1, 1:] = 0, 0
    if dtype is not torch.float16:
        k[1] *= 10.0 ** torch.linspace(-30, 30, 50, device=device)[:, None]
    rows = ag.quantize_kv(k, k)
    wide_k, wide_v = reference.dequantize_kv(*rows)
    torch.testing.assert_close(ag.dequantize_kv(*rows), (wide_k.float(), wide_v.float()))
    largest = k.double().abs().amax(-1, keepdim=True)
    assert ((wide_v - k).abs() <= largest / 253).all()
    of_group = k.double().unflatten(-1, (-1, 4)).abs().amax(-1).repeat_interleave(4, -1)
    assert ((wide_k - k).abs() <= (of_group + largest * 4 / 12) / 253).all()


@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_the_size(head_dim):
    k = torch.zeros(1, 1, 1, head_dim, dtype=torch.bfloat16)
    assert sum(x.nbytes for x in ag.quantize_kv(k, k)) <= 0.57 * 2 * k.nbytes


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(reference.DTYPES),
    group=st.integers(1, 9),
    nq=st.sampled_from([1, 1, 1, 2, 30]),
    nk=st.sampled_from([1, 31, 200, 450]),
    widths=st.tuples(*[st.sampled_from([0, 8, 24, 56, 64, 88, 128, 200])] * 2),
    scattered=st.booleans(),
)
@pytest.mark.parametrize("page_size", [None, 3, 16])
def test_attention_reads_the_rows(backend, page_size, dtype, group, nq, nk, widths, scattered):
    q = torch.randn(2, 2 * group, nq, widths[0], dtype=dtype, device=backend)
    slots = -(-nk // (page_size or 1)) * (page_size or 1)
    rows = ag.quantize_kv(
        keys(2, 2, slots, widths[0], device=backend),
        torch.randn(2, 2, slots, widths[1], device=backend),
    )
    lengths = torch.tensor([nk, nk // 2], device=backend)
    options = {"causal": True, "scale": 0.1}
    seen = torch.rand(2, slots, device=backend) < (0.5 if scattered else 2)
    pattern = patterns.padding(seen) if scattered else None
    if scattered:
        options["alibi_slopes"] = torch.rand(2 * group, device=backend) / 50
    if page_size is None:
        out = ag.attention(q, *rows, pattern, kv_lengths=lengths, **options)
    else:
        order = torch.randperm(2 * slots // page_size, device=backend)
        pages = [x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)[order] for x in rows]
        table = order.argsort().view(2, -1)
        out, _ = ag.paged_attention(q, *pages, table, lengths, pattern, **options)
    assert_reads(out, q, *rows, mask=seen[:, None, None], kv_lengths=lengths, **options)


def test_the_largest_products_do_not_overflow(backend):
    q, k = torch.ones(1, 4, 1, 512, device=backend), torch.ones(1, 1, 40, 512, device=backend)
    k[:, :, ::2] *= -1
    rows = ag.quantize_kv(k, torch.randn_like(k))
    assert_reads(ag.attention(q, *rows, scale=1e-3), q, *rows, scale=1e-3)


@pytest.mark.parametrize("nq", [1, 40])
def test_hidden_keys_change_no_bit_and_seen_nan_shows(backend, nq):
    q, (k, v) = torch.randn(1, 4, nq, 64, device=backend), keys(2, 1, 1, 300, 64, device=backend)
    seen = torch.rand(1, 1, 1, 300, device=backend) < 0.7
    expected = ag.attention(q, *ag.quantize_kv(k, v), mask=seen)
    for value in (1e30, torch.inf, torch.nan):
        spoiled = (x.where(seen.mT, value) for x in (k, v))
        assert torch.equal(ag.attention(q, *ag.quantize_kv(*spoiled), mask=seen), expected)
    for index in range(3):
        inputs = [x.clone() for x in (q, k, v)]
        inputs[index][:, :, 0, 5] = torch.nan
        assert ag.attention(inputs[0], *ag.quantize_kv(*inputs[1:]))[:, :, 0].isnan().all()


def test_bad_arguments_are_named():
    x = torch.zeros(1, 1, 2, 16)
    k, v = ag.quantize_kv(x, x)
    for words, call in {
        "multiple of 8": lambda: ag.quantize_kv(x[..., :12], x),
        "k must be float32": lambda: ag.quantize_kv(k, v),
        "q must be float32": lambda: ag.attention(x.double(), k, v),
        "v must be int8": lambda: ag.attention(x, k, x),
        "as quantize_kv makes them": lambda: ag.attention(x, x.char(), x.char()),
        "q's 8 channels": lambda: ag.attention(x[..., :8], k, v),
        "last stride of 1": lambda: ag.attention(x, k.mT.contiguous().mT, v),
        "k must be float32, got int8": lambda: ag.attention_weights(x, k),
        "gradient": torch.enable_grad()(lambda: ag.attention(x.clone().requires_grad_(), k, v)),
        "expected torch.int8 or None": lambda: ag.KVCache(kv_dtype=torch.uint8),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


LAYERS = {
    "multi-query": partial(ag.MultiQueryAttention, num_kv_heads=2, rotary=ag.Rotary()),
    "local": partial(ag.LocalAttention, window_size=5),
    "global": partial(ag.GlobalAttention, window_size=5),
    "hash": partial(ag.HashAttention, num_buckets=4),
    "longnet": partial(ag.LongNet, dilation_rates=[1, 2], segment_lengths=[4, 9]),
    "memory": lambda dim, heads, causal: ag.Attention(dim, 8, heads, causal=causal, num_mem_kv=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_sequence_gives_what_it_gives_alone_and_in_one_piece(device, name):
    layer = LAYERS[name](32, 4, causal=True).to(device).eval()
    x, mask = torch.randn(3, 30, 32, device=device), torch.rand(3, 30, device=device) < 0.7
    x[~mask], sizes = torch.nan, [9, 1, 15, 1, 4]
    caches = [layer.new_cache(kv_dtype=torch.int8)]
    caches += [ag.PagedKVCache(page_size=8, kv_dtype=torch.int8)] * layer.takes_pages
    for cache in caches:
        pieces = zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
        outputs = torch.cat([layer(y, mask=flags, cache=cache) for y, flags in pieces], 1)
        for out, tokens, flags in zip(outputs, x, mask, strict=True):
            alone = layer(tokens[flags][None], cache=layer.new_cache(kv_dtype=torch.int8))[0]
            assert reference.relative_error(out[flags], alone) < 2e-4
            assert 2e-4 < reference.relative_error(alone, layer(tokens[flags][None])[0]) < 1e-2


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda x: x.name)
def test_a_model_takes_int8_or_refuses_it(mechanism):
    layer = mechanism.build(True)
    decoder = ag.Decoder(24, 1, attention=lambda *_, **__: layer)
    if layer.takes_int8:
        assert decoder.new_cache(kv_dtype=torch.int8).parts[0].kv_dtype is torch.int8
        return
    with pytest.raises(ValueError, match="takes_int8"):
        decoder.new_cache(kv_dtype=torch.int8)
    with pytest.raises(ValueError, match=r"takes_int8|got a KVCache"):
        layer(torch.ones(1, 2, 24), cache=ag.KVCache(kv_dtype=torch.int8))


def test_a_refused_step_changes_nothing(device):
    cache, x = ag.KVCache(4, kv_dtype=torch.int8), torch.randn(1, 2, 3, 16, device=device)
    with pytest.raises(ValueError, match="multiple of 8"):
        cache.append(x[..., :12], x)
    k = cache.append(x, x)[0].clone()
    for bad, words in ((x, "capacity=4"), (x[:, :, :1].half(), "expected torch.float32")):
        with pytest.raises(ValueError, match=words):
            cache.append(bad, bad)
    assert torch.equal(cache["k"], k)


def test_a_model_generates_from_int8(device):
    decoder = ag.Decoder(32, 2, 4, cross_attend=True, attn_dim_head=8)
    net = ag.TransformerWrapper(num_tokens=50, max_seq_len=20, attn_layers=decoder).to(device)
    ids, mask = pad_batch([torch.randint(50, (n,), device=device) for n in (3, 7)])
    options = {"context": torch.randn(2, 5, 32, device=device)}
    generate = partial(ag.AutoregressiveWrapper(net).generate, ids, 6, mask=mask, **options)
    seen = []
    decoder.register_forward_pre_hook(lambda *x: seen.append(x[2]["cache"]), with_kwargs=True)
    tokens = generate(temperature=0, kv_dtype=torch.int8)
    assert {part["k"].dtype for part in seen[-1].parts} == {torch.int8}
    whole = torch.cat([ids[1:], tokens[1:]], 1)
    logits = net(whole, cache=net.new_cache(kv_dtype=torch.int8), context=options["context"][1:])
    assert torch.equal(logits[0, 6:-1].argmax(1), tokens[1])
    with pytest.raises(ValueError, match="use_cache=False"):
        generate(kv_dtype=torch.int8, use_cache=False)


def test_a_model_decodes_from_int8_pages(device):
    decoder = ag.Decoder(32, 2, 4, attn_dim_head=8)
    net = ag.TransformerWrapper(num_tokens=50, max_seq_len=20, attn_layers=decoder).to(device)
    ids = torch.randint(50, (2, 11), device=device)
    paged, dense = (new(kv_dtype=torch.int8) for new in (net.new_paged_cache, net.new_cache))
    for piece in ids.split([10, 1], 1):
        torch.testing.assert_close(net(piece, cache=paged), net(piece, cache=dense))
        for cache in (paged, dense):
            cache.select([1, 1])
