import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.bench.processes import threads
from AttentionGrid.ops.tokens import gather_tokens
from AttentionGrid.reference import DTYPES, assert_matches, dtype_name

ORDERS = pytest.mark.parametrize(
    "order", [{"causal": c, "allow_self": s} for c in (True, False) for s in (True, False)], ids=str
)


def draw(device, dtype=torch.float32, queries=83, keys=83, heads=4, kv_heads=4):
    shapes = {"q": (queries, heads, 16), "k": (keys, kv_heads, 16), "v": (keys, kv_heads, 24)}
    return {name: torch.randn(2, *shape).to(device, dtype) for name, shape in shapes.items()}


def labels(x, count):
    return torch.randint(count, x.shape[:3], device=x.device)


def pairs(q_labels, k_labels):
    """The two [B, N, H] along the rows and the columns of [B, H, Nq, Nk]."""
    k_labels = k_labels.repeat_interleave(q_labels.shape[2] // k_labels.shape[2], 2)
    return q_labels.mT[..., None], k_labels.mT[..., None, :]


def in_order(i, j, causal=True, allow_self=True):
    return ((j <= i) | (not causal)) & ((j != i) | allow_self)


def formula(visible, scale=None):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return reference.attention(q, k, v, mask=visible, scale=scale).transpose(1, 2)

    return attend


@ORDERS
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("mode", ["hash", "qk"])
@pytest.mark.parametrize(("queries", "kv_heads"), [(83, 4), (30, 2)])
def test_matches_the_formula(queries, kv_heads, mode, dtype, order, device):
    qkv = draw(device, dtype, queries, kv_heads=kv_heads)
    q_idx, k_idx = (labels(qkv[name], 5 if mode == "hash" else 2) for name in "qk")
    a, b = pairs(q_idx, k_idx)
    j = torch.arange(83, device=device)
    visible = (a == b if mode == "hash" else a * b > 0) & in_order(j[-queries:, None], j, **order)
    assert_matches(
        lambda q, k, v: ag.dynamic_sparse_attention(q, k, v, q_idx, k_idx, 0.3, mode, **order),
        formula(visible, 0.3),
        **qkv,
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.bfloat16])
@pytest.mark.parametrize("function", [ag.hash_sparse_attention, ag.qk_sparse_attention])
def test_labels_may_have_any_dtype(function, dtype, device):
    q, k, v = draw(device).values()
    a, b = labels(q, 2), labels(k, 2)
    assert torch.equal(function(q, k, v, a.to(dtype), b.to(dtype)), function(q, k, v, a, b))


@ORDERS
@pytest.mark.parametrize("hashed", [False, True])
def test_kernels_follow_any_positions(hashed, order, device):
    """Unsorted, repeated, far apart and padded."""
    qkv = draw(device, queries=45, keys=70, kv_heads=2)
    q_idx, k_idx = ((labels(qkv[name], 40) - 5) * 10**9 for name in "qk")
    i, j = pairs(q_idx, k_idx)
    visible = (i >= 0) & (j >= 0) & in_order(i, j, **order)
    function, options = ag.qk_sparse_attention_kernel, {"q_idx": q_idx, "k_idx": k_idx, **order}
    if hashed:
        function = ag.hash_sparse_attention_kernel
        options |= {"q_hash": labels(qkv["q"], 3), "k_hash": labels(qkv["k"], 3)}
        visible &= torch.eq(*pairs(options["q_hash"], options["k_hash"]))
    assert_matches(lambda q, k, v: function(q, k, v, **options), formula(visible), **qkv)


@pytest.mark.parametrize("kernel", [ag.qk_sparse_attention_kernel, ag.hash_sparse_attention_kernel])
def test_kernels_without_positions_are_plain_attention(kernel, device):
    assert_matches(lambda q, k, v: kernel(q, k, v, 0.5), formula(None, 0.5), **draw(device))


def test_the_steps_add_up_to_the_whole(device):
    q, k, v = draw(device).values()
    q_keep, k_keep = labels(q, 2), labels(k, 2)
    q_c, q_index, q_counts = ag.compact(q, q_keep)
    k_c, k_index, k_counts = ag.compact(k, k_keep)
    v_c, _, _ = ag.compact(v, k_keep, k_index)
    q_idx, k_idx = ag.pad_index(q_index, q_counts), ag.pad_index(k_index, k_counts)
    out = ag.qk_sparse_attention_kernel(q_c, k_c, v_c, q_idx=q_idx, k_idx=k_idx)
    assert_close(out, gather_tokens(ag.qk_sparse_attention(q, k, v, q_keep, k_keep), q_index))

    q_ids, k_ids = labels(q, 4), labels(k, 4)
    q_s, q_hash, q_idx = ag.sort_bucketed_attention(q, q_ids)
    k_s, k_hash, k_idx = ag.sort_bucketed_attention(k, k_ids)
    v_s, _, _ = ag.sort_bucketed_attention(v, k_ids)
    out = ag.hash_sparse_attention_kernel(
        q_s, k_s, v_s, q_idx=q_idx, k_idx=k_idx, q_hash=q_hash, k_hash=k_hash
    )
    assert_close(out, gather_tokens(ag.hash_sparse_attention(q, k, v, q_ids, k_ids), q_idx))


def take(x, index):
    return x.gather(1, index[..., None].expand(-1, -1, -1, x.shape[3]))


SHAPES = st.tuples(*(st.integers(0, most) for most in (3, 40, 3, 5)))


