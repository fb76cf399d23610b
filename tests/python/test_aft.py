import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.bench.processes import threads

FORMS = [
    "simple",
    "band",
    "shared band",
    "batched band",
    "bias",
    "batched bias",
    "conv1d",
    "conv2d",
]


def aft(q, k, v, kernel=None, **options):
    return ag.aft(q, k, v, **options) if kernel is None else ag.aft_conv(q, k, v, kernel, **options)


def draw(form, batch=2, length=40, heads=3, width=4, window=3, spread=None, causal=False):
    """The tensors of a call in float64, and its options."""

    def logits(*shape):
        return torch.randn(shape) if spread is None else spread * (2 * torch.rand(shape) - 1)

    line = max(1, int(length**0.5) - 1)
    tokens = (batch, length // line, line) if form == "conv2d" else (batch, length)
    taps = 2 * window - 1
    name, shape = {
        "simple": (None, ()),
        "band": ("band", (length, taps)),
        "shared band": ("band", (1, taps)),
        "batched band": ("band", (batch, 1 if window % 2 else length, taps)),
        "bias": ("bias", (length, length)),
        "batched bias": ("bias", (batch, length, length)),
        "conv1d": ("kernel", (heads, window if causal else taps)),
        "conv2d": ("kernel", (heads, min(taps, 5), min(taps + 2, 19))),
    }[form]
    tensors = {
        "q": torch.randn(*tokens, heads * width),
        "k": logits(*tokens, heads if name == "kernel" else heads * width),
        "v": torch.randn(*tokens, heads * width),
    }
    if name:
        tensors[name] = logits(*shape)
    return {key: x.double() for key, x in tensors.items()}, {"causal": causal and form != "conv2d"}


def step(function, tensors, options, dout):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out = function(**leaves, **options)
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), dout.to(out))]


def moved(items, device, dtype=torch.float32):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None)

    return {name: move(x) if isinstance(x, torch.Tensor) else x for name, x in items.items()}


def check(tensors, options, device, dtype=torch.float32):
    """At most twice the error of the plain formula in the same dtype; three times for gradients."""
    rounded = moved(tensors, "cpu", dtype)
    dout = torch.randn(tensors["q"].shape).to(dtype)
    exact = step(reference.aft, moved(rounded, "cpu", torch.float64), options, dout)
    plain = step(reference.aft, rounded, options, dout)
    ours = step(aft, moved(rounded, device, dtype), moved(options, device), dout)
    for name, got, peer, want in zip(["out", *tensors], ours, plain, exact, strict=True):
        ulps = 2 if dtype.itemsize == 2 else 16
        # The gradient of a logit is a difference of terms the size of dv, even where it is 0.
        size = max(want.abs().max(), exact[3].abs().max() if name != "out" else 0)
        floor = ulps * torch.finfo(dtype).eps * size
        bound = (2 if name == "out" else 3) * (peer - want).abs().max() + floor
        assert got.dtype == dtype
        assert (got.cpu() - want).abs().max() <= bound, name


@pytest.mark.parametrize("spread", [None, 200])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_the_formula(backend, poisoned, form, causal, spread):
    check(*draw(form, length=170, heads=2, width=3, spread=spread, causal=causal), backend)


