"""The functions of flash-attn, against the formula for one sequence at a time."""

import inspect
from itertools import accumulate, pairwise

import pytest
import torch

from AttentionGrid import reference
from AttentionGrid.integrations import flash_attn as flash

SLOPES = torch.tensor([[0.5, 0.25, 0.1, 0.0], [0.1, 0.2, 0.3, 0.4]]).repeat(3, 1)
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.4},
    "window": {"window_size": (3, 2), "softcap": 1.5},
    "causal window": {"window_size": (4, 9), "causal": True},
    "right only": {"window_size": (-1, 1)},
    "alibi": {"alibi_slopes": SLOPES[0], "causal": True},
    "alibi by sequence": {"alibi_slopes": SLOPES},
}
each_option = pytest.mark.parametrize("name", OPTIONS)


def options_of(name, device, batch):
    options = dict(OPTIONS[name])
    if (slopes := options.get("alibi_slopes")) is not None:
        options["alibi_slopes"] = (slopes[:batch] if slopes.ndim == 2 else slopes).to(device)
    return options


def one_sequence(q, k, v, b, options):
    """The output [Nq, H, D] and the log-sum-exp [H, Nq] of sequence b."""
    rows, keys = (torch.arange(len(x), device=q.device) for x in (q, k))
    ahead = keys - (rows[:, None] + len(k) - len(q))
    left, right = (size % 10**6 for size in options.get("window_size", (-1, -1)))
    slopes = options.get("alibi_slopes")
    out, lse = reference.attention(
        *(x.transpose(0, 1)[None] for x in (q, k, v)),
        causal=options.get("causal", False),
        mask=(-left <= ahead) & (ahead <= right),
        scale=options.get("softmax_scale"),
        softcap=options.get("softcap"),
        alibi_slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[b],
        return_lse=True,
    )
    return out[0].transpose(0, 1), lse[0]


def each_sequence(qs, ks, vs, options):
    parts = [one_sequence(*x, b, options) for b, x in enumerate(zip(qs, ks, vs, strict=True))]
    return zip(*parts, strict=True)


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


@each_option
@pytest.mark.parametrize(("nq", "nk"), [(5, 70), (9, 4)])
def test_batched(device, name, nq, nk):
    options = options_of(name, device, 2)
    reference.assert_matches(
        lambda q, k, v: flash.flash_attn_func(q, k, v, return_attn_probs=True, **options)[:2],
        lambda q, k, v: tuple(map(torch.stack, each_sequence(q, k, v, options))),
        q=torch.randn(2, nq, 4, 16, device=device),
        k=torch.randn(2, nk, 2, 16, device=device),
        v=torch.randn(2, nk, 2, 16, device=device),
    )


@each_option
@pytest.mark.parametrize("same", [False, True], ids=["own offsets", "shared offsets"])
def test_varlen(device, name, same):
    options = options_of(name, device, 6)
    nq = [3, 0, 70, 9, 2, 1]
    nk = nq if same else [40, 5, 75, 4, 0, 1]
    cu_q = offsets_of(nq, device)
    cu_k = cu_q if same else offsets_of(nk, device)

    def ours(q, k, v):
        arguments = (q, k, v, cu_q, cu_k, max(nq), max(nk))
        return flash.flash_attn_varlen_func(*arguments, return_attn_probs=True, **options)[:2]

    def formula(q, k, v):
        outs, lses = each_sequence(q.split(nq), k.split(nk), v.split(nk), options)
        return torch.cat(outs), torch.cat(lses, 1)

    q, k = torch.randn(sum(nq), 4, 16, device=device), torch.randn(sum(nk), 2, 16, device=device)
    reference.assert_matches(ours, formula, q=q, k=k, v=torch.randn_like(k))


@pytest.mark.parametrize("name", ["plain", "alibi by sequence"])
def test_tokens_past_the_last_offset_give_zero(device, name, poisoned):
    qkv, cu = torch.randn(8, 3, 4, 8, device=device), offsets_of([3, 3], device)
    out = flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 3, **options_of(name, device, 2))
    assert out[:6].ne(0).all()
    assert out[6:].eq(0).all()


