import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.layers.aft.masks import recognise

T, B, C = 13, 3, 8
LAYERS = {
    "simple": lambda **options: ag.AFTSimple(C, **options),
    "local": lambda **options: ag.AFTLocal(C, T + 2, 3, **options),
    "local, shared": lambda **options: ag.AFTLocal(C, None, 3, **options),
    "local, factorised": lambda **options: ag.AFTLocal(C, T + 2, 3, bias_rank=2, **options),
    "full": lambda **options: ag.AFTFull(C, T + 2, **options),
    "full, factorised": lambda **options: ag.AFTFull(C, T + 2, bias_rank=2, **options),
}


def randomised(layer, device):
    for parameter in (x for x in layer.parameters() if x.requires_grad):
        torch.nn.init.normal_(parameter, std=0.5)
    return layer.to(device)


def dense_weights(layer):
    if isinstance(layer, ag.AFTSimple):
        return layer.output.weight.new_zeros(T, T)
    if layer.factors is not None:
        w = (layer.factors.u @ layer.factors.v.T)[:T, :T]
        return w if isinstance(layer, ag.AFTFull) else w * layer.create_local_mask(T, 3).to(w)
    if isinstance(layer, ag.AFTFull):
        return layer.pos_bias[:T, :T]
    return reference.dense_band(layer.band[:T], T)


def formula(layer, w, query, key, value, mask):
    q, k, v = (x.transpose(0, 1) for x in (layer.query(query), layer.key(key), layer.value(value)))
    bias = w if mask is None else w.where(mask.permute(2, 0, 1), -torch.inf)
    return layer.output(reference.aft(q, k, v, bias=bias)).transpose(0, 1)