@settings(max_examples=40)
@given(shape=SHAPES, share=st.sampled_from([0, 0.4, 1]), dtype=st.sampled_from(DTYPES))
def test_compact_and_pad_index(shape, share, dtype, device):
    x, keep = torch.randn(shape).to(device, dtype), torch.rand(shape[:3], device=device) < share
    _, index, counts = ag.compact(x, keep.float())
    longest = max(keep.sum(1).flatten().tolist(), default=0)
    assert torch.equal(counts, keep.sum(1))
    assert torch.equal(index, (~keep).byte().argsort(dim=1, stable=True)[:, :longest])
    assert_matches(lambda x: ag.compact(x, keep)[0], lambda x: take(x, index), x=x)
    assert torch.equal(ag.pad_index(index, counts, -9), index.where(keep.gather(1, index), -9))


@settings(max_examples=40)
@given(shape=SHAPES, spread=st.sampled_from([1, 4, 2**40]))
def test_sort_is_stable(shape, spread, device):
    x = torch.randn(shape[::-1], device=device).permute(3, 2, 1, 0)
    ids = labels(x, spread) - spread // 2
    expected_ids, expected_index = ids.sort(dim=1, stable=True)
    sorted_x, sorted_ids, index = ag.sort_bucketed_attention(x, ids)
    assert torch.equal(sorted_ids, expected_ids)
    assert torch.equal(index, expected_index)
    assert torch.equal(sorted_x, take(x, index))


@pytest.mark.parametrize("count", [8, 11, 40])
@pytest.mark.parametrize("spread", [1, 5, 2**40])
def test_many_threads_share_the_sort_of_a_long_row(spread, count):
    x = torch.randn(1, 9001, 2, 1)
    ids, keep = labels(x, spread) - spread // 2, labels(x, 3) > 0
    with threads(count):
        sorted_ids, index = ag.sort_bucketed_attention(x, ids)[1:]
        compacted = ag.compact(x, keep)
    assert_close((sorted_ids, index), tuple(ids.sort(dim=1, stable=True)), rtol=0, atol=0)
    assert_close(compacted, ag.compact(x, keep), rtol=0, atol=0)


@pytest.mark.parametrize("period", [512, 700, 4096])
def test_a_row_is_sorted_although_its_pieces_are_in_order(period):
    q, k, v = torch.randn(3, 1, 1, 4096, 4)
    ids = (torch.arange(4096) % period // 64).view(1, 1, -1)
    with threads(8):
        out = ag.attention(q, k, v, pattern=ag.patterns.buckets(ids, ids))
    visible = ids[..., None] == ids[..., None, :]
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, visible))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_gradients_of_a_repeated_index_add_up(dtype, device):
    x, index = (
        torch.randn(2, 9, 3, 5).to(device, dtype),
        torch.randint(-2, 9, (2, 20, 3)).to(device),
    )
    assert_matches(
        lambda x: gather_tokens(x, index),
        lambda x: take(x, index.clamp(min=0)) * (index >= 0)[..., None],
        x=x,
    )


@pytest.mark.parametrize("shape", [(8,), (0, 8), (50, 8), (2, 50, 3, 8)])
@pytest.mark.parametrize("count", [1, 2, 5, 16])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_lsh_buckets(shape, count, dtype, device):
    x = torch.randn(shape).to(device, dtype)
    directions = torch.randn(8, (count + 1) // 2, generator=torch.Generator().manual_seed(3))
    projections = x @ (directions / directions.norm(dim=0)).to(x)
    expected = torch.cat([projections, -projections], -1)[..., :count].argmax(-1)
    assert torch.equal(ag.lsh_buckets(x, count, torch.Generator().manual_seed(3)), expected)


def test_compile_and_vmap(device):
    def steps(q, k, v, ids):
        q, q_hash, q_idx = ag.sort_bucketed_attention(q, ids)
        out = ag.hash_sparse_attention_kernel(
            q, k, v, q_idx=q_idx, k_idx=ids, q_hash=q_hash, k_hash=ids
        )
        return out + ag.qk_sparse_attention(q, k, v, (ids > 0).float(), ids < 2)

    q, k, v = draw(device, queries=20, keys=20).values()
    ids = labels(q, 3)
    expected = steps(q, k, v, ids)
    assert_close(torch.vmap(steps)(*(x[:, None] for x in (q, k, v, ids)))[:, 0], expected)
    assert_close(torch.compile(steps, fullgraph=True, backend="aot_eager")(q, k, v, ids), expected)
    compiled = torch.compile(ag.compact, fullgraph=True, backend="aot_eager")
    assert_close(compiled(q, ids > 0), ag.compact(q, ids > 0))


X, IDS = torch.zeros(1, 5, 2, 4), torch.zeros(1, 5, 2, dtype=torch.int64)


def test_an_unknown_mode_is_a_key_error():
    with pytest.raises(KeyError, match="sparsity_mode is 'other'"):
        ag.dynamic_sparse_attention(X, X, X, IDS, IDS, sparsity_mode="other")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ag.hash_sparse_attention(X, X, X, IDS.mT, IDS),
            r"q_bucket_idx has shape \[1, 2, 5",
        ),
        (lambda: ag.hash_sparse_attention(X, X, X, IDS, IDS + 0.5), "k_bucket_idx holds 0.5"),
        (lambda: ag.qk_sparse_attention(X, X, X, IDS + 2, IDS), "q_keep holds 2; expected only 0"),
        (lambda: ag.qk_sparse_attention_kernel(X, X, X, q_idx=IDS), "k_idx is None"),
        (lambda: ag.qk_sparse_attention_kernel(X, X, X[0]), "v has shape"),
        (lambda: ag.hash_sparse_attention_kernel(X, X, X, k_hash=IDS), "q_hash is None"),
        (lambda: ag.compact(X, IDS, IDS + 5), "index must be below N=5, got 5"),
        (lambda: ag.pad_index(IDS, IDS[0]), "indices_per_head must have shape"),
        (lambda: ag.lsh_buckets(X, 0), "num_buckets is 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
