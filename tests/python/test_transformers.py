"""Tiny random models give the same results on our kernels as on the eager implementation."""

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from AttentionGrid.integrations.transformers.attention import attention_forward
from AttentionGrid.integrations.transformers.masks import create_mask
from transformers_support import (
    CACHE,
    DECODERS,
    GROUPED,
    SIZES,
    assert_close,
    assert_same_outputs,
    batch,
    each_decoder,
    enable_checkpointing,
    pair,
)


@each_decoder
@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_gradients(device, name, side):
    inputs = batch(device, side)

    def run(model):
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    assert_close(*map(run, pair(DECODERS[name](), device)))


@each_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_generation(device, name, cache, padded):
    inputs = batch(device)
    if not padded:
        inputs["attention_mask"].fill_(1)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    ours, eager = pair(DECODERS[name](), device)
    assert_close(*(model.generate(**inputs, **options).logits for model in (ours, eager)))


@pytest.mark.parametrize("name", ["llama", "mistral: window"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_prompt_fed_in_pieces(device, name, static):
    ours, eager = pair(DECODERS[name](), device)
    ids = batch(device)["input_ids"]
    cache = hf.StaticCache(ours.config, 20) if static else hf.DynamicCache(config=ours.config)
    with torch.no_grad():
        pieces = [ours(x, **{CACHE: cache}).logits for x in ids.split([3, 1, 5, 3], dim=1)]
        assert_close(torch.cat(pieces, dim=1), eager(ids).logits)


@pytest.mark.parametrize("name", ["llama", "mistral: window"])
@pytest.mark.parametrize("offsets", [False, True], ids=["positions", "offsets"])
def test_packed_sequences(device, name, offsets):
    ours, eager = pair(DECODERS[name](), device)
    ids = batch(device)["input_ids"][:1]
    positions = torch.cat([torch.arange(8), torch.arange(4)])[None].to(device)
    extra = {"cu_seq_lens_q": torch.tensor([0, 8, 12])} if offsets else {"use_cache": False}
    alone = [eager(x).logits for x in ids.split([8, 4], dim=1)]
    assert_close(ours(ids, position_ids=positions, **extra).logits, torch.cat(alone, dim=1))


@pytest.mark.parametrize(
    "config",
    [
        lambda: hf.BertConfig(**SIZES),
        lambda: hf.ModernBertConfig(**SIZES, local_attention=6, cls_token_id=1, sep_token_id=2),
    ],
    ids=["bert", "modernbert: two-sided window"],
)
def test_encoders(device, config):
    ours, eager = pair(config(), device, hf.AutoModel)
    inputs = batch(device, "right")
    assert_same_outputs(ours, eager, inputs)
    assert_same_outputs(ours, eager, {"input_ids": inputs["input_ids"]})


def test_position_bias_and_cross_attention(device):
    config = hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    inputs = batch(device, "right")
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
    ours, eager = pair(config, device, hf.AutoModelForSeq2SeqLM)
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


def test_a_mask_of_the_users_own(device):
    ours, eager = pair(DECODERS["llama"](), device)
    ids = batch(device)["input_ids"]
    visible = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo().min).to(device)
    for mask in (visible.to(device), additive):
        assert_close(ours(ids, attention_mask=mask)[0], eager(ids, attention_mask=additive)[0])


@pytest.mark.parametrize(
    "function",
    [masking_utils.causal_mask_function, masking_utils.sliding_window_causal_mask_function(9)],
    ids=["causal", "window"],
)
def test_common_masks_take_linear_memory(function):
    padding = torch.arange(10**6)[None] > 5
    mask = create_mask(1, 10**6, 10**6, mask_function=function, attention_mask=padding)
    assert [x.shape for x in mask.request.options["pattern"].tensors] == [padding.shape]


IMAGES = torch.tensor(
    [[-1, 0, 0, -1, -1, 1, 1, 1, -1, -1, 2], [0, 0, 0, 0, -1, -1, 1, 1, 1, 1, -1]]
)
MASK_FUNCTIONS = {
    "chunks": masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 1])),
    "images": masking_utils.or_masks(
        masking_utils.sliding_window_causal_mask_function(3),
        masking_utils.blockwise_overlay(IMAGES),
    ),
    "unknown": masking_utils.or_masks(
        masking_utils.causal_mask_function, lambda b, h, i, j: (i + j) % 3 == 0
    ),
}


@pytest.mark.parametrize("name", MASK_FUNCTIONS)
@pytest.mark.parametrize(("q_offset", "kv_offset"), [(4, 0), (6, 2), (1, 0)])
def test_other_mask_functions_are_honoured(name, q_offset, kv_offset):
    arguments = (2, 5, 9, q_offset, kv_offset, MASK_FUNCTIONS[name])
    mask, q, k = create_mask(*arguments), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 9, 8)
    dense = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, dense)
    assert_close(attention_forward(None, q, k, k, mask)[0], expected.transpose(1, 2))
    is_compact = all(x.ndim == 2 for x in mask.request.options["pattern"].tensors)
    assert is_compact == (name == "chunks" or (name == "images" and q_offset > 1))


@pytest.mark.parametrize("name", ["mistral: window", "gpt_oss: sinks"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
def test_training_on_packed_rows(device, name, checkpointing):
    ids = batch(device)["input_ids"][:2]
    lengths = [[7, 1, 4], [3, 9]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ours, eager = (model.train() for model in pair(DECODERS[name](), device))
    if checkpointing:
        enable_checkpointing(ours)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 7, 8, 12, 15, 24])} if "oss" in name else {}
    shape = (1, 24) if offsets else (2, 12)
    inputs = {"input_ids": ids.reshape(shape), "position_ids": positions.view(shape).to(device)}
    packed = ours(**inputs, **offsets, use_cache=False).logits.flatten(0, 1)
    alone = torch.cat([eager(x[None]).logits[0] for x in ids.flatten().split([7, 1, 4, 3, 9])])
    assert_close(packed, alone)
    assert_close(
        torch.autograd.grad(packed.square().mean(), list(ours.parameters())),
        torch.autograd.grad(alone.square().mean(), list(eager.parameters())),
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cross_attention_trains_and_generates(device, cache):
    layers = {
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    config = hf.BartConfig(vocab_size=50, d_model=32, init_std=0.3, **layers, **heads)
    inputs = batch(device, "right")
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True}

    def run(model):
        loss = model(**inputs, labels=inputs["input_ids"][:, :7].contiguous()).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return loss, gradients, model.generate(**inputs, **options).logits

    assert_close(*map(run, pair(config, device, hf.AutoModelForSeq2SeqLM)))


def test_dropout_acts_in_training_only(device):
    model, _ = pair(hf.LlamaConfig(**GROUPED, attention_dropout=0.5), device)
    ids = batch(device)["input_ids"]
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


def test_a_model_compiles_whole(device):
    ours, eager = pair(DECODERS["gemma2: softcap"](), device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_outputs(compiled, eager, batch(device) | {"use_cache": False})


def test_decoding_compiles_whole_with_a_static_cache(device):
    ours, eager = pair(DECODERS["mistral: window"](), device)
    compiling = hf.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= batch(device)
    logits = ours.generate(
        **options, cache_implementation="static", compile_config=compiling
    ).logits
    assert_close(logits, eager.generate(**options).logits)