def masks(device):
    """None of them moves a position: padding follows the tokens, and slot 0 is always seen."""
    causal = torch.ones(T, T, dtype=torch.bool, device=device).tril()[..., None]
    padding = (torch.arange(T)[:, None] < torch.tensor([T, 4, 9])).to(device)[None]
    first = torch.arange(T, device=device)[:, None] == 0
    keys = first | (torch.rand(1, T, B, device=device) < 0.7)
    return {
        "none": None,
        "causal": causal,
        "padding": padding,
        "expanded padding": keys.expand(T, T, B),
        "causal padding": causal & keys,
        "any": first | (torch.rand(T, T, 1, device=device) < 0.5),
        "any by sequence": causal & (first | (torch.rand(T, T, B, device=device) < 0.5)),
    }


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_match_the_formula_under_any_mask(device, kind):
    layer = randomised(LAYERS[kind](), device)
    query, key, value, dout = torch.randn(4, T, B, C, device=device)
    for mask in masks(device).values():
        got = layer(query=query, key=key, value=value, mask=mask)
        want = formula(layer, dense_weights(layer), query, key, value, mask)
        assert_close(got, want)
        gradients = (torch.autograd.grad(x, list(layer.parameters()), dout) for x in (got, want))
        assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("form", ["keys", "expanded", "causal", "window"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_padded_sequence_gives_what_it_gives_alone(device, kind, form, batch_first):
    layer = randomised(LAYERS[kind](batch_first=batch_first), device)
    length = T if form == "window" else T + 4  # Padding does not count towards seq_len.
    slots = torch.arange(length, device=device)
    tokens = (slots[:, None] >= slots[[5, 0, 2]]) & (slots[:, None] < slots[[-1, 6, 11]])
    tokens[7] &= form != "keys"
    offsets = (slots[:, None] - slots)[..., None]
    rule = {"keys": offsets[:1] <= 0, "expanded": offsets < length, "causal": offsets >= 0}
    rule = rule.get(form, offsets.abs() < 3)
    inputs = torch.randn(3, length, B, C, device=device)

    def run(inputs, mask):
        query, key, value = inputs.transpose(1, 2) if batch_first else inputs
        out = layer(query=query, key=key, value=value, mask=mask)
        return out.transpose(0, 1) if batch_first else out

    got, want = run(inputs, rule & tokens).transpose(0, 1)[tokens.T], []
    for b, count in enumerate(tokens.sum(0)):
        want.append(run(inputs[:, tokens[:, b], b, None], rule[:count, :count])[:, 0])
    assert_close(got, want := torch.cat(want))
    gradients = (torch.autograd.grad(x.sum(), list(layer.parameters())) for x in (got, want))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("kind", LAYERS)
def test_padding_takes_no_position_in_a_cache(device, kind):
    layer, cache = randomised(LAYERS[kind](causal=True), device), ag.AFTState()
    x, tokens = torch.randn(18, B, C, device=device), torch.rand(18, B, device=device) < 0.6
    tokens[[0, 6, 7]] = False
    pieces = zip(x.split(6), tokens.split(6), strict=True)
    got = torch.cat([layer(query=y, key=y, value=y, mask=m[None], cache=cache) for y, m in pieces])
    assert torch.equal(cache.lengths, tokens.sum(0))
    for b in range(B):
        alone = x[tokens[:, b], b, None]
        assert_close(got[tokens[:, b], b, None], layer(query=alone, key=alone, value=alone))


def test_causal_and_padding_masks_take_the_linear_path(device):
    for name, mask in masks(device).items():
        assert (recognise(mask).pairs is not None) == name.startswith("any")
    mask = masks(device)["causal"]
    assert recognise(mask) == (True, None, None)
    mask[0, 5] = True
    assert recognise(mask).pairs is not None


@settings(max_examples=300)
@given(st.integers(2, 4), st.integers(1, 2), st.randoms(use_true_random=False))
def test_the_parts_of_a_mask_make_it_up(length, batch, rng):
    earlier = torch.arange(length)[:, None, None] >= torch.arange(length)[:, None]
    keys = torch.tensor([rng.random() < 0.7 for _ in range(length * batch)]).view(1, length, batch)
    mask = keys & (earlier | (rng.random() < 0.5))
    for _ in range(flips := rng.randrange(3)):
        mask.view(-1)[rng.randrange(mask.numel())] ^= True
    causal, keys, pairs = recognise(mask)
    needs_pairs = pairs is not None
    parts = (
        (earlier | (not causal)) & (True if keys is None else keys.T) & (mask | (not needs_pairs))
    )
    assert torch.equal(parts, mask)
    assert flips or not needs_pairs


def test_a_mask_that_numpy_has_changed_is_read_again():
    layer, x = randomised(LAYERS["local"](), "cpu"), torch.randn(T, B, C)
    mask = torch.ones(T, T, 1, dtype=torch.bool)
    layer(query=x, key=x, value=x, mask=mask)
    mask.numpy()[:] = masks("cpu")["causal"].numpy()
    assert_close(*(layer(query=x, key=x, value=x, mask=y) for y in (mask, mask.clone())))


def labml_checkpoint(window):
    """With the names and shapes that labml's AFTLocal(C, T, window) saves."""
    state = {"pos_bias": torch.randn(T, T), "local_mask": ag.AFTLocal.create_local_mask(T, window)}
    for name in ("query", "key", "value", "output"):
        state |= {f"{name}.weight": torch.randn(C, C) / 3, f"{name}.bias": torch.randn(C)}
    return state


@pytest.mark.parametrize("window", [1, 4, 20])
def test_a_labml_checkpoint_loads(window):
    state = labml_checkpoint(window)
    model = torch.nn.Sequential(ag.AFTLocal(C, T, window))
    model.load_state_dict({f"0.{name}": x for name, x in state.items()})
    x, mask = torch.randn(T, B, C), masks("cpu")["causal"]
    want = formula(model[0], state["pos_bias"] * state["local_mask"], x, x, x, mask)
    assert_close(model[0](query=x, key=x, value=x, mask=mask), want)
    assert model[0].state_dict()["band"].shape == (T, 2 * window - 1)


def test_a_checkpoint_of_another_window_is_refused():
    layer = ag.AFTLocal(C, T, 3)
    with pytest.raises(RuntimeError, match="expected seq_len=13, local_window_size=3"):
        layer.load_state_dict(labml_checkpoint(4), strict=False)
    assert not layer.band.any()


def test_the_labml_package_gives_the_same_outputs():
    theirs = randomised(pytest.importorskip("labml_nn.transformers.aft").AFTLocal(C, T, 4), "cpu")
    ours = ag.AFTLocal(C, T, 4)
    ours.load_state_dict(theirs.state_dict())
    for length in (T, 5):
        query, key, value = torch.randn(3, length, B, C)
        inputs = {"query": query, "key": key, "value": value}
        inputs["mask"] = masks("cpu")["causal"][:length, :length]
        assert_close(ours(**inputs), theirs(**inputs))


def test_the_local_mask():
    assert ag.AFTLocal.create_local_mask(4, 2).int().tolist() == [
        [1, 1, 0, 0],
        [1, 1, 1, 0],
        [0, 1, 1, 1],
        [0, 0, 1, 1],
    ]


def model_layer(kind, device, causal=True):
    if kind == "conv":
        return randomised(ag.AFTConv1d(C, 2, 4 if causal else 3, causal), device)
    layer = LAYERS[kind](causal=causal, batch_first="local" in kind)
    return randomised(ag.AFTAttention(layer), device)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", [*LAYERS, "conv"])
def test_padding_changes_nothing(device, kind, causal):
    layer = model_layer(kind, device, causal)
    x = torch.randn(1, 7, C, device=device)
    padded = torch.nn.functional.pad(x, (0, 0, 2, 3), value=torch.nan)
    out = layer(padded, ~padded[..., 0].isnan())
    assert_close(out, torch.nn.functional.pad(layer(x), (0, 0, 2, 3)))


@torch.no_grad()
@pytest.mark.parametrize("kind", [*LAYERS, "conv"])
def test_decoding_continues_prompts_of_unequal_lengths(device, kind):
    layer = model_layer(kind, device)
    prompts, rest = torch.randn(B, 6, C, device=device), torch.randn(B, 7, C, device=device)
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]], device=device).bool()
    cache, order = layer.new_cache(), torch.tensor([2, 0, 1], device=device)
    assert_close(layer(prompts, mask, cache=cache), layer(prompts, mask))
    cache.select(order)
    size = cache.tensor.shape
    got = torch.cat([layer(token, cache=cache) for token in rest.split(1, 1)], 1)
    assert cache.tensor.shape == size
    for row, b in enumerate(order):
        assert_close(got[row], layer(torch.cat([prompts[b, mask[b]], rest[row]])[None])[0, -7:])


