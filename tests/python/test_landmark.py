from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import AttentionGrid
from AttentionGrid import FusedLandmarkAttention, fused_landmark_attention
from AttentionGrid.reference import (
    DTYPES,
    assert_matches,
    differentiate,
    dtype_name,
    landmark_attention,
)

pytestmark = pytest.mark.usefixtures("poisoned")
retrievals = pytest.mark.parametrize("top_k", [None, 2])


def draw(device, nq, nk=None, dtype=torch.float32, batch=2, heads=(2, 2), widths=(16, 16)):
    nk = nq if nk is None else nk
    shapes = {
        "q": (heads[0], nq, widths[0]),
        "k": (heads[1], nk, widths[0]),
        "v": (heads[1], nk, widths[1]),
    }
    return {name: torch.randn(batch, *shape).to(device, dtype) for name, shape in shapes.items()}


def marks(length, positions, device):
    return torch.isin(torch.arange(length), torch.tensor(positions, dtype=torch.long)).to(device)


def check(inputs, is_mem=None, **options):
    assert_matches(
        partial(fused_landmark_attention, is_mem=is_mem, **options),
        partial(landmark_attention, is_mem=is_mem, **options),
        **inputs,
    )


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@retrievals
def test_blocks_of_every_length(backend, dtype, top_k):
    # Empty blocks, several to a tile, exactly a tile, and longer than any tile.
    lengths = torch.tensor([1, 1, 2, 5, 1, 64, 65, 96, 97, 3, 193, 8])
    is_mem = marks(555, (lengths.cumsum(0) - 1).tolist(), backend)
    check(draw(backend, 555, dtype=dtype, batch=1, heads=(1, 1)), is_mem, top_k=top_k)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("widths", [(64, 64), (128, 128), (59, 3), (200, 512)], ids=str)
def test_regular_blocks(device, dtype, widths):
    check(draw(device, 200, dtype=dtype, batch=1, heads=(2, 1), widths=widths))


