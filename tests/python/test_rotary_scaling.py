"""Float positions and scaled frequencies, and flash-attn's helpers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import AttentionGrid as ag
from AttentionGrid import RotaryScaling, reference
from AttentionGrid.integrations.flash_attn import bert_padding
from AttentionGrid.integrations.flash_attn.layers.rotary import apply_rotary_emb
from AttentionGrid.utils import load_model, save_model
from jax_support import to_jax, to_torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [torch.float32, torch.float64, torch.bfloat16])
def test_float_positions(dtype, kind):
    x = torch.randn(2, 3, 9, 32, dtype=dtype, requires_grad=True)
    positions = (torch.randn(2, 9).double() * torch.logspace(-1, 5, 9)).to(kind)
    for options in ({}, {"rotary_dim": 10, "interleaved": True}):
        got = ag.rotary_embedding(x, positions, **options)
        expected = reference.rotary_embedding(x, positions.double(), **options)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in (got, expected)))
    positions[0, 0] = torch.inf
    assert ag.rotary_embedding(x, positions).isnan().nonzero()[:, [0, 2]].unique().tolist() == [0]


YARN = {"rope_type": "yarn", "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("scaling", "theirs"),
    [
        (RotaryScaling("linear", 4), {"rope_type": "linear"}),
        # At a length of 1.75 times the original, dynamic NTK with a factor of 4 stretches by 4.
        (RotaryScaling("ntk", 4), {"rope_type": "dynamic"}),
        (RotaryScaling("yarn", 4, 512), YARN),
        (
            RotaryScaling("yarn", 4, 512, 16, 2, 1.5, truncate=False),
            YARN | {"beta_fast": 16, "beta_slow": 2, "attention_factor": 1.5, "truncate": False},
        ),
    ],
)
def test_scaling_equals_that_of_transformers(scaling, theirs):
    parameters = theirs | {"factor": 4.0, "rope_theta": 10000.0}
    config = LlamaConfig(head_dim=32, max_position_embeddings=2048, rope_parameters=parameters)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[theirs["rope_type"]](config, seq_len=3584)
    angles = torch.arange(5, 105)[:, None] * frequencies.double().repeat(2)
    x = torch.randn(1, 2, 100, 32)
    turned = torch.cat([-x[..., 16:], x[..., :16]], -1)
    expected = (magnitude * (x * angles.cos() + turned * angles.sin())).float()
    assert_close(ag.Rotary(scaling=scaling)(x, 5), expected, atol=1e-4, rtol=0)
    in_jax = ag.jax.rotary_embedding(to_jax(x), to_jax(torch.arange(5.0, 105)), scaling=scaling)
    assert_close(to_torch(in_jax), expected, atol=1e-4, rtol=0)


def test_scaling_is_saved(tmp_path):
    def model(**options):
        torch.manual_seed(0)
        layers = ag.Decoder(16, 2, heads=2, **options)
        return ag.TransformerWrapper(num_tokens=9, max_seq_len=8, attn_layers=layers).eval()

    ids, changed = torch.arange(8)[None], model(rotary_pos_emb=True)
    plain = changed(ids)
    for part in changed.modules():
        if isinstance(part, ag.Rotary):
            part.scaling = RotaryScaling("linear", 3)
    interpolated = model(rotary_pos_emb=True, rotary_interpolation_factor=3)
    assert torch.equal(interpolated(ids), changed(ids))
    yarn = model(rotary_pos_emb=ag.Rotary(scaling=RotaryScaling("yarn", 4, 64)))
    for scaled in (yarn, interpolated, changed):
        save_model(scaled, tmp_path / "model")
        assert torch.equal(load_model(tmp_path / "model").eval()(ids), scaled(ids))
        assert not torch.equal(scaled(ids), plain)


def test_bad_scaling_is_refused():
    for name, arguments in [
        ("kind", ("llama", 2)),
        ("factor", ("ntk", 0.5)),
        ("original_length", ("yarn", 2)),
        ("original_length", ("linear", 2, 512)),
        ("beta_fast", ("yarn", 2, 512, 0.5)),
    ]:
        with pytest.raises(ValueError, match=name):
            RotaryScaling(*arguments)
    with pytest.raises(ValueError, match="rotary_interpolation_factor"):
        ag.Decoder(16, 1, heads=2, rotary_interpolation_factor=2)
    with pytest.raises(ValueError, match="positions"):
        ag.rotary_embedding(torch.ones(1, 1, 1, 2), torch.zeros(1), tables=torch.ones(2, 1, 1))


@pytest.mark.parametrize("interleaved", [False, True])
def test_flash_attns_padding_and_rotary(interleaved):
    x = torch.randn(3, 7, 2, 12, requires_grad=True)
    mask = torch.arange(7) < torch.tensor([[5], [0], [7]])
    angles = torch.arange(20)[:, None] * 10000 ** -(torch.arange(4) / 4)
    tables, offsets = (angles.cos(), angles.sin(), interleaved), torch.tensor([3, 1, 9])
    positions = offsets[:, None] + torch.arange(7)
    expected = reference.rotary_embedding(x.transpose(1, 2), positions, 8, 1e4, interleaved)
    expected = expected.transpose(1, 2)
    copy = x.clone()
    assert apply_rotary_emb(copy, *tables, inplace=True, seqlen_offsets=offsets) is copy
    assert_close(copy, expected)

    rows, indices, starts, longest, used = bert_padding.unpad_input(x, mask.long())
    assert (starts.tolist(), longest, used.tolist()) == ([0, 5, 5, 12], 7, [5, 0, 7])
    assert starts.dtype is torch.int32
    rows = apply_rotary_emb(rows, *tables, False, offsets, starts, longest)
    pair = bert_padding.pad_input(rows, indices, 3, 7), expected * mask[..., None, None]
    assert_close(*pair)
    assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in pair))

    lengths = torch.tensor([[2, 3, 0, 0, 0, 0, 0], [0] * 7, [7, 0, 0, 0, 0, 0, 0]])
    _, same, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (same.tolist(), starts.tolist(), longest) == (indices.tolist(), [0, 2, 5, 12], 7)
