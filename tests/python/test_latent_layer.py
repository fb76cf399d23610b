"""LatentAttention against its formula, and the choice between its two forms."""

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference

WIDTH, HEADS, RANK, HEAD_DIM = 24, 3, 14, 6


def build(rotary_dim=4, **options):
    layer = ag.LatentAttention(
        WIDTH, HEADS, RANK, rotary_dim, head_dim=HEAD_DIM, causal=True, **options
    )
    for x in layer.parameters():
        nn.init.normal_(x, std=0.4)
    return layer.double().eval()


def formula(layer, x):
    def heads(y):
        return y.unflatten(2, (HEADS, -1)).transpose(1, 2)

    def rotated(y):
        return reference.rotary_embedding(y) if layer.rotary_dim else y

    q = heads(layer.q_proj(layer.q_norm(layer.q_down(x)) if layer.q_rank else x))
    q = torch.cat([q[..., :HEAD_DIM], rotated(q[..., HEAD_DIM:])], -1)
    down = layer.kv_down(x)
    latent, shared = layer.kv_norm(down[..., :RANK]), rotated(down[:, None, :, RANK:])
    k = torch.cat([heads(layer.k_proj(latent)), shared.expand(-1, HEADS, -1, -1)], -1)
    options = {"causal": True, "softcap": layer.softcap, "sinks": layer.sink_logits}
    out = reference.attention(q, k, heads(layer.v_proj(latent)), **options)
    return layer.out_proj(out.transpose(1, 2).flatten(2))


def decode(layer, x, sizes):
    """The outputs, and the number of KV heads that each piece attended to."""
    cache, kv_heads, attend = layer.new_cache(), [], layer.attend
    layer.attend = lambda q, k, *rest: kv_heads.append(k.shape[1]) or attend(q, k, *rest)
    with torch.no_grad():
        out = torch.cat([layer(piece, cache=cache) for piece in x.split(sizes, 1)], 1)
    return out, kv_heads, cache


@pytest.mark.parametrize(
    "options", [{}, {"q_rank": 5, "bias": False}, {"rotary_dim": 0}, {"softcap": 2, "sinks": True}]
)
def test_both_forms_equal_the_formula(options):
    layer, x = build(**options), torch.randn(2, 140, WIDTH, dtype=torch.float64)
    ours, expected, dout = layer(x), formula(layer, x), torch.randn_like(x)
    assert_close(ours, expected)
    parameters = list(layer.parameters())
    assert_close(*(torch.autograd.grad(y, parameters, dout) for y in (ours, expected)))

    out, kv_heads, cache = decode(layer, x, [35, 1, 3, 100, 1])
    assert_close(out, expected)
    assert kv_heads == [HEADS, 1, 1, HEADS, 1]
    assert cache["k"].numel() + cache["v"].numel() == 2 * 140 * (RANK + layer.rotary_dim)


@pytest.mark.parametrize(
    ("options", "is_absorbed"),
    [({}, True), ({"lora_dropout": 0.5}, True), ({"use_dora": True}, False)],
)
def test_an_adapter_on_the_up_projections_is_applied(options, is_absorbed):
    config = peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], **options)
    layer = peft.inject_adapter_in_model(config, build()).eval()
    for name, x in layer.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(x, std=0.1)
    x = torch.randn(2, 20, WIDTH, dtype=torch.float64)
    out, kv_heads, _ = decode(layer, x, [19, 1])
    assert_close(out, formula(layer, x))
    assert kv_heads[1] == (1 if is_absorbed else HEADS)


def test_a_hook_on_an_up_projection_is_called():
    layer, x = build(), torch.randn(1, 20, WIDTH, dtype=torch.float64)
    layer.v_proj.register_forward_hook(lambda module, args, out: out.tanh())
    assert_close(decode(layer, x, [19, 1])[0], formula(layer, x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ag.LatentAttention(8, 2, 0, 2), "kv_rank is 0"),
        (lambda: ag.LatentAttention(8, 2, 4, 3), "rotary_dim is 3"),
        (lambda: ag.LatentAttention(8, 2, 4, 2, q_rank=0), "q_rank is 0"),
        (lambda: ag.LatentAttention(8, 2, 4, 0, rotary=ag.Rotary()), "rotary_dim=0"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