@settings(max_examples=60)
@given(
    form=st.sampled_from(FORMS),
    length=st.sampled_from([1, 2, 7, 31, 32, 33, 65, 127, 128, 129]),
    shape=st.sampled_from([(1, 1, 1), (2, 1, 8), (9, 5, 1), (1, 3, 24), (1, 1, 70), (2, 8, 2)]),
    window=st.sampled_from([1, 2, 5, 32, 40, 200]),
    spread=st.sampled_from([None, 15, 40, 200]),
    causal=st.booleans(),
    padding=st.sampled_from([None, "left", "right", "anywhere"]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_shape_matches_the_formula(
    device, poisoned, form, length, shape, window, spread, causal, padding, dtype
):
    torch.manual_seed(length + window)
    tensors, options = draw(form, shape[0], length, *shape[1:], window, spread, causal)
    if padding:
        grid = tensors["q"].shape[:-1]
        ranks = {"left": -torch.arange(grid[-1]), "right": torch.arange(grid[-1]) - grid[-1]}
        limits = -torch.randint(grid[-1] + 1, (*grid[:-1], 1))
        options["key_mask"] = (
            ranks[padding] < limits if padding in ranks else torch.rand(grid) < 0.6
        )
    check(tensors, options, device, dtype)


@pytest.mark.parametrize(
    ("form", "window", "causal"),
    [("band", 32, False), ("band", 210, True), ("bias", 1, False), ("conv2d", 3, False)],
)
def test_sequences_of_many_tiles(device, poisoned, form, window, causal):
    check(*draw(form, 1, 650, heads=1, width=3, window=window, causal=causal), device)


@pytest.mark.parametrize("form", FORMS)
def test_channels_of_many_blocks(device, poisoned, form):
    check(*draw(form, length=12, heads=11, width=27), device)


@pytest.mark.parametrize("form", ["conv1d", "conv2d"])
def test_a_head_wider_than_a_block(device, poisoned, form):
    check(*draw(form, batch=3, length=12, heads=1, width=520), device)


@pytest.mark.parametrize("spread", [None, 200])
@pytest.mark.parametrize("form", ["band", "conv1d", "bias"])
def test_a_batch_of_short_sequences(device, poisoned, form, spread):
    check(*draw(form, batch=4, length=200, heads=2, width=3, window=9, spread=spread), device)


@pytest.mark.parametrize("form", FORMS)
def test_float64_is_exact(form):
    check(*draw(form, length=140, causal=form.startswith("b")), "cpu", torch.float64)


def column(device, *values):
    return torch.tensor(values, dtype=torch.float32, device=device).view(1, -1, 1)


@pytest.mark.parametrize("large", [200, 1e9, 3e38])
def test_a_large_later_key_leaves_earlier_outputs_alone(backend, large):
    v = column(backend, 0, 1, 2, 3).requires_grad_()
    out = ag.aft(torch.zeros_like(v), column(backend, 0, 0, 0, large), v, causal=True)
    assert_close(out, column(backend, 0, 0.25, 0.5, 1.5))
    (dv,) = torch.autograd.grad(out, v, torch.ones_like(out))
    assert_close(dv, column(backend, 11 / 12, 5 / 12, 1 / 6, 0.5))


def test_a_negative_weight_does_not_cancel_a_large_key(backend):
    k, v = column(backend, 0, 20, 0), column(backend, 1, 5, 1)
    q, w = torch.zeros_like(k), column(backend, 0, -20, 0).view(1, 3)
    for weights in ({"bias": w.expand(3, 3)}, {"band": w}, {"kernel": w}):
        assert 2 * aft(q, k, v, **weights)[0, 1].item() == pytest.approx(7 / 3)


@pytest.mark.parametrize("weight", [-1e9, torch.finfo(torch.float32).min])
def test_a_very_low_row_of_weights_hides_nothing(backend, weight):
    v = column(backend, 0, 1, 2, 3).requires_grad_()
    out = ag.aft(0 * v, 0 * v.detach(), v, bias=v.new_full((4, 4), weight))
    assert_close(out, torch.full_like(out, 0.75))
    assert_close(torch.autograd.grad(out, v, torch.ones_like(out))[0], torch.full_like(out, 0.5))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_nan_in_padding_has_no_effect(device, form, causal):
    tensors, options = draw(form, causal=causal)
    tensors = moved(tensors, device)
    mask = options["key_mask"] = torch.rand(tensors["q"].shape[:-1], device=device) < 0.7
    dout = torch.randn_like(tensors["q"])
    spoiled = {name: tensors[name].where(mask[..., None], torch.nan) for name in "kv"}
    assert_close(step(aft, tensors | spoiled, options, dout), step(aft, tensors, options, dout))


def test_nan_behind_a_bias_or_in_the_future_has_no_effect(backend):
    tensors, _ = draw("bias", length=150)
    tensors = moved(tensors, backend)
    tensors["bias"][:, 140] = tensors["bias"][5] = -torch.inf
    dout = torch.randn_like(tensors["q"])
    want, causal = step(aft, tensors, {}, dout), aft(*list(tensors.values())[:3], causal=True)
    tensors["k"][:, 140] = tensors["v"][:, 140] = torch.nan
    assert_close(step(aft, tensors, {}, dout), want)
    assert not want[0][:, 5].any()
    spoiled = aft(*list(tensors.values())[:3], causal=True)
    assert_close(spoiled[:, :140], causal[:, :140])
    assert spoiled[:, 140:].isnan().all()


def test_nan_in_a_query_stays_there(device):
    tensors = moved(draw("band")[0], device)
    tensors["q"][0, 7] = torch.nan
    assert torch.equal(aft(**tensors).isnan(), tensors["q"].isnan())


@pytest.mark.parametrize("form", ["simple", "band", "bias", "conv1d"])
def test_strides_do_not_matter(device, form):
    tensors, options = draw(form, heads=2, width=8)
    tensors = moved(tensors, device)
    tensors["dout"] = torch.randn_like(tensors["q"])

    def run(dout, **rest):
        return step(aft, rest, options, dout)

    for name, x in tensors.items():
        reverse = tuple(reversed(range(x.ndim)))
        for view in (
            x.permute(reverse).contiguous().permute(reverse),
            x.transpose(0, 1).contiguous().transpose(0, 1),
            torch.stack([x, x], -1)[..., 1],
            x[:1].expand_as(x),
        ):
            got = run(**tensors | {name: view})
            assert_close(got, run(**tensors | {name: view.contiguous()}), rtol=0, atol=0)


SHARED_OUT = {
    "odd heads": {"batch": 8, "length": 200, "heads": 4, "width": 18},
    "two unequal blocks": {"batch": 2, "length": 200, "heads": 33, "width": 8, "window": 20},
    "several chunks": {"batch": 1, "length": 387, "heads": 3, "width": 24, "window": 9},
    "wide weights": {"batch": 1, "length": 430, "heads": 10, "width": 4, "window": 200},
}


@pytest.mark.parametrize(
    ("spread", "causal"), [(None, False), (None, True), (60, True), (60, False)]
)
@pytest.mark.parametrize("sizes", SHARED_OUT)
@pytest.mark.parametrize("form", FORMS)
def test_threads_do_not_change_a_bit(poisoned, form, sizes, spread, causal):
    """Many threads get narrower blocks of channels, or parts of chunks."""
    tensors, options = draw(form, **SHARED_OUT[sizes], spread=spread, causal=causal)
    tensors, dout = moved(tensors, "cpu"), torch.randn(tensors["q"].shape)
    options["key_mask"] = torch.rand(dout.shape[:-1]) < 0.9
    results = []
    for count in (1, 3, 40):
        with threads(count):
            results.append(step(aft, tensors, options, dout))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("size", ["batch", "length", "width"])
@pytest.mark.parametrize("form", FORMS)
def test_empty_tensors_give_zero_gradients(device, poisoned, form, size):
    tensors, options = draw(form, **{size: 0})
    results = step(aft, moved(tensors, device), options, tensors["q"])
    assert [x.shape for x in results[1:]] == [x.shape for x in tensors.values()]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(2, 5, 12)}, r"aft: k must have shape \[B=2, T=40, C=12\], got \[2, 5"),
        ({"v": torch.zeros(2, 40, 12).half()}, "v must be float32, got float16"),
        ({"q": torch.zeros(40, 12)}, r"q must have shape \[B, T, C\]"),
        ({"band": torch.zeros(40, 4)}, "band must have an odd number of taps"),
        ({"band": torch.zeros(39, 3)}, r"band must have shape \[T=40, 2s-1\]"),
        ({"bias": torch.zeros(40, 39)}, r"bias must have shape \[T=40, T=40\]"),
        ({"bias": torch.zeros(40, 40), "band": torch.zeros(1, 1)}, "one at a time"),
        ({"key_mask": torch.ones(2, 40)}, "key_mask must be bool"),
        ({"kernel": torch.zeros(5, 3)}, "heads that divides C=12"),
        ({"kernel": torch.zeros(12, 4)}, "kernel must have an odd number of taps"),
        ({"kernel": torch.zeros(3, 3)}, r"k must have shape \[B=2, T=40, H=3\]"),
        ({"kernel": torch.zeros(12, 3, 3)}, r"aft_conv: got q \[2, 40, 12\] and kernel"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        aft(**moved(draw("simple")[0], "cpu") | changes)


@pytest.mark.parametrize("spread", [None, 200])
@pytest.mark.parametrize("window", [1, 2, 9])
def test_decoding_equals_the_full_pass(backend, poisoned, window, spread):
    tensors, _ = draw("band" if window > 1 else "simple", window=window, spread=spread)
    mask = torch.arange(40) >= torch.tensor([[0], [3]])
    mask[0, 20] = False
    want = reference.aft(**tensors, causal=True, key_mask=mask)
    tensors, mask, state, pieces = moved(tensors, backend), mask.to(backend), None, []
    for part in (slice(0, 2), slice(2, 3), slice(3, 3), slice(3, 4), slice(4, 39), slice(39, 40)):
        qkv = (tensors[name][:, part] for name in "qkv")
        band = tensors["band"][part] if window > 1 else None
        out, state = ag.aft_decode(*qkv, state, band=band, key_mask=mask[:, part])
        assert state.shape == (2, 2 * window + 3, 12)
        pieces.append(out)
    assert_close(torch.cat(pieces, 1).cpu(), want.float(), rtol=0, atol=1e-4 if spread else 2e-6)


def test_decoding_refuses_a_gradient_and_a_state_of_another_window():
    q = torch.randn(1, 2, 4, requires_grad=True)
    out, state = ag.aft_decode(q, q, q)
    with pytest.raises(NotImplementedError, match="aft_decode: has no gradient"):
        out.sum().backward()
    with pytest.raises(ValueError, match=r"state must have shape \[B=1, 2s\+3=7, C=4\]"):
        ag.aft_decode(q, q, q, state, band=torch.zeros(1, 3))


@pytest.mark.parametrize("form", ["simple", "band", "conv2d"])
def test_compiles_to_one_graph(device, form):
    compiled = torch.compile(aft, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors, options = draw(form)
    tensors, dout = moved(tensors, device), torch.randn(tensors["q"].shape)
    assert_close(step(compiled, tensors, options, dout), step(aft, tensors, options, dout))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_vmap_of_grad_equals_a_loop(device, form, batch):
    tensors, options = draw(form, batch, length=12, causal=True)
    tensors = moved(tensors, device)
    keys = torch.stack([tensors["k"], -tensors["k"], 2 * tensors.pop("k")])
    gradient = torch.func.grad_and_value(lambda rest, k: aft(k=k, **rest, **options).square().sum())
    gradients, values = torch.vmap(gradient, (None, 0))(tensors, keys)
    for i, k in enumerate(keys):
        assert_close(
            ({name: x[i] for name, x in gradients.items()}, values[i]), gradient(tensors, k)
        )


def test_autocast_mixes_dtypes(device):
    tensors = moved(draw("band")[0], device)
    with torch.autocast(device.type, torch.bfloat16):
        out = aft(**tensors | {"v": tensors["v"].bfloat16()})
    assert_close(out, aft(**moved(tensors, device, torch.bfloat16) | {"band": tensors["band"]}))
