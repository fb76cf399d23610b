"""`selected` and `top_keys`, at sizes that reach each form of plan."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid as ag
from AttentionGrid import patterns, reference
from AttentionGrid.bench.processes import threads
from AttentionGrid.reference import DTYPES, dtype_name
from cases import OPTIONS, Shape, check, draw_options, dropout_gains, seeded_attention
from pattern_cases import Grid

# Each has a shape, the heads of its indices, K and the size of a block.
FORMS = {
    "tokens of 16 heads": (Shape(1, 16, 1, 40, 530, 32, 64), 1, 230, 1),
    "tokens of each head": (Shape(2, 2, 1, 50, 530, 64), 2, 20, 1),
    "small blocks": (Shape(2, 8, 2, 40, 530), 1, 9, 3),
    "blocks of each head": (Shape(1, 4, 2, 530, 530), 4, 3, 64),
    "long blocks of 2 heads": (Shape(2, 2, 1, 300, 700), 1, 2, 200),
    "a step": (Shape(2, 8, 2, 1, 4500), 1, 30, 64),
    "a step with narrow rows": (Shape(1, 3, 1, 2, 900, 6), 3, 4, 16),
    "many tokens": (Shape(1, 2, 2, 70, 530), 2, 200, 1),
}


def draw(form, device):
    shape, heads, count, size = FORMS[form]
    indices = torch.randint(-1, -(-shape.nk // size), (shape.batch, heads, shape.nq, count))
    indices = indices.to(device)
    return shape, patterns.selected(indices, size), reference.selected_mask(indices, shape.nk, size)


def check_under(pattern, visible, shape, names, device, dtype):
    ours, theirs = draw_options(names, shape, device, dtype)
    ours["pattern"] = pattern & ours["pattern"] if "pattern" in ours else pattern
    theirs["mask"] = visible & theirs.get("mask", True)
    if "dropout" in names:
        theirs["gains"] = dropout_gains(shape, device)
    check(*shape.draw(device, dtype), ours, theirs)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=5)
@given(st.sets(st.sampled_from(OPTIONS), max_size=4), st.sampled_from(DTYPES), st.integers(0, 999))
def test_selected_matches_the_formula(device, form, names, dtype, seed):
    torch.manual_seed(seed)
    shape, pattern, visible = draw(form, device)
    check_under(pattern, visible, shape, names, device, dtype)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dropped", [1, 37, 63, 64])
def test_many_tokens_among_keys_that_have_moved(device, dropped):
    shape, pattern, visible = draw("many tokens", device)
    kept = (torch.arange(shape.nk, device=device) >= dropped).expand(1, 1, -1)
    pattern &= patterns.keep(kept.new_ones(1, 1, shape.nq), kept)
    visible = visible & kept
    check_under(pattern, visible, shape, (), device, torch.float32)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("other", ["window", "buckets", "selected"])
def test_unions_with_selected(device, form, other):
    shape, pattern, visible = draw(form, device)
    second, count = Grid(shape.batch, shape.heads, shape.nq, shape.nk, device).build(other)
    pattern, visible = second | pattern, visible | (count > 0)
    names = {"causal", "return_lse"} | ({"sinks"} if other == "window" else set())
    check_under(pattern, visible, shape, names, device, torch.float32)
    density = pattern.density(shape.nq, shape.nk, shape.heads)
    assert density == pytest.approx(visible.double().mean().item())


@pytest.mark.parametrize("form", FORMS)
def test_selected_reads_pages(device, form):
    shape, pattern, visible = draw(form, device)
    q, k, v = shape.draw(device)
    table = torch.randperm(shape.batch * shape.nk // 10, device=device)
    pages = (x.unflatten(2, (-1, 10)).transpose(1, 2).flatten(0, 1) for x in (k, v))
    pages = [x[table.argsort()] for x in pages]
    lengths = torch.full((shape.batch,), shape.nk, device=device)
    out, _ = ag.paged_attention(
        q, *pages, table.view(shape.batch, -1), lengths, pattern=pattern, causal=True
    )
    torch.testing.assert_close(out, reference.attention(q, k, v, mask=visible, causal=True))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(("heads", "width"), [(3, 64), (16, 128), (19, 34), (270, 32)])
def test_lists_of_every_length_for_few_and_many_heads(backend, dtype, heads, width):
    """Few heads read the rows in place, and others pack them. Rows that no list names hold NaN."""
    lengths = torch.tensor([0, 1, 2, 13, 191, 192, 193, 205])
    q, k, v = Shape(1, heads, 1, len(lengths), 420, width, 64).draw(backend, dtype)
    indices = torch.rand(len(lengths), 210).argsort()[:, :205] * 2
    indices = indices.where(torch.arange(205) < lengths[:, None], -1)[None, None].to(backend)
    pattern = patterns.selected(indices)
    check(q, k, v, {"pattern": pattern}, {"mask": reference.selected_mask(indices, 420)})
    spoiled = [x.index_fill(2, torch.arange(1, 420, 2, device=backend), torch.nan) for x in (k, v)]
    found = [
        reference.differentiate(partial(ag.attention, pattern=pattern), {"q": q, "k": x, "v": y})
        for x, y in ((k, v), spoiled)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("names", [(), ("sinks", "return_lse", "causal"), ("dropout", "window")])
@pytest.mark.parametrize(
    ("shape", "heads", "count", "size"),
    [
        (Shape(1, 16, 1, 300, 256, 64), 1, 100, 1),
        (Shape(3, 2, 1, 200, 700, 19), 2, 40, 1),
        (Shape(1, 4, 1, 600, 640, 32), 1, 4, 32),
        (Shape(1, 6, 3, 400, 500, 19), 6, 2, 100),
    ],
    ids=["shared lists", "own lists", "shared blocks", "own blocks"],
)
def test_workers_that_share_a_kv_head_change_no_bit(shape, heads, count, size, names, dtype):
    q, k, v = shape.draw("cpu", dtype)
    indices = torch.randint(-1, shape.nk // size, (shape.batch, heads, shape.nq, count))
    options, _ = draw_options(set(names) - {"window"}, shape, "cpu", dtype)
    options["pattern"] = patterns.selected(indices, size)
    if "window" in names:
        options["pattern"] |= patterns.window(5)
    inputs = {"q": q, "k": k, "v": v} | {x: options.pop(x) for x in {"sinks"} & set(names)}
    threads, found = torch.get_num_threads(), []
    try:
        for workers in (1, 2, 7):
            torch.set_num_threads(workers)
            found.append(reference.differentiate(partial(seeded_attention, **options), inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 16])
def test_selected_trains_on_half_a_million_tokens(size):
    """One bit for each pair would take 32 GiB."""
    n = 2**19
    x = torch.ones(1, 1, n, 4, requires_grad=True)
    pattern = patterns.selected((torch.arange(n) * 7919 % n // size)[:, None], size)
    out = ag.attention(x, x, x, pattern | patterns.window(0))
    assert out.allclose(x)
    assert torch.autograd.grad(out.sum(), x)[0].mean().item() == pytest.approx(1)


def test_a_kept_plan_follows_its_indices_and_the_sharing_of_heads():
    indices = torch.randint(2100, (2100, 8))
    pattern = patterns.selected(indices)
    for heads, kv_heads in [(2, 1), (2, 1), (2, 2)]:
        indices.numpy()[-1] = torch.randint(2100, (8,))
        q, k, v = Shape(1, heads, kv_heads, 2100, 2100, 8).draw("cpu")
        before = patterns.plan_cache_info()
        first, again = (ag.attention(q, k, v, pattern) for _ in range(2))
        assert patterns.plan_cache_info().reused == before.reused + 1
        expected = reference.attention(q, k, v, mask=reference.selected_mask(indices, 2100))
        torch.testing.assert_close((first, again), (expected, expected))


@pytest.mark.parametrize(
    ("indices", "size", "message"),
    [
        ([[0], [-2]], 1, "at least -1 .* got -2 in row 1"),
        ([[3], [0]], 4, "below .* = 3, got 3 in row 0"),
        ([[0]], 1, "indices of selected"),
        ([[0], [0]], 0, "block_size must be positive"),
    ],
)
def test_bad_indices(indices, size, message):
    with pytest.raises(ValueError, match=message):
        patterns.selected(torch.tensor(indices), size).to_dense(2, 9)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(0, 30), st.integers(1, 150), st.integers(0, 900), st.integers(1, 40)),
    st.integers(1, 20) | st.integers(1, 1000),
    st.fixed_dictionaries({"causal": st.booleans(), "scale": st.sampled_from([None, -2.0, 0.0])}),
    st.sampled_from(DTYPES),
    st.integers(0, 999),
)
def test_top_keys_equals_a_full_sort(backend, sizes, top_k, options, dtype, seed):
    """Small integers make every score exact, and many equal."""
    torch.manual_seed(seed)
    heads, nq, nk, width = sizes
    shapes = (2, heads, nq, width), (2, nk, width), (2, heads, nq)
    inputs = [torch.randint(-2, 3, shape).to(backend, dtype) for shape in shapes]
    options["key_mask"] = (torch.rand(2, nk) < 0.8).to(backend) if seed % 2 else None
    expected = reference.top_keys(*(x.double() for x in inputs), top_k, **options)
    assert torch.equal(ag.top_keys(*inputs, top_k, **options), expected)


@pytest.mark.parametrize(("top_k", "causal"), [(7, False), (7, True), (2497, True)])
@pytest.mark.parametrize(
    ("sizes", "count"), [((4, 1, 40), 3), ((3, 5, 20), 16), ((36, 7, 400), 24)]
)
def test_more_threads_than_queries_divide_the_keys(backend, sizes, count, top_k, causal):
    heads, queries, width = sizes
    shapes = (2, heads, queries, width), (2, 2500, width), (2, heads, queries)
    inputs = [torch.randint(-2, 3, shape).to(backend, torch.float32) for shape in shapes]
    mask = torch.rand(2, 2500, device=backend) < 0.9
    mask[0, 400:1400] = False
    options = {"causal": causal, "key_mask": mask, "scale": 1.0}
    expected = reference.top_keys(*(x.double() for x in inputs), top_k, **options)
    with threads(count):
        assert torch.equal(ag.top_keys(*inputs, top_k, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_top_keys_ranks_real_and_extreme_scores(device, dtype):
    k = torch.randn(1, 3000, 1).abs().to(device, dtype)
    k[0, [5, 2000, 2999], 0] = torch.tensor([torch.inf, torch.nan, torch.inf]).to(k)
    q, weights = torch.ones(1, 1, 2, 1).to(k), torch.tensor([[[1.0, -1.0]]]).to(k)
    for top_k in (1, 2, 100, 2999):
        expected = reference.top_keys(q.double(), k.double(), weights.double(), top_k, causal=False)
        assert torch.equal(ag.top_keys(q, k, weights, top_k, causal=False), expected)
