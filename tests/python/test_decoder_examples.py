"""The examples that read a text with a pretrained decoder, on a tiny one."""

import re

import pytest
import tokenizers
import torch
import transformers as hf
from torch.nn.functional import cross_entropy

from manual import ROOT
from transformers_support import GROUPED


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example on 200 words. Its `model` and `ids` are what the example loads."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(x): x for x in range(50)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    config = hf.LlamaConfig(**GROUPED | {"num_hidden_layers": 1}, max_position_embeddings=64)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        words = [name, tmp_path / "text", "--model", tmp_path, "--piece", 30, *arguments]
        monkeypatch.setattr("sys.argv", list(map(str, words)))
        __import__(name).main()
        return [float(x) for x in re.findall(r" (\d+\.\d{4})\b", capsys.readouterr().out)]

    run.model, run.ids = hf.LlamaForCausalLM(config), torch.randint(2, 50, (1, 200))
    run.model.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, run.ids[0].tolist())))
    return run


def test_with_one_layer_a_stream_has_the_loss_of_the_tokens_that_it_sees(run):
    options = ("--tokens", 200, "--scored", 40, "--window", 11, "--sinks", 1, "--stride", 1)
    fresh, with_sinks, without = run("streaming", *options)

    def loss(length, first):
        windows = run.ids[0, 160 - length :].unfold(0, length + 1, 1)
        inputs = torch.cat([run.ids[:, :first].expand(40, -1), windows[:, :-1]], dim=1)
        return cross_entropy(run.model(inputs).logits[:, -1], windows[:, -1]).item()

    expected = [loss(12, 0), loss(12, 1), loss(13, 0)]
    assert [fresh, with_sinks, without] == pytest.approx(expected, abs=2e-4)


def test_the_perplexity_is_that_of_the_whole_text(run):
    exact, high, int8 = run("perplexity", "--tokens", 60)
    ids = run.ids[:, :60]
    assert exact == pytest.approx(run.model(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert [high, int8] == pytest.approx([exact, exact], rel=0.02)
    assert int8 != exact


def test_a_short_text_is_refused(run):
    with pytest.raises(SystemExit, match="has 200 tokens; expected 8000"):
        run("perplexity")
