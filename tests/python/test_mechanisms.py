"""The rules that hold for every layer in `mechanisms.py`."""

import pytest
import torch
from torch.testing import assert_close

import AttentionGrid as ag
from mechanisms import MECHANISMS, WIDTH

LENGTH = 41


def variants(*forms):
    return pytest.mark.parametrize(
        ("mechanism", "causal", "positions"),
        [
            pytest.param(m, causal, positions, id=f"{m.name}-{'causal' * causal}-{positions}")
            for m in MECHANISMS
            for causal in m.forms
            for positions, has in (("plain", True), ("rotary", m.rotary), ("alibi", m.alibi))
            if has and causal in forms
        ],
    )


@pytest.fixture
def layer(mechanism, causal, positions, device):
    """In the device's best precision, with no parameter left at a value that hides a term."""
    layer = mechanism.build(causal)
    if positions == "rotary":
        layer.use_rotary(ag.Rotary())
    if positions == "alibi":
        layer.use_alibi()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer.to(device, torch.float64 if device.type == "cpu" else torch.float32).eval()


def tokens(layer, batch, length=LENGTH):
    return torch.randn(batch, length, WIDTH).to(next(layer.parameters()))


def assert_same(ours, expected):
    tolerance = 1e-10 if expected.dtype is torch.float64 else 2e-4
    assert_close(ours, expected, rtol=tolerance, atol=tolerance)


def spans(x, *bounds):
    """A mask with one run of tokens [begin, end) for each sequence."""
    columns = torch.arange(x.shape[1], device=x.device)
    return torch.stack([(begin <= columns) & (columns < end) for begin, end in bounds])


@variants(True)
def test_a_changed_suffix_leaves_the_prefix(layer):
    x = tokens(layer, 2)
    out = layer(x)
    for cut in (1, 8, 19, LENGTH - 1):
        changed = torch.cat([x[:, :cut], 3 * tokens(layer, 2, LENGTH - cut)], dim=1)
        other = layer(changed)
        assert_same(other[:, :cut], out[:, :cut])
        assert not torch.allclose(other[:, cut:], out[:, cut:])
        assert_same(layer(x[:, :cut]), out[:, :cut])


@variants(False, True)
def test_padding_on_either_side_changes_nothing(layer):
    bounds = [(0, 23), (7, LENGTH), (5, 34), (0, LENGTH), (11, 12)]
    x = tokens(layer, len(bounds) + 1)
    mask = spans(x, *bounds, (0, 0))
    x = x.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    upstream = torch.randn_like(x) * mask[..., None]
    leaves = [x, *layer.parameters()]

    out = layer(x, mask=mask)
    alone = [layer(x[b : b + 1, begin:end])[0] for b, (begin, end) in enumerate(bounds)]
    assert_same(out[mask], torch.cat(alone))
    assert out.isfinite().all()
    gradients = zip(
        torch.autograd.grad(out, leaves, upstream, materialize_grads=True),
        torch.autograd.grad(torch.cat(alone), leaves, upstream[mask], materialize_grads=True),
        strict=True,
    )
    for padded, expected in gradients:
        assert_same(padded, expected)


@variants(True)
@torch.no_grad()
def test_decoding_from_a_cache_equals_the_full_pass(layer):
    x, cache = tokens(layer, 2), layer.new_cache()
    pieces = x.split([7, *[1] * 14, 11, *[1] * 9], dim=1)
    assert_same(torch.cat([layer(piece, cache=cache) for piece in pieces], dim=1), layer(x))


@variants(True)
@torch.no_grad()
def test_prompts_of_different_lengths_continue_as_they_do_alone(layer):
    bounds = [(0, 17), (9, 17), (0, 3), (2, 13)]
    prompts, rest, cache = tokens(layer, 4, 17), tokens(layer, 4, 12), layer.new_cache()
    layer(prompts, mask=spans(prompts, *bounds), cache=cache)
    out = torch.cat([layer(piece, cache=cache) for piece in rest.split(1, dim=1)], dim=1)
    for b, (begin, end) in enumerate(bounds):
        alone = layer(torch.cat([prompts[b, begin:end], rest[b]])[None])
        assert_same(out[b], alone[0, -12:])


@variants(False, True)
def test_the_state_dict_holds_everything(layer, mechanism, causal, positions):
    other = mechanism.build(causal).to(next(layer.parameters())).eval()
    other.load_state_dict(layer.state_dict())
    x = tokens(layer, 2)
    assert torch.equal(other(x), layer(x)) == (positions == "plain")


@variants(False, True)
@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_an_empty_input_gives_an_empty_output(layer, batch, length):
    x = tokens(layer, batch, length).requires_grad_()
    for mask in (None, torch.ones(batch, length, dtype=torch.bool, device=x.device)):
        out = layer(x, mask=mask)
        assert out.shape == x.shape
        assert torch.autograd.grad(out.sum(), x, materialize_grads=True)[0].shape == x.shape


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda m: m.name)
def test_trains_under_autocast(mechanism, device):
    layer = mechanism.build(mechanism.forms[-1]).to(device)
    x = tokens(layer, 2).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x, mask=spans(x, (0, 30), (4, LENGTH)))
    out.backward(torch.randn_like(out))
    assert (out.float() - layer(x, mask=spans(x, (0, 30), (4, LENGTH)))).abs().median() < 0.02
    assert x.grad.isfinite().all()
    assert x.grad.any()


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda m: m.name)
def test_compiles_to_one_graph(mechanism, device):
    layer = mechanism.build(mechanism.forms[-1]).to(device).eval()
    if mechanism.rotary:
        layer.use_rotary(ag.Rotary())
    if mechanism.alibi:
        layer.use_alibi()
    x = tokens(layer, 2).requires_grad_()
    mask, upstream = spans(x, (0, 30), (4, LENGTH)), torch.randn_like(x)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    ours, expected = compiled(x, mask=mask), layer(x, mask=mask)
    assert_same(ours, expected)
    assert_same(*(torch.autograd.grad(out, x, upstream)[0] for out in (ours, expected)))