@settings(max_examples=60)
@given(data=st.data())
def test_any_landmarks_masks_and_shapes(device, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    nk = data.draw(st.sampled_from([1, 2, 15, 63, 64, 65, 97, 130]))
    nq = data.draw(st.sampled_from([nk, nk, 1, 3, nk // 2 + 1, nk + 2]))

    def flags(rates):
        rate = data.draw(st.sampled_from(rates))
        shape = data.draw(st.sampled_from([(nk,), (2, nk)]))
        return None if rate is None else (torch.rand(shape) < rate).to(device)

    inputs = draw(
        device,
        nq,
        nk,
        data.draw(st.sampled_from(DTYPES)),
        heads=data.draw(st.sampled_from([(1, 1), (3, 1), (4, 2)])),
        widths=data.draw(st.sampled_from([(16, 16), (7, 33)])),
    )
    check(
        inputs,
        flags([0.1, None, 0.02, 0.5, 0, 1]),
        key_mask=flags([None, 0.8, 0.3, 0]),
        sm_scale=data.draw(st.sampled_from([None, None, 0.5, -0.2, 0.0])),
        block_size=data.draw(st.sampled_from([7, 2, 16, 64, 100])),
        top_k=data.draw(st.sampled_from([None, None, 1, 3, 1000])),
    )


@retrievals
@pytest.mark.parametrize("block_size", [64, 700])
def test_few_queries_on_a_long_cache(device, block_size, top_k):
    check(draw(device, 2, 4300, batch=1, heads=(2, 1)), block_size=block_size, top_k=top_k)


def test_retrieval_for_more_queries_than_are_taken_at_once(device):
    check(draw(device, 40, batch=50, heads=(6, 3), widths=(4, 4)), block_size=8, top_k=3)


@retrievals
def test_gradcheck(top_k):
    inputs = draw("cpu", 14, dtype=torch.float64, batch=1, heads=(2, 1), widths=(3, 2))
    is_mem = marks(14, [2, 3, 5, 8, 11], "cpu")
    assert torch.autograd.gradcheck(
        partial(fused_landmark_attention, is_mem=is_mem, top_k=top_k),
        [x.requires_grad_() for x in inputs.values()],
    )


def test_without_landmarks_it_is_causal_attention(device):
    q, k, v = draw(device, 128, batch=8, heads=(12, 12), widths=(64, 64)).values()
    out = fused_landmark_attention(q, k, v, torch.zeros(128, dtype=torch.bool))
    assert_same(out, AttentionGrid.attention(q, k, v, causal=True))


def test_ramp(device):
    zeros = torch.zeros(1, 1, 7, 4, device=device)
    ramp = torch.arange(7.0, device=device).view(1, 1, 7, 1)
    out = fused_landmark_attention(zeros, zeros, ramp, marks(7, [2, 3, 5], device))
    assert_same(out.flatten().cpu(), torch.tensor([0, 0.5, 0.5, 0.5, 2.25, 2.25, 3.5]))


@pytest.mark.parametrize("block_size", [8, 200])
def test_a_block_counts_however_far_its_tokens_lie_below_its_landmark(device, block_size):
    inputs = draw(device, 2 * block_size + 5, batch=1)
    inputs["q"][..., 0] = 8
    inputs["k"][:, :, : block_size - 1, 0] = -100
    inputs["k"][:, :, block_size : 2 * block_size - 1, 0] = 100
    check(inputs, block_size=block_size)


@retrievals
@pytest.mark.parametrize(("left", "right"), [(37, 0), (0, 37), (5, 70)])
def test_padding_changes_nothing(device, left, right, top_k):
    def padded(q, k, v):
        q, k, v = (
            torch.nn.functional.pad(x, (0, 0, left, right), value=value)
            for x, value in ((q, 0), (k, torch.nan), (v, torch.nan))
        )
        key_mask = marks(left + 90 + right, list(range(left, left + 90)), device)
        return alone(q, k, v, key_mask=key_mask)[:, :, left : left + 90]

    alone = partial(fused_landmark_attention, is_mem=None, block_size=16, top_k=top_k)
    inputs = draw(device, 90)
    assert_same(differentiate(padded, inputs), differentiate(alone, inputs))


@retrievals
@pytest.mark.parametrize("block_size", [10, 200])
def test_later_tokens_change_nothing(device, block_size, top_k):
    inputs = draw(device, 450)
    attend = partial(fused_landmark_attention, is_mem=None, block_size=block_size, top_k=top_k)
    before = attend(**inputs)
    for x in inputs.values():
        x[:, :, 305:] *= 1000
    assert_same(attend(**inputs)[:, :, :305], before[:, :, :305])


@retrievals
@pytest.mark.parametrize("block_size", [10, 200])
def test_the_values_of_landmarks_have_no_effect(device, block_size, top_k):
    inputs = draw(device, 450)
    attend = partial(fused_landmark_attention, is_mem=None, block_size=block_size, top_k=top_k)
    expected = differentiate(attend, inputs)
    inputs["v"][:, :, block_size - 1 :: block_size] = torch.nan
    assert_same(differentiate(attend, inputs), expected)


@retrievals
def test_a_nan_query_spoils_its_row_alone(device, top_k):
    inputs = draw(device, 50)
    attend = partial(fused_landmark_attention, is_mem=None, block_size=8, top_k=top_k)
    expected = attend(**inputs)
    inputs["q"][:, :, 41] = expected[:, :, 41] = torch.nan
    torch.testing.assert_close(attend(**inputs), expected, equal_nan=True)


def test_retrieval_uses_only_the_chosen_blocks(device):
    q, k, v = draw(device, 1, 1000, batch=1, heads=(1, 1)).values()
    expected = landmark_attention(q, k, v, None, top_k=3)
    for block in (k[0, 0, 63::64] @ q[0, 0, 0]).argsort()[:-3].tolist():
        k[:, :, 64 * block : 64 * block + 63] = v[:, :, 64 * block : 64 * block + 64] = torch.nan
    assert_same(fused_landmark_attention(q, k, v, None, top_k=3), expected)


@retrievals
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_strides_change_nothing(device, name, top_k):
    inputs = draw(device, 70)
    attend = partial(fused_landmark_attention, is_mem=None, block_size=9, top_k=top_k)
    stepped = inputs[name].mT.repeat_interleave(2, dim=3)[..., 1::2].mT
    assert_same(differentiate(attend, inputs | {name: stepped}), differentiate(attend, inputs))


@retrievals
def test_results_do_not_depend_on_the_number_of_threads(top_k):
    inputs = draw("cpu", 900, batch=1, heads=(1, 1))
    is_mem = marks(900, [10, 20, 77, 400, 401, 450, 700], "cpu")
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(
            differentiate(partial(fused_landmark_attention, is_mem=is_mem, top_k=top_k), inputs)
        )
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@retrievals
@pytest.mark.parametrize(
    "shape",
    [{"batch": 0}, {"heads": (0, 0)}, {"nq": 0}, {"nk": 0}, {"widths": (0, 4)}, {"widths": (4, 0)}],
    ids=str,
)
def test_empty_axes(device, shape, top_k):
    inputs = draw(device, **({"nq": 9, "nk": 9} | shape))
    attend = partial(fused_landmark_attention, is_mem=None, block_size=2, top_k=top_k)
    results = differentiate(attend, inputs)
    assert results["result 0"].shape == (*inputs["q"].shape[:3], inputs["v"].shape[3])
    assert all(x.isfinite().all() for x in results.values())
    assert not results["gradient of q"].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("is_mem", torch.zeros(9, dtype=torch.bool)),
        ("is_mem", torch.zeros(8)),
        ("key_mask", torch.ones(3, 8, dtype=torch.bool)),
        ("block_size", 1),
        ("top_k", 0),
        ("v", torch.zeros(2, 2, 7, 16)),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"landmark_attention: {name} "):
        fused_landmark_attention(**(draw("cpu", 8) | {"is_mem": None, name: value}))


def test_function_with_a_prefix(device):
    q, k, v = draw(device, 24, 40).values()
    out = FusedLandmarkAttention.apply(q, k, v, 2, 0.3, 8)
    assert_same(out, landmark_attention(q, k, v, None, 0.3, 8))
    with pytest.raises(ValueError, match="n_prefix_q is 1"):
        FusedLandmarkAttention.apply(q, k, v, 1, 0.3, 8)


@retrievals
def test_compile_vmap_and_autocast(device, top_k):
    inputs, is_mem = draw(device, 30), torch.rand(2, 30, device=device) < 0.2

    def attend(q, k, v, is_mem=is_mem):
        return fused_landmark_attention(q, k, v, is_mem, top_k=top_k)

    def mapped(q, k, v):
        return torch.vmap(attend)(q[:, None], k[:, None], v[:, None], is_mem)[:, 0]

    expected = differentiate(attend, inputs)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(differentiate(compiled, inputs), expected)
    assert_same(differentiate(mapped, inputs), expected)
    with torch.autocast(device.type, torch.bfloat16):
        out = attend(**inputs)
    assert torch.equal(out, attend(*(x.bfloat16() for x in inputs.values())))
