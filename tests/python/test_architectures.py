"""A fixed sample of what `make test-architectures` runs, with one of each unusual kind."""

import pytest
import torch

from architecture_cases import compare
from AttentionGrid.integrations.transformers import attention as adapter
from tiny_models import tiny_model

ON_OUR_KERNELS = [
    *("llama4_text", "gemma3_text", "granite_swa", "doge", "deepseek_v32", "qwen3_next"),
    *("recurrent_gemma", "splinter", "modernbert", "t5", "whisper", "wav2vec2", "vit", "clip"),
    *("llava", "paligemma", "qwen2_vl"),
]
CHANGE_THEIR_MASKS = ("doge", "deepseek_v32")  # So they refuse sinks.
VERDICTS = dict.fromkeys(ON_OUR_KERNELS, "same, on our kernels")
VERDICTS |= dict.fromkeys(["bloom", "mpnet", "gpt_neo", "mamba"], "same, on its own code")
VERDICTS |= dict.fromkeys(["longt5"], "same, partly on our kernels")


@pytest.mark.parametrize("name", VERDICTS)
def test_an_architecture_gives_the_results_of_eager(name):
    result = compare(name)
    assert result["verdict"] == VERDICTS[name], result
    if VERDICTS[name] == "same, on our kernels" and name not in CHANGE_THEIR_MASKS:
        assert not any(x.startswith("refused") for x in result["cases"].values()), result


def test_a_decoder_is_compared_in_every_case_and_a_wrong_mask_shows(monkeypatch):
    monkeypatch.setattr(adapter, "visibility", lambda *args: {})
    outcomes = compare("llama")["cases"]
    assert len(outcomes) == 13
    del outcomes["bounded cache"]  # Our kernels are on both of its sides.
    assert all(x.startswith("wrong") for x in outcomes.values()), outcomes


@pytest.mark.parametrize("name", ["bert", "vit", "t5"])
def test_the_attention_of_a_tiny_model_is_far_from_uniform(name):
    model, _, inputs = tiny_model(name)
    with torch.no_grad():
        output = model(**inputs, output_attentions=True)
    weights = output.get("attentions", output.get("encoder_attentions"))[0]
    assert weights.amax(3).mean() > 2 / weights.shape[3]
