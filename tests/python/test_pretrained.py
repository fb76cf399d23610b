"""Pretrained models give the outputs of sdpa. These tests download about 1.7 GB."""

import pytest
import torch
import transformers as hf

import AttentionGrid

pytestmark = pytest.mark.slow


def text():
    mask = (torch.arange(24) >= torch.tensor([[0], [7]])).long()
    return {"input_ids": torch.randint(1000, 20000, (2, 24)), "attention_mask": mask}


def speech():
    prompt = torch.tensor([[50258, 50259, 50359, 50363, 2425]])
    return {"input_features": torch.randn(1, 80, 3000) / 2, "decoder_input_ids": prompt}


MODELS = {
    "openai-community/gpt2": (hf.AutoModelForCausalLM, text),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, text),
    "google-bert/bert-base-uncased": (hf.AutoModel, text),
    "google/vit-base-patch16-224": (
        hf.AutoModelForImageClassification,
        lambda: {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1},
    ),
    "openai/whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, speech),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_outputs_equal_those_of_sdpa(device, name):
    kind, make_inputs = MODELS[name]
    model = kind.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32).to(device)
    inputs = {key: x.to(device) for key, x in make_inputs().items()}

    def run():
        out = model(**inputs)[0]
        if "attention_mask" in inputs:
            out = out[inputs["attention_mask"].bool()]
        if kind is not hf.AutoModelForCausalLM:
            return out, []
        return out, model.generate(**inputs, max_new_tokens=4, do_sample=False).tolist()

    expected, expected_tokens = run()
    AttentionGrid.integrations.transformers.register()
    model.set_attn_implementation("attentiongrid")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**inputs)
    called = {event.key for event in profile.key_averages()}
    assert "attentiongrid::attention" in called
    assert "aten::scaled_dot_product_attention" not in called

    ours, tokens = run()
    assert (ours - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert tokens == expected_tokens
