"""`swap_attention` on tiny random models of other libraries."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import load_model, save_model
from swap_support import assert_swap_changes_only_kernels
from transformers_support import GROUPED, SIZES, batch

pytestmark = pytest.mark.filterwarnings("error:swap_attention")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED | {"initializer_range": 0.05}))


def logits(inputs):
    return lambda model: model(**inputs).logits[inputs["attention_mask"].bool()]


def calls_of(model):
    with ag.report() as r:
        model(**batch("cpu"))
    return r.calls["attention"]


def test_transformers():
    assert_swap_changes_only_kernels(llama(), logits(batch("cpu")), 2)


def test_a_keyword_that_the_model_ignored_is_still_ignored():
    assert_swap_changes_only_kernels(llama(), logits(batch("cpu") | {"source": ["a"] * 3}), 2)


def test_a_transformers_model_that_calls_pytorch_by_itself():
    config = hf.Data2VecVisionConfig(**SIZES | {"initializer_range": 0.05}, image_size=96)
    model, images = hf.Data2VecVisionModel(config).eval(), torch.randn(2, 3, 96, 96)
    nn.init.normal_(model.embeddings.cls_token)  # Normalising its zeros would magnify rounding.
    assert_swap_changes_only_kernels(model, lambda m: m(images)[0], 2)


def test_a_transformers_model_with_a_formula_of_its_own_warns():
    model = ag.swap_attention(hf.BloomForCausalLM(hf.BloomConfig(**SIZES)))
    with pytest.warns(UserWarning, match="BloomForCausalLM ran on none"):
        model(**batch("cpu"))


def test_a_model_that_shares_the_config_is_untouched():
    model = llama()
    other = hf.LlamaForCausalLM(model.config)
    assert (calls_of(ag.swap_attention(model)), calls_of(other)) == (2, 0)
    assert model.config is model.model.layers[0].self_attn.config


def test_a_wrapper_still_holds_the_config_of_its_model():
    wrapper = nn.Sequential(llama())
    wrapper.config = wrapper[0].config
    assert ag.swap_attention(wrapper).config is wrapper[0].config


def test_a_transformers_model_defers_and_returns():
    model = ag.swap_attention(llama())
    assert calls_of(model) == 2
    with sdpa_kernel(SDPBackend.MATH), ag.report() as r:
        assert calls_of(model) == 0
    assert r.passed_over == {"sdpa_kernel chose a back end": 2}
    assert calls_of(model) == 2
    model.set_attn_implementation("eager")
    assert calls_of(model) == 0


def test_a_transformers_model_compiles_and_exports():
    torch.compiler.reset()
    model = ag.swap_attention(llama())
    assert calls_of(torch.compile(model, fullgraph=True, backend="aot_eager")) == 2
    program = torch.export.export(model, (batch("cpu")["input_ids"],), {"use_cache": False})
    assert "attentiongrid" not in str(program.graph)
    assert calls_of(model) == 2


def test_a_transformers_model_is_copied_and_saved(tmp_path):
    model, run = ag.swap_attention(llama()), logits(batch("cpu"))
    assert calls_of(copy.deepcopy(model)) == calls_of(pickle.loads(pickle.dumps(model))) == 2
    save_model(model, tmp_path / "model")
    assert_close(run(load_model(tmp_path / "model", into=llama())), run(model))
    model.save_pretrained(tmp_path)
    assert "attentiongrid" not in (tmp_path / "config.json").read_text()


@pytest.mark.slow
def test_a_new_process_unpickles_a_transformers_model(tmp_path):
    torch.save(ag.swap_attention(llama()), tmp_path / "model")
    code = "import torch; torch.load('model', weights_only=False)(torch.ones(1, 4).long())"
    assert (
        subprocess.run([sys.executable, "-W", "error:swap", "-c", code], cwd=tmp_path).returncode
        == 0
    )


def test_a_refused_pattern_leaves_every_part_unchanged():
    parts = nn.ModuleList(hf.BertModel(hf.BertConfig(**SIZES)) for _ in range(2))
    with pytest.raises(ValueError, match="pattern"):
        ag.swap_attention(parts, pattern=ag.patterns.window(4))
    assert [calls_of(x) for x in parts] == [0, 0]


def test_a_part_that_refuses_a_pattern_is_switched_without_it():
    parts = nn.ModuleList([hf.BertModel(hf.BertConfig(**SIZES)), llama()]).eval()
    ids = torch.randint(2, 50, (1, 12))
    pattern = ag.patterns.window(2)
    expected = parts[0](ids)[0], parts[1](ids, pattern.to_dense(12, 12).view(1, 1, 12, 12))[0]
    ag.swap_attention(parts, pattern=pattern)
    assert_close(tuple(x(ids)[0] for x in parts), expected, atol=1e-4, rtol=1e-4)
    assert [calls_of(x) for x in parts] == [2, 2]


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    hf.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(tmp_path)
    hf.BertModel(hf.BertConfig(**SIZES | NO_DROPOUT)).save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["a b " * 9, "b"]
    swapped = assert_swap_changes_only_kernels(
        model, lambda m: m(m.preprocess(texts))["sentence_embedding"], 2
    )
    with ag.report() as r:
        assert_close(swapped.encode(texts), model.encode(texts), atol=1e-4, rtol=1e-4)
    assert r.calls == {"attention": 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_peft_with_gradient_checkpointing(reentrant):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, run = peft.get_peft_model(llama(), config).train(), logits(batch("cpu"))

    def checkpointed(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return run(model)

    assert_swap_changes_only_kernels(model, checkpointed, 4, 2)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_timm(checkpointed):
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", img_size=96, depth=2, embed_dim=48)
    model.set_grad_checkpointing(checkpointed)
    images = torch.randn(2, 3, 96, 96)
    assert_swap_changes_only_kernels(model, lambda m: m(images), 2 + 2 * checkpointed, 2)


def test_timm_with_a_learned_bias():
    timm = pytest.importorskip("timm")
    model = timm.create_model("beit_base_patch16_224", img_size=96, depth=1, embed_dim=96)
    images = torch.randn(2, 3, 96, 96)
    assert_swap_changes_only_kernels(model, lambda m: m(images), 1)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_diffusers(checkpointed):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=12)
    if checkpointed:
        model.enable_gradient_checkpointing()
    x, step = torch.randn(2, 4, 12, 12), torch.tensor([1, 2])
    run = lambda m: m.eval()(x, step, step).sample  # noqa: E731
    assert_swap_changes_only_kernels(model, run, 2 + 2 * checkpointed, 2)


def test_diffusers_through_its_table_of_back_ends():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 8, 8, False, (4, 4, 8))
    inputs = (torch.randn(1, 40, 4), torch.randn(1, 8, 8), torch.randn(1, 8), torch.ones(1))
    ids = (torch.randn(40, 3), torch.randn(8, 3))
    assert_swap_changes_only_kernels(model, lambda m: m(*inputs, *ids).sample, 2)
