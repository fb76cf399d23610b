from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from AttentionGrid import reference, rotary_embedding
from AttentionGrid.reference import DTYPES, assert_matches


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 70)),
    pairs=st.sampled_from([0, 1, 3, 8, 11, 32, 40, 250]),
    rest=st.sampled_from([0, 0, 1, 12]),
    interleaved=st.booleans(),
    base=st.sampled_from([1.0, 100.0, 10000.0, 1e6]),
    positions=st.sampled_from([0, -7, 10**6, "shared", "own"]),
    layout=st.permutations(range(4)),
    dtype=st.sampled_from(DTYPES),
)
def test_matches_the_formula(
    shape, pairs, rest, interleaved, base, positions, layout, dtype, backend
):
    sizes = (*shape, 2 * pairs + rest)
    x = torch.randn([sizes[axis] for axis in layout]).to(backend, dtype)
    x = x.permute([layout.index(axis) for axis in range(4)])
    if positions == "shared":
        positions = torch.randint(10**6, shape[2:], dtype=torch.int32, device=backend)
    elif positions == "own":
        positions = torch.randint(10**6, shape[::2], device=backend)
    options = {"rotary_dim": 2 * pairs, "base": base, "interleaved": interleaved}
    assert_matches(
        lambda x: rotary_embedding(x, positions, **options),
        lambda x: reference.rotary_embedding(x, positions, **options),
        x=x,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("pairs", "width"), [(16, 32), (5, 13), (16, 48), (19, 54)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_give_the_angles(pairs, width, interleaved, dtype, backend):
    angles = torch.arange(90.0).double()[:, None] * 7.0 ** -(torch.arange(pairs).double() / pairs)
    tables = tuple(y.float().to(backend) for y in (angles.cos(), angles.sin().T.contiguous().T))
    for positions in (70, torch.randint(90, (2, 20), device=backend)):
        assert_matches(
            partial(rotary_embedding, positions=positions, interleaved=interleaved, tables=tables),
            partial(
                reference.rotary_embedding,
                positions=positions,
                rotary_dim=2 * pairs,
                base=7,
                interleaved=interleaved,
            ),
            x=torch.randn(2, 3, 20, width).to(backend, dtype),
        )


def test_tables_that_also_scale_have_the_exact_gradient():
    x, tables = torch.randn(1, 2, 3, 7).double(), tuple(torch.randn(2, 4, 3).double())
    assert torch.autograd.gradcheck(partial(rotary_embedding, tables=tables), x.requires_grad_())


@pytest.mark.parametrize("interleaved", [False, True])
def test_double_precision(interleaved):
    x = torch.randn(2, 3, 300, 10, dtype=torch.float64)
    options = {"rotary_dim": 6, "interleaved": interleaved}
    assert_close(
        rotary_embedding(x, **options), reference.rotary_embedding(x, **options), rtol=0, atol=1e-12
    )
    small = x[:1, :2, :3].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: rotary_embedding(x, 5, **options), small)


def test_a_nan_stays_in_its_pair(backend):
    x = torch.ones(1, 2, 3, 7, device=backend)
    x[0, 1, 1, 0] = torch.nan
    bad = rotary_embedding(x, rotary_dim=6).isnan().nonzero().tolist()
    assert bad == [[0, 1, 1, 0], [0, 1, 1, 3]]


def test_vmap(device):
    x, positions = torch.randn(3, 2, 2, 5, 8).to(device), torch.randint(99, (3, 2, 5)).to(device)
    expected = torch.stack(
        [reference.rotary_embedding(*sample) for sample in zip(x, positions, strict=True)]
    )
    assert_close(torch.vmap(rotary_embedding)(x, positions), expected)


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (7, {}, "must be even, got 7"),
        (8, {"rotary_dim": 10}, "rotary_dim must be between 0 and 8, got 10"),
        (8, {"base": 0.0}, "base must be finite and at least 1"),
        (8, {"tables": tuple(torch.ones(2, 2, 4))}, "each of positions.* between 0 and 1, got 2"),
        (8, {"tables": tuple(torch.ones(2, 3, 5))}, "columns in cosines .* 0 and 4, got 5"),
        (8, {"tables": (torch.ones(3, 4), torch.ones(3, 2))}, "sines must have shape"),
        (8, {"tables": tuple(torch.ones(2, 3, 4).half())}, "cosines must be float32"),
        (8, {"tables": tuple(torch.ones(2, 3, 4).requires_grad_())}, "must be constant"),
        (8, {"tables": tuple(torch.ones(2, 3, 4)), "base": 5.0}, "must come alone"),
        (8, {"positions": torch.arange(4)}, "positions must have shape"),
        (8, {"positions": torch.zeros(3).bool()}, "positions must be int32"),
    ],
)
def test_bad_arguments_are_named(width, options, message):
    with pytest.raises(ValueError, match=f"rotary_embedding: .*{message}"):
        rotary_embedding(torch.zeros(1, 2, 3, width), **options)


def test_the_backward_pass_does_not_keep_the_input():
    x, saved = torch.randn(1, 2, 3, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = rotary_embedding(x)
    assert {tensor.data_ptr() for tensor in saved} == {out.data_ptr()}