def test_packed_forms_pass_on_every_option(device):
    qkv, cu = torch.randn(2, 9, 3, 4, 8, device=device), offsets_of([9, 9], device)
    flat = qkv.flatten(0, 1)
    options = (0.0, 0.3, True, (4, 4), 2.0, SLOPES[0].to(device), False, True)
    out, lse, _ = flash.flash_attn_func(*qkv.unbind(2), *options)
    for result in (
        flash.flash_attn_qkvpacked_func(qkv, *options),
        flash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
    ):
        torch.testing.assert_close(result, (out, lse, None))
    for result in (
        flash.flash_attn_varlen_qkvpacked_func(flat, cu, 9, *options),
        flash.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], cu, cu, 9, 9, *options),
    ):
        torch.testing.assert_close(result, (out.flatten(0, 1), torch.cat(list(lse), 1), None))


def test_dropout_drops_weights(device):
    ones, cu = torch.ones(64, 3, 1, 8, device=device), offsets_of([1] * 64, device)
    for out in (
        flash.flash_attn_qkvpacked_func(ones[:, None], 0.5),
        flash.flash_attn_varlen_qkvpacked_func(ones, cu, 1, 0.5),
    ):
        assert out.unique().tolist() == [0, 2]


def turned(x, cos, sin, interleaved):
    """As complex numbers, for x [N, H, D] and a row of the tables for each token."""
    width = 2 * cos.shape[1]
    pairs = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    z = torch.view_as_complex((pairs if interleaved else pairs.mT).contiguous())
    pairs = torch.view_as_real(z * torch.complex(cos, sin)[:, None])
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., width:]], -1)


def store(whole, lengths, kind):
    """The sequences [3, 48, ...] as a cache with NaN in its spare slots, and where they lie."""
    whole = whole.clone()
    whole[torch.arange(48) >= torch.tensor(lengths)[:, None]] = torch.nan
    if kind == "rows":
        return whole, {}
    pieces = whole if kind == "cache_batch_idx" else whole.unflatten(1, (6, 8)).flatten(0, 1)
    places = torch.randperm(len(pieces) + 2, generator=torch.Generator().manual_seed(1))[2:]
    cache = whole.new_full((len(pieces) + 2, *pieces.shape[1:]), torch.nan)
    cache[places] = pieces
    return cache, {kind: places.view(3, -1).squeeze(1).to(whole.device, torch.int32)}


@each_option
@pytest.mark.parametrize("kind", ["rows", "cache_batch_idx", "block_table"])
@pytest.mark.parametrize(
    ("new", "interleaved", "leftpad"), [(0, None, 2), (1, True, 0), (5, False, 1), (3, None, 0)]
)
def test_kvcache(device, name, kind, new, interleaved, leftpad):
    options, before = options_of(name, device, 3), [43, 0 if new else 9, 14]
    pads = [leftpad, 0, 3 * leftpad]
    q = torch.randn(3, new or 2, 4, 16, device=device)
    k, v = torch.randn(2, 3, 48, 2, 16, device=device)
    (k_cache, extra), (v_cache, _) = store(k, before, kind), store(v, before, kind)
    extra["cache_seqlens"] = torch.tensor(before, dtype=torch.int32, device=device)
    if leftpad:
        extra["cache_leftpad"] = torch.tensor(pads, dtype=torch.int32, device=device)
    for key, x in {"k": k, "v": v}.items() if new else ():
        extra[key] = torch.stack([x[b, n : n + new] for b, n in enumerate(before)])
    queries = list(q)
    if interleaved is not None:
        angles = torch.rand(48, 6, device=device) * 6
        cos, sin = angles.cos(), angles.sin()
        extra |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        count = new if {"causal", "window_size"} & options.keys() else 1
        for b, n in enumerate(before):
            fresh = slice(n, n + new)
            k[b, fresh] = turned(k[b, fresh], cos[fresh], sin[fresh], interleaved)
            queries[b] = turned(q[b], cos[n : n + count], sin[n : n + count], interleaved)

    ours = flash.flash_attn_with_kvcache(
        q, k_cache, v_cache, return_softmax_lse=True, **extra, **options
    )
    after = [n + new for n in before]
    seen = ([x[b, pads[b] : n] for b, n in enumerate(after)] for x in (k, v))
    torch.testing.assert_close(
        ours, tuple(map(torch.stack, each_sequence(queries, *seen, options)))
    )
    for cache, x in ((k_cache, k), (v_cache, v)):
        torch.testing.assert_close(cache, store(x, after, kind)[0], equal_nan=True)


