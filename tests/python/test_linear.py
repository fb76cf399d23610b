"""`linear_attention` and `causal_conv1d` against their formulas, token by token in float64."""

from functools import partial
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.reference import DTYPES, assert_matches, differentiate, dtype_name

SETTINGS = [*product((None, "head", "channel"), (False, True))]
each_setting = pytest.mark.parametrize(("decay", "delta"), SETTINGS)
whole = partial(ag.linear_attention, return_state=True)


def draw(decay, delta, length=41, *, batch=2, heads=(1, 2), widths=(19, 35), states=None):
    """Gates from weak to total. Keys have a norm below 1, which keeps the delta rule stable."""
    gates = (batch, heads[1], length)
    inputs = {
        "q": torch.randn(batch, heads[0], length, widths[0]),
        "k": torch.nn.functional.normalize(torch.randn(batch, heads[0], length, widths[0]), dim=3),
        "v": torch.randn(*gates, widths[1]),
        "state": torch.randn(states or batch, heads[1], *widths),
    }
    if decay is not None:
        logs = -(3 * torch.randn(*gates, *widths[: decay == "channel"]) - 3).exp()
        inputs["decay"] = logs.where(torch.rand(logs.shape) > 0.02, -torch.inf)
    if delta:
        inputs["beta"] = 1.9 * torch.rand(gates)
    return inputs


def to(inputs, *where):
    return {name: x.to(*where) for name, x in inputs.items()}


def tokens(inputs, index):
    return {name: x if name == "state" else x[:, :, index] for name, x in inputs.items()}


def check(inputs, pair=(ag.linear_attention, reference.linear_attention), **options):
    assert_matches(*(partial(x, return_state=True, **options) for x in pair), **inputs)


@each_setting
def test_each_setting(backend, decay, delta):
    check(to(draw(decay, delta, batch=1), backend))


@each_setting
def test_a_first_step_starts_from_zeros(backend, decay, delta):
    inputs = draw(decay, delta, 1, widths=(19, 48))
    del inputs["state"]
    check(to(inputs, backend))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("length", [1, 35])
def test_each_dtype(device, dtype, length):
    check(to(draw("channel", True, length, widths=(24, 80)), device, dtype), normalize_qk=True)


@settings(max_examples=30)
@given(
    setting=st.sampled_from(SETTINGS),
    length=st.integers(1, 50),
    heads=st.sampled_from([(1, 1), (2, 2), (2, 6), (4, 16)]),
    widths=st.tuples(st.sampled_from([2, 16, 21, 67]), st.sampled_from([1, 16, 48, 70])),
    flags=st.tuples(*[st.booleans()] * 4),
    seed=st.integers(0, 999),
)
def test_random_calls(device, setting, length, heads, widths, flags, seed):
    torch.manual_seed(seed)
    packs, masks, normalizes, has_state = flags
    inputs = draw(*setting, length, heads=heads, widths=widths, states=6 if packs else 2)
    options = {"normalize_qk": normalizes, "scale": 0.3}
    if packs:
        options["offsets"] = torch.randint(length + 1, (4,)).sort().values.to(device)
    if masks:
        options["key_mask"] = (torch.rand(2, length) < 0.7).to(device)
    if not has_state:
        del inputs["state"]
    ours = differentiate(partial(whole, **options), to(inputs, device))

    def formula(**x):  # The sum ties the results to the inputs where no token is visible.
        results = reference.linear_attention(**x, **options, return_state=True)
        return tuple(y + 0 * x["q"].sum() for y in results)

    plain, exact = (differentiate(formula, to(inputs, device), x) for x in (None, torch.float64))
    reference.assert_all_accurate(ours, plain, exact)


def test_gradcheck():
    inputs = to(draw("channel", True, 18, batch=1, widths=(3, 2)), torch.float64)
    inputs["decay"] = inputs["decay"].clamp(min=-5)

    def function(*values):
        return whole(**dict(zip(inputs, values, strict=True)), normalize_qk=True)

    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs.values()])


def test_more_chunks_than_the_backward_pass_keeps():
    """Wide states make its spans short."""
    check(draw("head", True, 500, batch=1, heads=(1, 1), widths=(512, 64)))


@pytest.mark.parametrize("kind", ["head", "channel"])
@pytest.mark.parametrize("log", [-200, -1e30, -torch.inf])
def test_a_total_decay_forgets_exactly(device, kind, log):
    inputs = to(draw(kind, True), device)
    inputs["decay"][:, :, 21] = log
    later = tokens(inputs, slice(21, None)) | {"state": None}
    assert_close(ag.linear_attention(**inputs)[:, :, 21:], ag.linear_attention(**later))
    assert not differentiate(whole, inputs)["gradient of decay"][:, :, 21].any()


@each_setting
def test_a_later_token_never_reaches_an_earlier_output(backend, decay, delta):
    inputs = to(draw(decay, delta), backend)
    expected = ag.linear_attention(**inputs)
    for name, value, first in product(inputs.keys() - {"state"}, (torch.nan, torch.inf), (1, 22)):
        spoiled = inputs[name].clone()
        spoiled[:, :, first:] = value
        out = ag.linear_attention(**inputs | {name: spoiled})
        assert torch.equal(out[:, :, :first], expected[:, :, :first])
        assert not out[:, :, first].isfinite().any()


