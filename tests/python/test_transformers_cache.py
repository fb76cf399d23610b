"""A swapped model generates from a cache that appends in place, with the results of `eager`."""

import copy

import pytest
import torch
import transformers as hf

from AttentionGrid import dequantize_kv, patterns, quantize_kv, reference, swap_attention
from AttentionGrid.integrations.transformers.cache_layers import InPlaceLayer
from transformers_support import (
    CACHE,
    DECODERS,
    GENERATING,
    GROUPED,
    assert_close,
    batch,
    each_decoder,
    swapped_pair,
)


def is_in_place(cache):
    return all(isinstance(x, InPlaceLayer) for x in cache.layers)


@each_decoder
@pytest.mark.parametrize("beams", [1, 3])
def test_generation(name, beams):
    inputs = batch("cpu") | GENERATING | {"max_new_tokens": 40, "num_beams": beams}
    ours, eager = (model.generate(**inputs) for model in swapped_pair(DECODERS[name]()))
    assert is_in_place(ours[CACHE])
    assert not is_in_place(eager[CACHE])
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("name", ["llama", "gemma2: softcap"])
@pytest.mark.parametrize("drafts", ["assistant", "prompt"])
@pytest.mark.parametrize("pattern", [None, patterns.window(6) | patterns.prefix(2)], ids=str)
def test_assisted_generation(name, drafts, pattern):
    model, _ = swapped_pair(DECODERS[name](), pattern=pattern)
    assistant, _ = swapped_pair(DECODERS[name](), pattern=pattern)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    options = {"assistant_model": assistant, "prompt_lookup_num_tokens": 3}
    options.pop("prompt_lookup_num_tokens" if drafts == "assistant" else "assistant_model")
    inputs = {"input_ids": torch.randint(2, 50, (1, 30)), "max_new_tokens": 20} | GENERATING
    assisted, plain = model.generate(**inputs, **options), model.generate(**inputs)
    assert is_in_place(assisted[CACHE])
    assert torch.equal(assisted.sequences, plain.sequences)
    assert_close(assisted.logits, plain.logits)


def test_an_encoder_decoder_searches_beams():
    config = hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    inputs = batch("cpu", "right") | GENERATING | {"max_new_tokens": 6, "num_beams": 2}
    models = swapped_pair(config, hf.AutoModelForSeq2SeqLM)
    ours, eager = (model.generate(**inputs, decoder_start_token_id=0) for model in models)
    assert is_in_place(ours[CACHE].self_attention_cache)
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("choice", ["dynamic", "static", "passed"])
def test_a_cache_that_the_user_chose_is_left_alone(choice):
    model, _ = swapped_pair(DECODERS["llama"]())
    options = {"cache_implementation": choice, "disable_compile": True}
    options = {CACHE: hf.DynamicCache(config=model.config)} if choice == "passed" else options
    cache = model.generate(**batch("cpu"), **options, **GENERATING, max_new_tokens=2)[CACHE]
    assert {type(x) for x in cache.layers} <= {hf.DynamicLayer, hf.StaticLayer}


@torch.no_grad()
def test_steps_seldom_move_the_storage():
    model, _ = swapped_pair(DECODERS["llama"]())
    ids = torch.randint(2, 50, (1, 64))
    cache, places = model(ids[:, :20])[CACHE], set()
    for token in ids[:, 20:].split(1, dim=1):
        model(token, **{CACHE: cache})
        places.add(cache.layers[0].keys.data_ptr())
    assert len(places) <= 2


