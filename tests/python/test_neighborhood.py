"""`neighborhood`, NATTEN's functions and the layer."""

import math
from functools import partial

import pytest
import torch

import AttentionGrid as ag
from AttentionGrid import patterns, reference
from AttentionGrid.integrations import natten
from AttentionGrid.reference import DTYPES, dtype_name
from cases import Shape, check

GRIDS = [
    ((150,), 7, {"dilation": 3, "stride": 2}),
    ((150,), 70, {"causal": True}),
    ((23, 29), 7, {}),
    ((17, 40), (4, 5), {"stride": (4, 2), "dilation": (2, 3)}),
    ((3, 150), (2, 70), {"causal": (False, True), "stride": (1, 3)}),
    ((4, 13, 14), 3, {"causal": (True, False, False)}),
    ((5, 21, 6), (2, 4, 3), {"dilation": 2, "stride": (1, 3, 1)}),
]


def starts(**options):
    return patterns.neighborhood(8, 3, **options).to_dense(8, 8)[0, 0].int().argmax(1).tolist()


def test_a_window_shifts_at_the_borders():
    assert starts() == [0, 0, 1, 2, 3, 4, 5, 5]
    assert starts(stride=3) == [0, 0, 0, 3, 3, 3, 5, 5]
    assert starts(dilation=2) == [0, 1, 0, 1, 2, 3, 2, 3]
    assert starts(causal=True, stride=2) == [0, 0, 1, 1, 3, 3, 5, 5]


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize(("shape", "kernel", "options"), GRIDS, ids=str)
def test_neighborhood_matches_the_formula(device, shape, kernel, options, dtype):
    n = math.prod(shape)
    near = patterns.neighborhood(shape, kernel, **options)
    mask = reference.neighborhood_mask(shape, kernel, **options).to(device)
    assert torch.equal(near.to_dense(n, n, device=device)[0, 0], mask)
    inputs = Shape(1, 2, 1, n, n, 16).draw(device, dtype)
    check(*inputs, {"pattern": near}, {"mask": mask})

    kept, is_global = (torch.rand(n, device=device) < share for share in (0.8, 0.02))
    pattern = (near | patterns.global_tokens(is_global)) & patterns.padding(kept)
    mask = (mask | is_global | is_global[:, None]) & kept
    check(*inputs, {"pattern": pattern, "causal": True}, {"mask": mask.tril()})
    assert pattern.density(n, n) == pytest.approx(mask.double().mean().item())


def test_each_setting_has_its_own_kept_plan():
    x = torch.randn(1, 1, 48 * 48, 4)
    settings = [{}, {"stride": 2}, {"dilation": 2}, {"causal": True}]
    for shape, options in [((48, 48), each) for each in settings] + [((24, 96), {})]:
        pattern = patterns.neighborhood(shape, 3, **options)
        first = ag.attention(x, x, x, pattern)
        before = patterns.plan_cache_info().built
        assert torch.equal(ag.attention(x, x, x, pattern), first)
        assert patterns.plan_cache_info().built == before
        mask = reference.neighborhood_mask(shape, 3, **options)
        torch.testing.assert_close(first, ag.attention(x, x, x, mask=mask))


@pytest.mark.parametrize("shape", [(512, 512), (16, 128, 128)], ids=str)
def test_a_quarter_of_a_million_tokens_train_from_a_linear_plan(shape):
    n = math.prod(shape)
    x = torch.ones(1, 1, n, 4, requires_grad=True)
    before = patterns.plan_cache_info()
    out = ag.attention(x, x, x, patterns.neighborhood(shape, 3))
    assert out.allclose(x)
    assert torch.autograd.grad(out.sum(), x)[0].mean().item() == pytest.approx(1)
    after = patterns.plan_cache_info()
    assert after.reused > before.reused
    assert after.bytes - before.bytes < 200 * n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (3, 5)}, "must hold Nk=16 tokens, got 15"),
        ({"shape": (2, 2, 2, 2)}, "1 to 3 axes"),
        ({"kernel_size": (3, 3, 3)}, "one for each of the 2 axes"),
        ({"kernel_size": 0}, "kernel_size must be positive"),
        ({"dilation": 2}, "got 3 . 2 on an axis of 4"),
        ({"stride": 4}, "stride must be at most kernel_size"),
        ({"shape": (2**40, 2**40)}, "at most"),
    ],
)
def test_bad_grids(arguments, message):
    with pytest.raises(ValueError, match=message):
        patterns.neighborhood(**{"shape": (4, 4), "kernel_size": 3} | arguments).to_dense(16, 16)