@pytest.mark.parametrize("shape", [(B, T), (B, 4, 5)])
def test_conv_layers_standardise_their_kernel(device, shape):
    layer = ag.AFTConv1d(C, 2, 5) if len(shape) == 2 else ag.AFTConv2d(C, 2, (3, 5))
    assert not layer.kernel().any()
    layer, x = randomised(layer, device), torch.randn(*shape, C, device=device)
    taps = layer.weight.flatten(1).T
    taps = (taps - taps.mean(0)) / (taps.var(0, correction=0) + 1e-5).sqrt()
    kernel = (layer.gamma * taps + layer.beta).T.reshape(layer.weight.shape)
    want = reference.aft(layer.query(x), layer.key(x), layer.value(x), kernel=kernel)
    assert_close(layer(x), layer.output(want))


def test_a_layer_compiles_to_one_graph(device):
    layer, x = randomised(LAYERS["local"](), device), torch.randn(T, B, C, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    left, causal = masks(device)["padding"].flip(1), masks(device)["causal"]
    for mask in (left, causal & left):
        inputs = {"query": x, "key": x, "value": x, "mask": mask}
        assert_close(compiled(**inputs), layer(**inputs))


def test_bad_arguments_are_named():
    layer, x = ag.AFTLocal(C, T - 1, 3), torch.zeros(T, B, C)
    with pytest.raises(ValueError, match="got 13 tokens; expected at most seq_len=12"):
        layer(query=x, key=x, value=x)
    x = x[:4]
    with pytest.raises(ValueError, match=r"key has shape \[3, 3, 8\]; expected \[T, B, 8\]"):
        layer(query=x, key=x[:3], value=x)
    with pytest.raises(ValueError, match=r"expected torch.bool of shape \[4 or 1, 4, 3 or 1\]"):
        layer(query=x, key=x, value=x, mask=torch.ones(4, 4, 1))
    with pytest.raises(ValueError, match="got a cache; expected causal=True"):
        layer(query=x, key=x, value=x, cache=ag.AFTState())
    with pytest.raises(ValueError, match="kernel_size is 4; expected an odd number"):
        ag.AFTConv2d(C, 2, 4)
    with pytest.raises(ValueError, match="heads is 3; expected a divisor of d_model=8"):
        ag.AFTConv1d(C, 3, 3)
