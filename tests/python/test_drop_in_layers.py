"""MultiheadAttention against PyTorch's, and the FlashAttention modules."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.reference import DTYPES, assert_matches, dtype_name

WIDTH, HEADS = 12, 3


def random_mask(kind, shape, device):
    """Hides anything but the first key."""
    if kind is None:
        return None
    hidden = torch.rand(shape, device=device) < 0.3
    hidden[..., 0] = False
    return hidden if kind is bool else torch.randn(shape).to(device).masked_fill(hidden, -torch.inf)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@settings(max_examples=80)
@given(
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], st.booleans())
    ),
    inputs=st.sampled_from(["self", "cross", "widths"]),
    batched=st.booleans(),
    padding=st.sampled_from([None, bool, float]),
    pairs=st.sampled_from([None, bool, float]),
    per_head=st.booleans(),
    call=st.fixed_dictionaries(
        dict.fromkeys(["need_weights", "average_attn_weights"], st.booleans())
    ),
)
def test_multihead_attention_matches_torch(
    options, inputs, batched, padding, pairs, per_head, call, device
):
    kdim, vdim = (7, 5) if inputs == "widths" else (WIDTH, WIDTH)
    theirs = nn.MultiheadAttention(WIDTH, HEADS, kdim=kdim, vdim=vdim, device=device, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = ag.MultiheadAttention(WIDTH, HEADS, kdim=kdim, vdim=vdim, device=device, **options)
    ours.load_state_dict(theirs.state_dict())

    def tokens(length, width):
        leading = ((2, length) if options["batch_first"] else (length, 2)) if batched else (length,)
        return torch.randn(*leading, width, device=device, requires_grad=True)

    query, keys = tokens(9, WIDTH), 9 if inputs == "self" else 14
    qkv = [query] * 3 if inputs == "self" else [query, tokens(keys, kdim), tokens(keys, vdim)]
    masks = {
        "key_padding_mask": random_mask(padding, (2, keys)[not batched :], device),
        "attn_mask": random_mask(pairs, ((1 + batched) * HEADS, 9, keys)[not per_head :], device),
    }

    def run(layer):
        out, weights = layer(*qkv, **masks, **call)
        loss = out.sin().sum() + (0 if weights is None else weights.square().sum())
        with torch.no_grad():
            inferred = layer(*qkv, **masks, **call)
        return out, weights, inferred, torch.autograd.grad(loss, [*qkv, *layer.parameters()])

    assert_close(run(ours), run(theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_is_causal_needs_no_mask(need_weights, add_bias_kv, device):
    layer = ag.MultiheadAttention(WIDTH, HEADS, add_bias_kv=add_bias_kv, device=device)
    x, mask = torch.randn(9, 2, WIDTH, device=device), torch.ones(9, 9, device=device).triu(1) > 0
    expected = nn.MultiheadAttention.forward(layer, x, x, x, attn_mask=mask)[0]
    for given_mask in (mask, None):
        assert_close(layer(x, x, x, None, need_weights, given_mask, is_causal=True)[0], expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("band", [3, 9], ids=["banded", "causal"])
def test_is_causal_beside_a_mask_means_what_it_does_in_pytorch(training, padded, band, device):
    original = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
    swapped = ag.swap_attention(copy.deepcopy(original.train(training)))
    x, ones = torch.randn(2, 9, 16, device=device), torch.ones(9, 9, device=device).bool()
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [7]], device=device)
    arguments = (x, ones.triu(1) | ones.tril(-band), padding if padded else None, True)
    with torch.set_grad_enabled(training):
        assert_close(swapped(*arguments), original(*arguments))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_fully_padded_sequence_gives_no_nan(need_weights, device):
    layer = ag.MultiheadAttention(WIDTH, HEADS, dropout=0.5, batch_first=True, device=device)
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    out, _ = layer(x, x, x, torch.tensor([[True] * 5, [False] * 5], device=device), need_weights)
    out.sum().backward()
    assert not out[0].any()
    assert not x.grad[0].any()
    assert x.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*nested tensor")
@pytest.mark.parametrize("training", [False, True])
def test_a_swapped_transformer_runs_our_kernels(training, device):
    original = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True, device=device).train(training)
    model = copy.deepcopy(original)
    parameters = list(model.parameters())
    assert ag.swap_attention(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model = pickle.loads(pickle.dumps(model))

    source, target = torch.randn(2, 11, 16, device=device), torch.randn(2, 7, 16, device=device)
    padding = (torch.arange(11) >= torch.tensor([[11], [6]])).to(device)
    masks = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(7, device),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    with torch.set_grad_enabled(training), ag.report() as r:
        assert_close(model(source, target, **masks), original(source, target, **masks))
    assert (r.calls if device.type == "cpu" else r.passed_over).total() == 3


@pytest.mark.filterwarnings("ignore:.*nested tensor")
@pytest.mark.parametrize("skips", [True, False])
@torch.no_grad()
def test_a_swapped_encoder_treats_its_padding_as_before_the_swap(skips, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
    original = nn.TransformerEncoder(layer, 2, enable_nested_tensor=skips).eval()
    model, x = ag.swap_attention(copy.deepcopy(original)), torch.randn(3, 9, 16, device=device)
    padding = (torch.arange(9) >= torch.tensor([[8], [0 if skips else 1], [4]])).to(device)
    expected = original(x, src_key_padding_mask=padding)
    with ag.report() as r:
        out = model(x, src_key_padding_mask=padding)
    assert_close(out, expected)
    assert out[padding].any() != skips
    assert (r.calls if device.type == "cpu" else r.passed_over).total() == 2
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), ag.report() as r:
        assert_close(model(x, src_key_padding_mask=padding), expected)
    assert r.passed_over.total() == 2


@torch.no_grad()
def test_a_subclass_in_a_swapped_encoder_gets_no_nested_tensor():
    class Centred(nn.MultiheadAttention):
        def forward(self, query, key, value, **options):
            return super().forward(query - query.mean(1, keepdim=True), key, value, **options)

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 1)
    model.layers[0].self_attn = Centred(16, 2, batch_first=True)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]])
    expected = model(x, src_key_padding_mask=padding)
    assert_close(ag.swap_attention(model).eval()(x, src_key_padding_mask=padding), expected)


@pytest.mark.usefixtures("on_device")
def test_a_swapped_subclass_keeps_its_forward():
    class ImageBindStyle(nn.MultiheadAttention):
        def forward(self, x, attn_mask):
            return super().forward(x, x, x, need_weights=False, attn_mask=attn_mask)[0]

    layer, x = ImageBindStyle(WIDTH, HEADS, add_bias_kv=True), torch.randn(5, 2, WIDTH)
    expected = layer(x, None)
    assert_close(ag.swap_attention(layer)(x, None), expected)
    with pytest.raises(ValueError, match="MultiheadAttention: attn_mask is"):
        layer(x, torch.zeros(4, 4))


def flash_formula(qkv, visible, causal):
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return reference.attention(q, k, v, mask=visible, causal=causal, scale=0.2).transpose(1, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_padded_and_packed(causal, dtype, device):
    layer, qkv = ag.FlashAttention(0.2), torch.randn(2, 37, 3, HEADS, 8).to(device, dtype)
    keep = torch.rand(2, 37, device=device) < 0.7
    visible = (keep[:, :, None] & keep[:, None])[:, None]
    assert_matches(
        lambda qkv: layer(qkv, keep, causal)[0],
        lambda qkv: flash_formula(qkv, visible, causal),
        qkv=qkv,
    )
    offsets = torch.tensor([0, 3, 3, 20, 35], dtype=torch.int32, device=device)
    ids = torch.bucketize(torch.arange(37, device=device), offsets, right=True)
    together = (ids[:, None] == ids) & (ids < 5)
    assert_matches(
        lambda qkv: layer(qkv, causal=causal, cu_seqlens=offsets, max_s=17)[0],
        lambda qkv: flash_formula(qkv[None], together, causal)[0],
        qkv=qkv[0],
    )


@pytest.mark.parametrize("batch_first", [False, True])
def test_flash_mha_matches_torch(batch_first, device):
    ours = ag.FlashMHA(WIDTH, HEADS, batch_first=batch_first, causal=True).to(device)
    theirs = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first, device=device)
    theirs.load_state_dict(
        {k.replace("Wqkv.", "in_proj_"): x for k, x in ours.state_dict().items()}
    )
    x, later = torch.randn(6, 6, WIDTH, device=device), torch.ones(6, 6, device=device).triu(1) > 0
    expected = theirs(x, x, x, attn_mask=later, average_attn_weights=False)
    assert_close(ours(x, need_weights=True), expected)
    assert ours(x)[1] is None