@each_setting
def test_any_split_equals_the_whole(backend, decay, delta):
    inputs = to(draw(decay, delta, widths=(19, 48)), backend)

    def in_pieces(**x):
        outputs = []
        for begin, end in pairwise([0, 1, 2, 2, 20, 21, 41]):
            out, x["state"] = whole(**tokens(x, slice(begin, end)))
            outputs.append(out)
        return torch.cat(outputs, 2), x["state"]

    assert_close(
        differentiate(in_pieces, inputs), differentiate(whole, inputs), atol=1e-4, rtol=1e-4
    )


def test_padding_changes_no_bit(device):
    inputs = to(draw("channel", True, batch=1), device)
    mask = torch.rand(41, device=device) < 0.6
    for name in inputs.keys() - {"state"}:
        inputs[name][:, :, ~mask] = torch.nan
    out, state = whole(**inputs, key_mask=mask[None])
    assert_close((out[:, :, mask], state), whole(**tokens(inputs, mask)), atol=0, rtol=0)
    assert not out[:, :, ~mask].any()
    gradients = differentiate(partial(whole, key_mask=mask[None]), inputs)
    assert all(x.isfinite().all() for x in gradients.values())


def with_threads(count, function, inputs):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return differentiate(function, inputs)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("heads", [(1, 1), (1, 3), (2, 32)])
def test_threads_change_no_bit(heads):
    inputs = draw("channel", True, 150, batch=1, heads=heads, widths=(64, 150))
    assert_close(*(with_threads(x, whole, inputs) for x in (1, 5)), atol=0, rtol=0)


@each_setting
@pytest.mark.parametrize("heads", [(1, 1), (1, 2)])
def test_cutting_sequences_for_many_threads_changes_no_bit(decay, delta, heads):
    """Among them are an empty one, and one with fewer chunks than cuts."""
    inputs = draw(decay, delta, 500, batch=1, heads=heads, widths=(40, 56), states=3)
    options = {"offsets": torch.tensor([0, 20, 20, 490]), "key_mask": torch.rand(1, 500) < 0.9}
    function = partial(whole, normalize_qk=True, **options)
    assert_close(*(with_threads(x, function, inputs) for x in (1, 24)), atol=0, rtol=0)


@each_setting
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_rows_that_are_read_in_place(decay, delta, threads):
    """Whole vectors of heads that lie side by side, in teams of unequal size."""
    inputs = draw(decay, delta, 50, batch=3, heads=(5, 5), widths=(32, 48))
    by_token = {x: inputs[x].transpose(1, 2).contiguous().transpose(1, 2) for x in "qkv"}
    copied = {x: inputs[x].mT.contiguous().mT for x in "qkv"}
    results = (with_threads(threads, whole, inputs | x) for x in (by_token, copied))
    assert_close(*results, atol=0, rtol=0)


def test_training_saves_only_the_inputs():
    inputs = {name: x.requires_grad_() for name, x in draw("head", True).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = ag.linear_attention(**inputs)
    assert {x.data_ptr() for x in saved} <= {x.data_ptr() for x in (*inputs.values(), out)}


def test_falling_offsets_are_refused():
    with pytest.raises(ValueError, match=r"offsets must never fall.*got 3 at index 2"):
        ag.linear_attention(**draw(None, False, batch=1, states=2), offsets=torch.tensor([0, 5, 3]))


CONVOLUTIONS = ag.causal_conv1d, reference.causal_conv1d


def draw_taps(length, channels, taps, states=2):
    shapes = {"x": (2, length, channels), "weight": (channels, taps), "bias": (channels,)}
    shapes["state"] = (states, taps - 1, channels)
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(("length", "taps"), [(1, 4), (2, 16), (9, 1), (23, 4)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_convolution(backend, length, taps, activation):
    check(to(draw_taps(length, 77, taps), backend), CONVOLUTIONS, activation=activation)


def test_threads_change_no_bit_of_a_large_convolution():
    inputs = draw_taps(600, 1100, 4)
    options = {"key_mask": torch.rand(2, 600) < 0.9, "activation": "silu", "return_state": True}
    function = partial(ag.causal_conv1d, **options)
    assert_close(*(with_threads(x, function, inputs) for x in (1, 24)), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_convolution_of_padded_and_packed_tokens(device, dtype):
    """It is long and wide enough for several tasks."""
    mask = torch.rand(2, 300, device=device) < 0.5
    mask[0, 200:290] = False
    options = {"key_mask": mask, "offsets": torch.tensor([1, 3, 3, 299], device=device)}
    inputs = to(draw_taps(300, 1030 if dtype is torch.float32 else 20, 4, 6), device, dtype)
    check(inputs, CONVOLUTIONS, activation="silu", **options)


def test_convolution_is_that_of_pytorch():
    x, weight, bias, _ = draw_taps(600, 300, 4).values()
    expected = torch.conv1d(x.mT, weight[:, None], bias, padding=3, groups=300)[..., :600].mT
    assert_close(ag.causal_conv1d(x, weight, bias), expected)
    inputs = {"x": x, "weight": weight}
    assert_close(*(with_threads(n, ag.causal_conv1d, inputs) for n in (1, 5)), atol=0, rtol=0)
