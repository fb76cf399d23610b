"""`torch.export` with a dynamic batch, and ONNX graphs that ONNX Runtime runs."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import patterns
from AttentionGrid.ops import adapters, onnx_formulas

BATCH, LENGTH = torch.export.Dim("batch"), torch.export.Dim("length", max=512)


class Encoder(nn.Module):
    def __init__(self, kind=nn.MultiheadAttention):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.last = kind(16, 2, batch_first=True)

    def forward(self, x, padding):
        x = self.layer(x, src_key_padding_mask=padding)
        return self.last(
            x, x, x, padding, attn_mask=padding.new_ones(x.shape[1], x.shape[1]).triu(1)
        )


def inputs(batch, length):
    return torch.randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None] + 2


def run_in_onnx(model, example, shapes, given):
    proto = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), given, strict=True)}
    return tuple(map(torch.from_numpy, session.run(None, feed)))


def test_a_swapped_model_exports_with_a_dynamic_batch():
    theirs, ours = Encoder().eval(), Encoder(ag.MultiheadAttention).eval()
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    ag.swap_attention(ours)
    shapes, given = ({0: BATCH}, {0: BATCH}), inputs(5, 7)
    assert_close(
        torch.export.export(ours, inputs(3, 7), dynamic_shapes=shapes).module()(*given),
        theirs(*given),
    )
    assert_close(run_in_onnx(ours, inputs(3, 7), shapes, given), theirs(*given))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        yarn = ag.Rotary(scaling=ag.RotaryScaling("yarn", 4, 64))
        self.local = ag.LocalAttention(16, 2, window_size=3, causal=True, rotary=yarn)
        self.grouped = ag.MultiQueryAttention(16, 4, 2, causal=True)

    def forward(self, x, padding):
        return (self.local(x) + self.grouped(x, ~padding),)


def test_our_layers_export_to_onnx_with_a_dynamic_length():
    model, given = Layers().eval(), inputs(5, 12)
    assert_close(
        run_in_onnx(model, inputs(3, 7), ({0: BATCH, 1: LENGTH},) * 2, given), model(*given)
    )


def calls():
    q, k, v = torch.randn(2, 4, 7, 8), torch.randn(2, 2, 11, 8), torch.randn(2, 2, 11, 6)
    flags, ids = torch.rand(2, 4, 11) < 0.6, torch.randint(3, (2, 4, 11))
    for pattern in (
        None,
        patterns.window(2, 1) | patterns.prefix(2) | patterns.global_tokens(flags[:, 0]),
        patterns.causal() & patterns.padding(flags[:, 0]) & patterns.prefix(torch.tensor([9, 0])),
        patterns.dilated([4, 6], [1, 3]) & patterns.causal(),
        patterns.dilated(5, 2, origins=torch.tensor([6, 1])),
        patterns.documents(ids[:, 0]) | patterns.from_mask(flags[:, :, None]),
        patterns.buckets(ids[..., :7], ids) & patterns.keep(flags[..., :7], flags),
        patterns.intervals(ids[..., :7], 3 * ids[..., 4:]),
    ):
        yield ag.attention, (q, k, v, pattern), {"return_lse": True}
    options = {"bias": torch.randn(7, 11), "relative_bias": torch.randn(4, 5), "softcap": 2.0}
    options |= {"alibi_slopes": torch.rand(4), "sinks": torch.randn(4), "scale": 0.5}
    options |= {"kv_lengths": torch.tensor([11, 4]), "mask": flags[:, :, None], "causal": True}
    yield ag.attention, (q, k, v), options
    yield ag.attention_weights, (q, k), options
    yield ag.scaled_dot_product_attention, (q, k, v), {"is_causal": True, "enable_gqa": True}
    yield ag.rotary_embedding, (q, 10**6), {"rotary_dim": 4, "interleaved": True}
    yield ag.rotary_embedding, (q, ids[:, 0, :7]), {"tables": tuple(torch.randn(2, 3, 4))}


def test_each_formula_equals_its_kernel(monkeypatch):
    cases = [(call, call[0](*call[1], **call[2])) for call in calls()]
    monkeypatch.setattr(adapters, "is_exporting_to_onnx", lambda: True)
    with torch.device("cpu"):  # Any mode keeps a call off the eager path.
        assert adapters.adapter_for(None, ()) is onnx_formulas.apply
        for (function, arguments, options), expected in cases:
            assert_close(function(*arguments, **options), expected)
        x = torch.randn(1, 1, 4, 4)
        with pytest.raises(NotImplementedError, match="dropout cannot be exported"):
            ag.attention(x, x, x, dropout=0.1)
        with pytest.raises(NotImplementedError, match="the pattern packed cannot be exported"):
            ag.attention(x, x, x, patterns.packed(torch.tensor([0, 4])))


def test_what_cannot_be_exported_says_so():
    with pytest.raises(
        torch.onnx.OnnxExporterError, match="hierarchical_attention: cannot be exported"
    ):
        torch.onnx.export(
            ag.HierarchicalAttention(16, 2).eval(), (torch.randn(2, 5, 16),), verbose=False
        )
