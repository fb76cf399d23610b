"""The plain, hashed and dilated layers against their formulas."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.layers.plain import alibi_slopes
from AttentionGrid.reference import DTYPES, assert_matches, dtype_name

WIDTH, HEADS, LENGTH = 48, 6, 77
POSITIONS = torch.arange(LENGTH)
DISTANCE = (POSITIONS[:, None] - POSITIONS).abs()
IS_GLOBAL = torch.stack([POSITIONS % 31 == 0, POSITIONS == 40])


def dilated(*branches):
    """How many branches (w, r) hold each pair, [H, N, N]."""
    count = 0
    for w, r in branches:
        chosen = POSITIONS % w % r == torch.arange(HEADS)[:, None] % r
        together = POSITIONS[:, None] // w == POSITIONS // w
        count = count + (together & chosen[:, :, None] & chosen[:, None]).long()
    return count


LAYERS = {
    "self": (ag.SelfAttention, (), None),
    "multi-query": (ag.MultiQueryAttention, (), None),
    "grouped-query": (ag.MultiQueryAttention, (3,), None),
    "local": (ag.LocalAttention, (9,), DISTANCE <= 9),
    "local-0": (ag.LocalAttention, (0,), DISTANCE == 0),
    "global-dense": (ag.GlobalAttention, (), None),
    "global": (
        ag.GlobalAttention,
        (4,),
        (DISTANCE <= 4) | IS_GLOBAL[:, None, :, None] | IS_GLOBAL[:, None, None],
    ),
    "dilated": (ag.DilatedAttention, (4, 5), dilated((20, 4))),
    "dilated-list": (ag.DilatedAttention, ([1, 2], 8), dilated((8, 1), (16, 2))),
    "longnet": (ag.LongNet, ([1, 2, 4], [8, 13, 50]), dilated((8, 1), (13, 2), (50, 4))),
}


def by_formula(layer, x, visible, **options):
    layer = copy.deepcopy(layer).to(x.dtype)
    q, k, v = (layer.split_heads(p(x)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    visible = None if visible is None else visible.to(x.device)
    heads = reference.attention(q, k, v, mask=visible, causal=layer.causal, **options)
    return layer.out_proj(heads.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_matches_its_formula(name, causal, dtype, device):
    kind, arguments, visible = LAYERS[name]
    layer = kind(WIDTH, HEADS, *arguments, causal=causal).to(device, dtype)
    options = {"global_mask": IS_GLOBAL.to(device)} if kind is ag.GlobalAttention else {}
    x = torch.randn(2, LENGTH, WIDTH).to(device, dtype)
    assert_matches(lambda x: layer(x, **options), lambda x: by_formula(layer, x, visible), x=x)


@pytest.mark.parametrize("num_buckets", [1, 3, 8])
def test_hash_attention_stays_within_buckets(num_buckets, device):
    layer = ag.HashAttention(WIDTH, HEADS, num_buckets, causal=True).to(device)
    x = torch.randn(2, LENGTH, WIDTH, device=device)
    projected = (layer.split_heads(p(x)) @ layer.directions for p in (layer.q_proj, layer.k_proj))
    q_ids, k_ids = (torch.cat([p, -p], -1)[..., :num_buckets].argmax(-1) for p in projected)
    visible = q_ids[..., None] == k_ids[..., None, :]
    assert_matches(layer, lambda x: by_formula(layer, x, visible), x=x)


def test_alibi_has_the_published_slopes(device):
    assert alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    assert alibi_slopes(6).tolist() == [2.0**-n for n in (2, 4, 6, 8, 1, 3)]
    layer = ag.SelfAttention(WIDTH, HEADS).to(device)
    layer.use_alibi()
    slopes = alibi_slopes(HEADS, device)
    x = torch.randn(2, LENGTH, WIDTH, device=device)
    assert_matches(layer, lambda x: by_formula(layer, x, None, alibi_slopes=slopes), x=x)


@pytest.mark.parametrize("name", ["self", "grouped-query", "local", "longnet"])
def test_softcap_and_sinks_match_the_formula(name, device):
    kind, arguments, visible = LAYERS[name]
    layer = kind(WIDTH, HEADS, *arguments, softcap=0.3, sinks=True).to(device)
    sinks, x = nn.init.normal_(layer.sink_logits), torch.randn(2, LENGTH, WIDTH, device=device)
    results = [layer(x), by_formula(layer, x, visible, softcap=0.3, sinks=sinks)]
    assert_close(*results)
    upstream = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(y, sinks, upstream) for y in results), rtol=1e-4, atol=1e-4)


def test_memory_keys_are_capped_and_share_one_sink(device):
    layer = ag.Attention(WIDTH, 8, HEADS, num_mem_kv=2, softcap=0.3, sinks=True).to(device)
    sinks, x = nn.init.normal_(layer.sink_logits), torch.randn(1, 9, WIDTH, device=device)
    q, k, v = (layer.split_heads(p(x)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    k, v = torch.cat([layer.mem_k[None], k], 2), torch.cat([layer.mem_v[None], v], 2)
    heads = reference.attention(q, k, v, softcap=0.3, sinks=sinks)
    assert_close(layer(x), layer.output(heads, None))


def test_a_static_pattern_is_kept_until_its_settings_change():
    for layer in (ag.LongNet(8, 2, [1, 2], 4), local := ag.LocalAttention(8, 2, 3)):
        assert layer.pattern(None) is layer.pattern(None)
    local.window_size = 5
    assert repr(local.pattern(None)) == "window(5, 5)"


def test_parameter_gradients_pass_gradcheck():
    layer = ag.LongNet(4, 2, [1, 2], [3, 6], causal=True, rotary=ag.Rotary()).double()
    names, values = zip(*layer.named_parameters(), strict=True)
    x = torch.randn(1, 7, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda *values: functional_call(layer, dict(zip(names, values, strict=True)), x), values
    )


def test_dilated_attention_runs_as_its_readme_shows(device):
    layer = ag.DilatedAttention(
        d_model=512, num_heads=8, dilation_rate=2, segment_size=64, dropout=0.2
    ).to(device, torch.float16)
    out = layer(torch.randn(16, 128, 512, device=device, dtype=torch.float16))
    assert (out.shape, out.dtype) == ((16, 128, 512), torch.float16)
    assert out.isfinite().all()
    assert (out == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)


def test_dropout_acts_only_in_training(device):
    layer = ag.LocalAttention(WIDTH, HEADS, 9, dropout=0.5).to(device)
    x = torch.randn(2, LENGTH, WIDTH, device=device)
    assert not torch.equal(layer(x), layer(x))
    assert_close(layer.eval()(x), by_formula(layer, x, DISTANCE <= 9))


@torch.no_grad()
def test_global_tokens_stay_global_in_the_cache(device):
    layer = ag.GlobalAttention(WIDTH, HEADS, 4, causal=True).to(device)
    x, flags = torch.randn(2, LENGTH, WIDTH, device=device), IS_GLOBAL.to(device)
    cache = layer.new_cache()
    pieces = [
        layer(piece, global_mask=marks if marks.any() else None, cache=cache)
        for piece, marks in zip(x.split(2, 1), flags.split(2, 1), strict=True)
    ]
    assert_close(torch.cat(pieces, 1), layer(x, global_mask=flags))


@pytest.mark.parametrize("context_dim", [WIDTH, 20])
@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_cross_attention_loads_and_matches_torch(context_dim, add_bias_kv, device):
    theirs = nn.MultiheadAttention(
        WIDTH, HEADS, add_bias_kv=add_bias_kv, kdim=context_dim, vdim=context_dim, batch_first=True
    )
    nn.init.normal_(theirs.in_proj_bias)
    ours = ag.CrossAttention(WIDTH, HEADS, context_dim, add_bias_kv)
    nn.Sequential(ours).load_state_dict(nn.Sequential(theirs).state_dict())
    ours, theirs = ours.to(device), theirs.to(device)
    x, context = torch.randn(2, 9, WIDTH).to(device), torch.randn(2, 30, context_dim).to(device)
    mask = torch.rand(2, 30, device=device) < 0.7

    expected = theirs(x, context, context, ~mask)[0]
    assert_close(ours(x, context.masked_fill(~mask[..., None], torch.nan), mask), expected)
    cache = ours.new_cache()
    with torch.no_grad():
        first = ours(x[:, :4], context, mask, cache=cache)
        rest = ours(x[:, 4:], torch.zeros_like(context), cache=cache)
    assert_close(torch.cat([first, rest], 1), expected)
    if context_dim == WIDTH:
        assert_close(ours(x), theirs(x, x, x)[0])


def test_state_dict_names():
    names = [f"{x}_proj.{kind}" for x in ("q", "k", "v", "out") for kind in ("weight", "bias")]
    assert list(ag.LocalAttention(8, 2, 3, rotary=ag.Rotary()).state_dict()) == names
    assert list(ag.HashAttention(8, 2).state_dict()) == ["directions", *names]
    crossed = ag.CrossAttention(8, 2, add_bias_kv=True)
    assert list(crossed.state_dict()) == ["bias_k", "bias_v", *names]


X = torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.SelfAttention(10, 4), "num_heads is 4; expected a divisor of d_model=10"),
        (lambda: ag.SelfAttention(8, 2, dropout=2), "dropout is 2"),
        (lambda: ag.SelfAttention(8, 2, softcap=0), "softcap is 0"),
        (lambda: ag.LocalAttention(8, 2, 3, sinks=4), "sinks is 4"),
        (lambda: ag.MultiQueryAttention(8, 4, 3), "num_kv_heads is 3"),
        (lambda: ag.LocalAttention(8, 2, -1), "LocalAttention: window_size is -1"),
        (lambda: ag.HashAttention(8, 2, 0), "num_buckets is 0"),
        (lambda: ag.DilatedAttention(8, 2, 0, 4), "DilatedAttention: dilation_rate is 0"),
        (lambda: ag.LongNet(8, 2, [1, 2], [4, 8, 16]), "dilation_rates has 2 entries"),
        (lambda: ag.SelfAttention(4, 2)(X), r"x has shape \[2, 3, 8\]; expected \[B, N, 4\]"),
        (lambda: ag.SelfAttention(8, 2)(X, torch.ones(2, 3)), "mask is torch.float32"),
        (lambda: ag.SelfAttention(8, 2)(X, cache=ag.KVCache()), "expected causal=True"),
        (lambda: ag.GlobalAttention(8, 2, 1)(X, None, torch.ones(3) > 0), "global_mask is"),
        (lambda: ag.CrossAttention(8, 2, 6)(X), "context is None"),
        (lambda: ag.CrossAttention(8, 2)(X, X[:1]), "context has batch 1"),
        (lambda: ag.CrossAttention(8, 2, causal=True)(X, X), "got a context"),
        (
            lambda: ag.LocalAttention(8, 2, 5, causal=True)(X, cache=ag.KVCache(window=4)),
            "cache has window=4",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("bias", [False, True])
def test_joined_projections_give_what_the_modules_give(bias):
    class Scaled(ag.SelfAttention):
        def attend(self, q, k, v, key_mask):
            return super().attend(q.mul_(2), k, v, key_mask)

    layer, x = Scaled(16, 4, bias=bias, num_kv_heads=2), torch.randn(2, 5, 16, requires_grad=True)

    def step():
        return (y := layer(x)), torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    joined = step()
    layer.k_proj.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(joined, step())