@pytest.mark.parametrize("name", ["llama", "mistral: window"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_operations_matches_the_dynamic_cache(name, seed):
    models = swapped_pair(DECODERS[name]())
    generator = torch.Generator().manual_seed(seed)

    def number(most):
        return int(torch.randint(most, (), generator=generator))

    def step(count):
        ids = torch.randint(2, 50, (rows, count), generator=generator)
        with (torch.no_grad, torch.inference_mode, torch.no_grad)[number(3)]():
            outputs = [x(ids, **{CACHE: y}) for x, y in zip(models, caches, strict=True)]
        assert_close(outputs[0].logits, outputs[1].logits)
        return [x[CACHE] for x in outputs]

    rows, caches = 2, [None, None]
    caches = step(3)
    for _ in range(20):
        action, indices, count = number(5), torch.tensor([number(rows), number(rows)]), number(30)
        for cache in caches:
            cache.activate_past_recording()
            if action == 0:
                cache.reorder_cache(indices)
            elif action == 1:
                cache.batch_repeat_interleave(2)
                cache.batch_select_indices(indices + 1)
            elif action == 2:
                for layer in cache.layers:
                    layer.values = layer.values.flip(0)
        caches = copy.deepcopy(caches) if action == 3 else caches
        step(count + 3)
        removed = number(3)
        for cache in caches:
            cache.crop(-removed)
        assert caches[0].get_seq_length() == caches[1].get_seq_length()
    for cache in caches:
        cache.reset()
    rows = 3
    step(4)


def test_gradients_flow_through_the_cache():
    ids = batch("cpu")["input_ids"]

    def run(model):
        first = model(ids[:, :5])
        second = model(ids[:, 5:9], **{CACHE: first[CACHE]})
        with torch.no_grad():
            model(ids[:, 9:], **{CACHE: second[CACHE]})
        loss = first.logits.square().mean() + second.logits.square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_close(*map(run, swapped_pair(DECODERS["llama"]())))


@torch.no_grad()
def test_forgotten_tokens_cannot_be_cropped_back():
    model, _ = swapped_pair(DECODERS["mistral: window"]())
    cache = model(torch.randint(2, 50, (1, 70)))[CACHE]
    with pytest.raises(RuntimeError, match="earlier ones are forgotten"):
        cache.crop(-10)
    assert cache.get_seq_length() == 70


@torch.no_grad()
def test_a_compiled_model_takes_the_cache():
    ours, eager = swapped_pair(DECODERS["llama"]())
    ids = batch("cpu")["input_ids"]
    cache = ours(ids[:, :9])[CACHE]
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    pieces = [
        model(x, **{CACHE: cache}).logits
        for model, x in ((compiled, ids[:, 9:10]), (ours, ids[:, 10:]))
    ]
    assert_close(torch.cat(pieces, dim=1), eager(ids).logits[:, 9:])


def test_a_latent_and_its_rotary_key_lie_side_by_side():
    layer = InPlaceLayer(hf.DynamicLayer(), None, None)
    whole = torch.randn(2, 1, 9, 12)
    with torch.no_grad():
        for piece in whole.split(4, dim=2):
            latent, rotary = layer.update(*piece.split(8, dim=3))
    assert torch.equal(latent.as_strided(whole.shape, latent.stride()), whole)
    assert torch.equal(rotary, whole[..., 8:])


@pytest.mark.parametrize("name", ["llama", "gpt_oss: sinks"])
@pytest.mark.parametrize("pattern", [None, patterns.window(6) | patterns.prefix(2)], ids=str)
@torch.no_grad()
def test_an_int8_cache_gives_the_results_of_rounded_keys_and_values(name, pattern):
    config = DECODERS[name]()
    config.num_hidden_layers, config.max_position_embeddings = 1, 24  # So that both round alike.
    model, _ = swapped_pair(config, pattern=pattern, kv_dtype=torch.int8)
    exact = swap_attention(copy.deepcopy(model), pattern=pattern)
    ids, wide = torch.randint(2, 50, (2, 70)), hf.DynamicCache(config=config)
    first = model(ids[:, :20])
    assert_close(first.logits, exact(ids[:, :20]).logits)
    assert first[CACHE].layers[0].keys.dtype is torch.int8

    update = wide.update
    wide.update = lambda k, v, *args, **kw: update(*dequantize_kv(*quantize_kv(k, v)), *args, **kw)
    exact(ids[:, :20], **{CACHE: wide})
    for piece in ids[:, 20:].split([1, 40, 1, 8], dim=1):
        ours = model(piece, **{CACHE: first[CACHE]}).logits
        assert reference.relative_error(ours, exact(piece, **{CACHE: wide}).logits) < 2e-3


def test_an_int8_cache_serves_beams_weights_and_gradients():
    model, eager = swapped_pair(DECODERS["llama"](), kv_dtype=torch.int8)
    inputs = batch("cpu") | GENERATING | {"max_new_tokens": 2, "num_beams": 2}
    ours, exact = (x.generate(**inputs, output_attentions=True) for x in (model, eager))
    assert 0 < reference.relative_error(ours.logits[1], exact.logits[1]) < 0.05
    assert 0 < reference.relative_error(ours.attentions[1][0], exact.attentions[1][0]) < 0.05

    def gradient(model):
        with torch.no_grad():
            cache = model(inputs["input_ids"])[CACHE]
        loss = model(inputs["input_ids"], **{CACHE: cache}).logits.square().mean()
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)[0]

    assert reference.relative_error(gradient(model), gradient(eager)) < 0.05


@pytest.mark.parametrize(
    ("config", "kv_dtype", "message"),
    [
        (DECODERS["llama"], torch.float16, "expected torch.int8 or None"),
        (lambda: hf.LlamaConfig(**GROUPED | {"head_dim": 12}), torch.int8, "multiple of 8"),
        (lambda: hf.DiffLlamaConfig(**GROUPED), torch.int8, "computes with what the cache holds"),
    ],
    ids=["dtype", "width", "reads its values"],
)
def test_a_kv_dtype_that_cannot_apply_is_refused(config, kv_dtype, message):
    with pytest.raises(ValueError, match=message):
        swapped_pair(config(), kv_dtype=kv_dtype)
