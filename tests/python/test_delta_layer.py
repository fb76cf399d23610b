"""`GatedDeltaNet` against its formula, and among other layers."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu, softplus
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import patterns, reference


def formula(layer, x):
    def heads(y):
        return y.unflatten(2, (layer.num_heads, -1)).transpose(1, 2)

    mixed = reference.causal_conv1d(layer.qkv_proj(x), layer.conv_weight, activation="silu")
    decay = -layer.A_log.exp()[:, None, None] * heads(softplus(layer.decay_proj(x) + layer.dt_bias))
    beta = layer.beta_proj(x).sigmoid().mT
    q, k, v = map(heads, mixed.chunk(3, 2))
    out = reference.linear_attention(q, k, v, decay=decay, beta=beta, normalize_qk=True)
    out = rms_norm(out, out.shape[3:], layer.norm.weight, 1e-6) * heads(silu(layer.gate_proj(x)))
    return layer.out_proj(out.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_layer_is_its_formula(per_channel):
    layer = ag.GatedDeltaNet(20, 3, head_dim=5, conv_size=3, per_channel_decay=per_channel).double()
    for parameter in (layer.norm.weight, layer.A_log, layer.dt_bias):
        torch.nn.init.normal_(parameter)
    x, upstream = torch.randn(2, 2, 37, 20, dtype=torch.float64)
    leaves = [x.requires_grad_(), *layer.parameters()]
    ours, exact = (
        [y, *torch.autograd.grad(y, leaves, upstream)] for y in (layer(x), formula(layer, x))
    )
    assert_close(ours, exact)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_new_layer_remembers_for_thousands_of_tokens(heads, per_channel):
    """Without that, a model gets no gradient from which to learn to recall."""
    torch.manual_seed(0)
    layer = ag.GatedDeltaNet(32, heads, per_channel_decay=per_channel)
    x = torch.zeros(2, 5000, 32)
    x[0, 0], x[:, -1] = torch.randn(2, 32)
    with_first, without = layer(x)[:, -1]
    assert (with_first - without).norm() > 0.01 * without.norm()


def test_a_hybrid_gives_its_positions_to_the_softmax_layers(on_device):
    stack = ag.Decoder(24, 2, 4, attention=[ag.GatedDeltaNet, None], rotary_pos_emb=True)
    assert stack.layers[1].attention.layer.rotary is not None
    x, cache = torch.randn(2, 30, 24), stack.new_cache()
    pieces = [stack(piece, cache=cache) for piece in x.split([20, 1, 9], 1)]
    assert_close(torch.cat(pieces, 1), stack(x))
    packed = stack(x, pattern=patterns.packed(torch.tensor([[0, 11, 30], [0, 19, 28]])))
    assert_close(packed[1:, 19:28], stack(x[1:, 19:28]))
    with pytest.raises(NotImplementedError, match="GatedDeltaNet cannot use a rotary"):
        ag.Decoder(24, 2, 4, attention=ag.GatedDeltaNet, rotary_pos_emb=True)


def test_an_encoder_is_refused():
    with pytest.raises(ValueError, match="GatedDeltaNet: causal is False"):
        ag.Encoder(24, 1, 4, attention=ag.GatedDeltaNet)
