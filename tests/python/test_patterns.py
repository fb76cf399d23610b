"""Every pattern and random compositions against their dense definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch.nn.attention import flex_attention as flex

import AttentionGrid as ag
from AttentionGrid import attention, attention_weights, patterns
from AttentionGrid.reference import DTYPES, dtype_name
from cases import OPTIONS, Shape, check, draw_options, dropout_gains
from pattern_cases import RULES, Grid, expressions

lengths = st.integers(2, 200)
sizes = st.one_of(lengths.map(lambda n: (n, n)), st.tuples(st.integers(1, 3) | lengths, lengths))
seeds = st.integers(0, 2**16)
COMMON = [
    *RULES,
    "branches",
    "ragged",
    ("ragged", "&", "padding"),
    ("ragged", "|", "buckets"),
    (("ragged", "|", "global_tokens"), "&", "keep"),
    (("intervals", "|", "global_tokens"), "&", "padding"),
    ("window", "|", "global_tokens"),
    ("causal", "|", "prefix"),
    ("causal", "&", "documents"),
    ("causal", "&", "buckets"),
    ("causal", "&", "keep"),
    (("window", "|", "global_tokens"), "&", "padding"),
]


def check_expression(expression, shape, device, dtype, names=()):
    pattern, count = Grid(shape.batch, shape.heads, shape.nq, shape.nk, device).build(expression)
    ours, theirs = draw_options(names, shape, device, dtype)
    theirs["mask"] = count * theirs.get("mask", 1)
    if "dropout" in names:
        theirs["gains"] = dropout_gains(shape, device)
    check(*shape.draw(device, dtype), ours | {"pattern": pattern}, theirs)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize("expression", COMMON, ids=str)
def test_attention_under_common_patterns(backend, expression, dtype):
    for nq, nk in [(203, 203), (1, 203)]:
        check_expression(expression, Shape(nq=nq, nk=nk, width=32), backend, dtype)


@pytest.mark.usefixtures("poisoned")
@settings(max_examples=40)
@given(
    expressions,
    sizes,
    st.sets(st.sampled_from(sorted({*OPTIONS} - {"window", "padding", "kv_lengths"})), max_size=3),
    st.sampled_from(DTYPES),
    seeds,
)
def test_attention_under_random_compositions(backend, expression, size, options, dtype, seed):
    torch.manual_seed(seed)
    check_expression(expression, Shape(2, 4, 2, *size, 16), backend, dtype, options)


@settings(max_examples=300)
@given(expressions, sizes, st.integers(1, 3), seeds)
def test_dense_forms_of_random_compositions(device, expression, size, heads, seed):
    torch.manual_seed(seed)
    pattern, count = Grid(2, heads, *size, device).build(expression)
    visible = count > 0
    assert torch.equal(pattern.to_dense(*size, heads, device=device).expand_as(count), visible)
    assert pattern.density(*size, heads) == pytest.approx(visible.double().mean().item())

    # With equal scores, the probabilities show what the kernels were planned to visit.
    q, k = (torch.zeros(2, heads, n, 8, device=device) for n in size)
    identity = torch.eye(size[1], device=device).expand(2, heads, -1, -1)
    expected = count / count.sum(-1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(attention(q, k, identity, pattern), expected)
    torch.testing.assert_close(attention_weights(q, k, pattern), expected)


def test_density_of_a_million_tokens():
    n = 10**6
    assert patterns.window(99).density(n, n) == pytest.approx((100 * n - 99 * 50) / n**2)
    assert patterns.documents(torch.arange(n) % 8).density(n, n) == pytest.approx(1 / 8)


def test_dilated_with_a_length_that_nothing_divides():
    visible = patterns.dilated(4, 2).to_dense(13, 13, heads=2)[0]
    assert visible[1, 5].nonzero().flatten().tolist() == [5, 7]
    assert visible[:, 12].nonzero().tolist() == [[0, 12]]


def test_dilated_branches_cannot_be_united():
    with pytest.raises(ValueError, match="not united"):
        (patterns.dilated([4, 8], [1, 2]) | patterns.causal()).to_dense(8, 8)
    with pytest.raises(ValueError, match="same positive length"):
        patterns.dilated([4, 8], [1, 2, 4])


@pytest.mark.parametrize("size", [(70, 70), (40, 100)])
@pytest.mark.parametrize("block", [16, (32, 16)])
def test_a_block_mask_with_a_function(device, size, block):
    ids = torch.randint(0, 3, (2, 100), device=device).sort().values

    def visible(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (j <= i + 9 * h)

    block_mask = flex.create_block_mask(visible, 2, 3, *size, device, BLOCK_SIZE=block)
    expected = flex.create_mask(visible, 2, 3, *size, device)
    assert torch.equal(patterns.from_block_mask(block_mask).to_dense(*size), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("name", ["batch", "heads"])
def test_a_shared_block_mask_whose_function_tells_samples_or_heads_apart(name):
    reach = torch.tensor([0, 3])

    def visible(b, h, i, j):
        return j <= i + reach[b if name == "batch" else h]

    block_mask = flex.create_block_mask(visible, None, None, 20, 20, reach.device)
    with pytest.raises(ValueError, match=f"reads {name[0]}.* {name}="):
        patterns.from_block_mask(block_mask)
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        patterns.from_block_mask(block_mask, **{name: 0})
    q = torch.randn(2, 2, 20, 16)
    ours = ag.attention(q, q, q, patterns.from_block_mask(block_mask, **{name: 2}))
    torch.testing.assert_close(ours, flex.flex_attention(q, q, q, block_mask=block_mask))


@pytest.mark.usefixtures("on_device")
def test_a_block_mask_of_one_sample_needs_no_sizes():
    ids = torch.tensor([[0, 0, 1, 1, 1]])
    band = flex.and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: i < j + 2)
    for visible in (lambda b, h, i, j: ids[b, i] == ids[b, j], band):
        block_mask = flex.create_block_mask(visible, 1, None, 5, 5, ids.device)
        expected = flex.create_mask(visible, 1, 1, 5, 5, ids.device)
        assert torch.equal(patterns.from_block_mask(block_mask).to_dense(5, 5), expected)


@pytest.mark.usefixtures("on_device")
def test_a_block_mask_of_whole_blocks_stays_compact():
    counts, indices = torch.tensor([[[1, 2]]]), torch.tensor([[[[1, 0], [0, 1]]]])
    pattern = patterns.from_block_mask(flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4))
    assert pattern.tensors[0].numel() == 4
    assert pattern.to_dense(8, 8)[0, 0, ::4, ::4].tolist() == [[False, True], [True, True]]


def test_a_plot_shows_the_chosen_sequence_and_head():
    pattern = patterns.dilated(8, 2) | patterns.prefix(torch.tensor([1, 3]))
    axes = pattern.plot(12, 16, batch=1, head=1, ax=Figure().subplots())
    assert axes.images[0].get_array().tolist() == pattern.to_dense(12, 16, 2)[1, 1].tolist()
    with pytest.raises(ValueError, match="between 1 and 8192"):
        pattern.plot(10**6, 10**6)


def test_to_dense_goes_to_the_device_that_is_named():
    assert patterns.padding(torch.ones(3, dtype=torch.bool)).to_dense(3, 3, device="meta").is_meta


def test_a_pattern_prints_as_its_expression():
    pattern = (patterns.window(3) | patterns.prefix(2)) & patterns.padding(torch.ones(9).bool())
    assert repr(pattern) == "((window(3, 0) | prefix(2)) & padding([1, 9]))"


@pytest.mark.usefixtures("on_device")
def test_a_pattern_as_an_argument_of_export_and_vmap():
    class Model(torch.nn.Module):
        def forward(self, x, pattern):
            return attention(x, x, x, pattern)

    x, flags = torch.randn(1, 2, 9, 8), torch.rand(2, 1, 9) < 0.6
    first, second = (patterns.causal() & patterns.padding(each) for each in flags)
    exported = torch.export.export(Model(), (x, first)).module()
    torch.testing.assert_close(exported(x, second), attention(x, x, x, second))
    mapped = torch.vmap(Model(), (None, 0))(x, patterns.causal() & patterns.padding(flags))
    torch.testing.assert_close(mapped[1], attention(x, x, x, second))


def test_density_reads_a_lazily_negated_tensor_by_its_values():
    lengths = torch._neg_view(torch.tensor([-1, -3]))
    assert patterns.prefix(lengths).density(4, 4) == 0.5