def test_a_neighborhood_prints_and_compiles():
    pattern = patterns.causal() & patterns.neighborhood((4, 5), 3)
    assert repr(pattern).startswith("(causal() & neighborhood([4, 5], [3, 3], stride=[1, 1]")
    layer, x = ag.NeighborhoodAttention2d(8, 2, 3), torch.randn(1, 5, 6, 8)
    torch.testing.assert_close(
        torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x)
    )


@pytest.mark.parametrize("shape", [(30,), (6, 9), (4, 5, 6)], ids=str)
@pytest.mark.parametrize("extra", [0, 3])
def test_natten_functions_match_the_formula(device, shape, extra):
    names = ["query", "key", "value", *["additional_keys", "additional_values"] * bool(extra)]
    sizes = [shape] * 3 + [(extra,)] * 2
    inputs = {
        x: torch.randn(2, *size, 2, 8).to(device) for x, size in zip(names, sizes, strict=False)
    }
    mask = reference.neighborhood_mask(shape, 2, dilation=2, causal=True)
    mask = torch.nn.functional.pad(mask, (0, extra), value=True).to(device)

    def formula(**inputs):
        q, *rest = (x.flatten(1, -3).transpose(1, 2) for x in inputs.values())
        k, v = torch.cat(rest[::2], 2), torch.cat(rest[1::2], 2)
        results = reference.attention(q, k, v, mask=mask, scale=0.3, return_lse=True)
        return tuple(x.transpose(1, 2).unflatten(1, shape) for x in results)

    options = {"kernel_size": 2, "dilation": 2, "is_causal": True, "scale": 0.3, "backend": None}
    ours = partial(getattr(natten, f"na{len(shape)}d"), return_lse=True, **options)
    reference.assert_matches(ours, formula, **inputs)


def test_natten_functions_refuse_what_they_lack():
    x = torch.zeros(1, 4, 6, 1, 8)
    with pytest.raises(NotImplementedError, match="na2d: backend"):
        natten.na2d(x, x, x, 3, backend="cutlass-fna")
    with pytest.raises(TypeError, match="rpb"):
        natten.na2d(x, x, x, 3, rpb=x)
    with pytest.raises(ValueError, match=r"key must have shape \[B, 4, 6, H, D\]"):
        natten.na2d(x, x.transpose(1, 2), x, 3)
    with pytest.raises(ValueError, match="must come together"):
        natten.na2d(x, x, x, 3, additional_keys=x[:, 0])
    with pytest.raises(ValueError, match="6 axes"):
        natten.na3d(x, x, x, 3)


def test_the_layer_is_self_attention_under_the_mask(device):
    layer = ag.NeighborhoodAttention2d(16, 2, (3, 5), dilation=(2, 1), stride=(1, 2)).to(device)
    x, kept = torch.randn(2, 7, 12, 16).to(device), (torch.rand(2, 7, 12) < 0.8).to(device)
    mask = reference.neighborhood_mask((7, 12), (3, 5), dilation=(2, 1), stride=(1, 2))
    pattern = patterns.from_mask(mask.to(device))
    expected = layer.attention(x.flatten(1, 2), kept.flatten(1), pattern=pattern)
    torch.testing.assert_close(layer(x, kept), expected.view(x.shape))
    with pytest.raises(ValueError, match="expected an integer or a pair"):
        ag.NeighborhoodAttention2d(16, 2, (3, 3, 3))