@pytest.mark.parametrize("name", ["causal window", "alibi"])
def test_varlen_reads_pages(device, name):
    options, nq, nk = options_of(name, device, 3), [20, 1, 3], [20, 48, 9]
    q, (k, v) = torch.randn(24, 4, 16, device=device), torch.randn(2, 3, 48, 2, 16, device=device)
    (k_pages, table), (v_pages, _) = store(k, nk, "block_table"), store(v, nk, "block_table")
    cu_q, cu_k = offsets_of(nq, device), offsets_of(nk, device)
    out = flash.flash_attn_varlen_func(q, k_pages, v_pages, cu_q, cu_k, 20, 48, **table, **options)
    seen = ([x[b, :n] for b, n in enumerate(nk)] for x in (k, v))
    torch.testing.assert_close(out, torch.cat(next(each_sequence(q.split(nq), *seen, options))))

    q.requires_grad_()
    out = flash.flash_attn_varlen_func(q, k_pages, v_pages, cu_q, cu_k, 20, 48, **table, **options)
    seen = ([x[b, :n] for b, n in enumerate(nk)] for x in (k, v))
    results = out, torch.cat(next(each_sequence(q.split(nq), *seen, options)))
    upstream = torch.randn_like(out)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, q, upstream)) for y in results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 7}, "kv_lengths must be between 0 and 8, got 9"),
        ({"cache_seqlens": -1}, "counts the new tokens"),
        ({"cache_seqlens": None}, "cache_seqlens must say"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "page_table in use must be between 0 and 1"),
        ({"block_table": torch.tensor([[0], [-1]])}, "page_table in use"),
        ({"cache_leftpad": torch.zeros(2)}, "cache_leftpad must be int32"),
        ({"v": torch.ones(2, 3, 1, 4)}, "new_v must have shape"),
        ({"v": None}, "v must be a tensor"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"rotary_cos": torch.ones(7, 2), "rotary_sin": torch.ones(7, 2)}, "at least 8 rows"),
    ],
)
def test_a_bad_step_leaves_the_cache_alone(change, message):
    cache, x = torch.zeros(2, 2, 8, 1, 4), torch.ones(2, 2, 1, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        flash.flash_attn_with_kvcache(x, *cache, **{"k": x, "v": x, "cache_seqlens": 3} | change)
    assert not cache.any()


@pytest.mark.parametrize("slopes", [None, torch.ones(2, 1)])
@pytest.mark.parametrize("offsets", [[0, 5, 3], [0, 3, 9], [-1, 3, 6], [0, 6]])
def test_bad_offsets_are_refused(slopes, offsets):
    x, good = torch.ones(6, 1, 4), torch.tensor([0, 3, 6])
    for cu in pairwise([good, torch.tensor(offsets), good]):
        with pytest.raises(ValueError, match=r"cu_seqlens|offsets"):
            flash.flash_attn_varlen_func(x, x, x, *cu, 9, 9, alibi_slopes=slopes)


def test_a_step_compiles_whole(device):
    def step(cache, x, table):
        return flash.flash_attn_with_kvcache(x, *cache, x, x, cache_seqlens=5, block_table=table)

    x, table = torch.randn(2, 1, 2, 8, device=device), torch.tensor([[3, 0], [1, 2]]).to(device)
    caches = torch.randn(2, 4, 4, 2, 8, device=device).repeat(2, 1, 1, 1, 1, 1)
    ours, plain = ([y.clone() for y in cache] for cache in caches)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close((compiled(ours, x, table), ours), (step(plain, x, table), plain))


def test_positional_order_is_that_of_flash_attn():
    assert " ".join(inspect.signature(flash.flash_attn_varlen_func).parameters) == (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal "
        "window_size softcap alibi_slopes deterministic return_attn_probs block_table"
    )
    assert " ".join(inspect.signature(flash.flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse"
    )
