"""What a transformers model is given is applied or refused, and what cannot use us says so."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import transformers as hf

from AttentionGrid import patterns
from AttentionGrid.integrations.transformers.attention import attention_forward
from tiny_models import build, tiny_model
from transformers_support import (
    DECODERS,
    GROUPED,
    SIZES,
    assert_close,
    assert_same_outputs,
    batch,
    enable_checkpointing,
    pair,
)

CONFIGS = {
    "gpt2": DECODERS["gpt2"],
    "opt": lambda: hf.OPTConfig(**SIZES, ffn_dim=32, word_embed_proj_dim=32, dropout=0.0),
    "falcon": lambda: hf.FalconConfig(**SIZES),
    "gpt_oss: sinks": DECODERS["gpt_oss: sinks"],
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("way", ["keyword", "config"])
def test_attention_weights_are_returned_on_request(device, name, way):
    config, inputs = CONFIGS[name](), batch(device, "right")
    if way == "config":
        config.output_attentions = True
    else:
        inputs["output_attentions"] = True
    ours, eager = (model(**inputs).attentions for model in pair(config, device))
    assert len(ours) == 2
    assert_close(ours, eager)


def test_a_loss_on_the_weights_trains_under_checkpointing(device):
    inputs = batch(device, "right") | {"output_attentions": True, "use_cache": False}

    def gradient(model):
        enable_checkpointing(model.train())
        model(**inputs).attentions[1].square().sum().backward()
        return model.get_input_embeddings().weight.grad

    assert_close(*map(gradient, pair(CONFIGS["opt"](), device)))


@pytest.mark.parametrize("name", ["gpt2", "opt", "falcon"])
def test_a_pattern_is_refused(device, name):
    ours, _ = pair(CONFIGS[name](), device)
    with pytest.raises(NotImplementedError, match="keyword pattern"):
        ours(**batch(device), pattern=patterns.window(2))


@pytest.mark.parametrize("name", ["block_indices", "head_mask", "something_new"])
def test_what_cannot_be_applied_is_refused(name):
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=name):
        attention_forward(None, x, x, x, None, **{name: 2})


def test_what_a_trainer_or_a_tokenizer_adds_is_irrelevant(device):
    inputs = batch(device, "right")
    inputs |= {"token_type_ids": 0 * inputs["input_ids"], "num_items_in_batch": 9}
    assert_same_outputs(*pair(DECODERS["llama"](), device), inputs)


def test_selected_keys_are_applied():
    v = torch.arange(6.0).view(1, 1, 6, 1)
    indices = torch.tensor([[[0, 5, -1], [1, 2, 6]]])
    out, _ = attention_forward(None, 0 * v[:, :, :2], v, v, None, indices=indices)
    assert out.flatten().tolist() == [2.5, 1.5]


@pytest.mark.usefixtures("on_device")
def test_a_sink_for_each_query_is_applied_and_learns():
    q, k, v = (torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(3))
    sinks, dout = torch.randn(2, 3, 5, 1, requires_grad=True), torch.randn(2, 5, 3, 8)
    weights = torch.cat([q @ k.mT, sinks], dim=3).double().softmax(3)[..., :-1].float()
    expected = (weights @ v).transpose(1, 2), weights
    ours = attention_forward(None, q, k, v, None, scaling=1.0, sinks=sinks, output_attentions=True)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(x[0], (q, k, v, sinks), dout) for x in (ours, expected)))


@pytest.mark.parametrize("text", [8, 1], ids=["longer than the image", "as long as the image"])
def test_the_offsets_of_the_text_leave_the_image_whole(device, text):
    eager, config, _ = tiny_model("llava")
    ours = build(type(eager), config, "attentiongrid").to(device)
    ids = torch.tensor([[config.image_token_id] * 16 + [11] * text], device=device)
    image = torch.randn(1, 3, 56, 56, device=device)
    offsets = torch.tensor([0, 16, 16 + text], device=device)
    positions = torch.cat([torch.arange(16), torch.arange(text)])[None].to(device)
    inputs = {"input_ids": ids, "pixel_values": image, "position_ids": positions}
    expected = eager.to(device)(**inputs, use_cache=False).logits
    assert_close(ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits, expected)


def test_offsets_pack_an_encoder(device):
    ours, eager = pair(hf.BertConfig(**SIZES), device, hf.AutoModel)
    ids = batch(device)["input_ids"][:1]
    positions = torch.cat([torch.arange(8), torch.arange(4)])[None].to(device)
    out = ours(ids, position_ids=positions, cu_seq_lens_q=torch.tensor([0, 8, 12]))[0]
    assert_close(out, torch.cat([eager(x)[0] for x in ids.split([8, 4], dim=1)], dim=1))


@pytest.mark.parametrize(
    ("q_offsets", "k_offsets", "message"),
    [
        ([0, 9, 20], None, "must rise from 0 to 12"),
        ([0, 9, 4, 12], None, "must rise from 0 to 12"),
        ([0, 8, 12], [0, 4, 12], "cu_seq_lens_k must equal"),
        (None, [0, 4, 12], "must come with cu_seq_lens_q"),
    ],
)
def test_offsets_that_do_not_fit_are_refused(device, q_offsets, k_offsets, message):
    ours, _ = pair(DECODERS["llama"](), device)
    given = {"cu_seq_lens_q": q_offsets, "cu_seq_lens_k": k_offsets}
    given = {name: torch.tensor(x) for name, x in given.items() if x}
    with pytest.raises((ValueError, NotImplementedError), match=message):
        ours(batch(device)["input_ids"][:1], **given)


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("gpt_neo", "does not use"),
        ("bloom", "does not use"),
        ("sam", "in part: SamVisionAttention"),
    ],
)
def test_a_model_with_attention_of_its_own_runs_and_says_so_once(name, finding):
    eager, config, inputs = tiny_model(name)
    with pytest.warns(UserWarning, match=f"{type(eager).__name__} .*{finding}") as caught:
        ours = build(type(eager), config, "attentiongrid")
    assert len(caught) == 1
    assert_close(ours(**inputs)[0], eager(**inputs)[0])


def test_a_switched_model_is_silent_and_can_be_copied_saved_and_switched_back(device, tmp_path):
    _, eager = pair(hf.LlamaConfig(**GROUPED), device)
    model, inputs = copy.deepcopy(eager), batch(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "attentiongrid")
        model.set_attn_implementation("attentiongrid")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="attentiongrid").to(device)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert_same_outputs(each, eager, inputs)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs, pattern=1).logits, eager(**inputs).logits)


def test_selected_blocks_keep_the_result_of_eager():
    eager, config, _ = tiny_model("minimax_m3_vl_text")
    is_renamed = "minimax_m3_sparse" not in inspect.getsource(inspect.getmodule(eager))
    kind = "indexed_attention" if is_renamed else "minimax_m3_sparse"
    config.index_n_heads = config.num_key_value_heads
    config.layer_types = [kind] * config.num_hidden_layers
    with pytest.warns(UserWarning, match="does not use our kernels"):
        ours = build(type(eager), config, "attentiongrid")
    assert_same_outputs(ours, build(type(eager), config, "eager"), batch("cpu"))
