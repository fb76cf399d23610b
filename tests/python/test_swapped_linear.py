"""The linear and convolutional families of transformers under `swap_attention`."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import AttentionGrid as ag
from AttentionGrid.integrations.transformers.layers import families
from swapped_families import (
    assert_near,
    assert_same_generation,
    assert_same_pieces,
    assert_same_training,
    each_family,
    padded_batch,
    pair,
)

SAMPLE = ("qwen3_next", "kimi_linear", "granitemoehybrid", "lfm2")
CONVOLUTIONAL = ("inkling", "lfm", "liquid")
LANGUAGE_MODELS = families.LINEAR - {"liquid_codec"}


@each_family(LANGUAGE_MODELS, *SAMPLE)
def test_a_family_equals_its_fallback(family):
    ours, eager = pair(family)
    ops = ["causal_conv1d"]
    if family not in families.MAMBA_1 and not family.startswith(CONVOLUTIONAL):
        ops.append("linear_attention")
    training, generation = assert_same_training(ours, eager), assert_same_generation(ours, eager)
    assert all(training.calls[f"{op}_backward"] and generation.calls[op] for op in ops)
    keeps_scan = any("_scan" in reason for reason in generation.passed_over)
    assert keeps_scan == (family in families.MAMBA_1)
    assert_same_pieces(ours, eager)


@each_family(["qwen3_next", "granitemoehybrid"], "qwen3_next", "granitemoehybrid")
def test_beams_and_speculation(family):
    ours, eager = pair(family)
    assert_same_generation(ours, eager, num_beams=2)
    ids = torch.randint(10, 90, (1, 4)).repeat(1, 4)
    options = {"max_new_tokens": 6, "prompt_lookup_num_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(ids, **options), eager.generate(ids, **options))


@each_family(SAMPLE, "qwen3_next", "granitemoehybrid")
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_near_to_fp32_as_the_fallback(family, autocast):
    models, ids = pair(family), torch.randint(10, 90, (4, 20))
    exact, errors = models[1](ids).logits, []
    for model in models:
        with torch.autocast("cpu", enabled=autocast):
            model = model if autocast else model.bfloat16()
            errors.append((model(ids).logits - exact).abs().median())
            model.generate(ids, max_new_tokens=2, pad_token_id=0)
    assert errors[0] < 1.5 * errors[1]


def test_copies_follow_and_other_models_do_not():
    ours, eager = pair("qwen3_next")
    assert ours.state_dict().keys() == eager.state_dict().keys()
    for model in (eager, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with ag.report() as report:
            model(**padded_batch())
        assert bool(report.calls["linear_attention"]) == (model is not eager)


def test_another_device_keeps_the_layers_own_kernels():
    layer = pair("qwen3_next")[0].model.layers[0].linear_attn.to("meta")
    with ag.report() as report:
        layer(torch.empty(1, 5, 32, device="meta"))
    assert not report.calls
    assert list(report.passed_over) == ["a linear layer on meta keeps its own kernels"]


def test_a_layer_compiles_as_one_graph():
    layers = [model.model.layers[0].linear_attn for model in pair("qwen3_next")]
    x, compiled = torch.randn(2, 9, 32), torch.compile(layers[0], backend="eager", fullgraph=True)
    assert_near(compiled(x), layers[1](x))


@pytest.mark.slow
def test_the_audio_codec_equals_its_fallback():
    config = hf.LiquidCodecDecoderConfig(hidden_size=32, intermediate_size=32, head_dim=8)
    eager = hf.LiquidCodecDecoderModel(config).eval()
    ours, x = ag.swap_attention(copy.deepcopy(eager)), torch.randn(2, 9, 32)
    with ag.report() as report:
        assert_near(ours.layers[0].conv(x), eager.layers[0].conv(x))
    assert report.calls["causal_conv1d"]
