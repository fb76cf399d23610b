"""What a layer of a transformers model sees is what its model asked for."""

import copy

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from AttentionGrid.integrations.transformers.attention import attention_forward
from AttentionGrid.integrations.transformers.masks import create_mask
from tiny_models import build, tiny_model
from transformers_support import (
    CACHE,
    DECODERS,
    GROUPED,
    SIZES,
    assert_close,
    assert_same_outputs,
    batch,
    pair,
)


def llama4():
    return hf.Llama4TextConfig(
        **GROUPED,
        attention_chunk_size=6,
        intermediate_size_mlp=32,
        num_local_experts=2,
        no_rope_layers=[1, 0],
    )


def packed(lengths, device):
    ids = torch.randint(2, 50, (1, sum(lengths)), device=device)
    return ids, torch.cat([torch.arange(n, device=device) for n in lengths])[None]


def each_alone(model, ids, lengths):
    return torch.cat([model(x)[0] for x in ids.split(lengths, dim=1)], dim=1)


def test_a_layer_that_does_not_say_whether_it_is_causal(device):
    ours, eager = pair(hf.SplinterConfig(**SIZES), device, hf.AutoModel)
    assert_same_outputs(ours, eager, {"input_ids": batch(device)["input_ids"][:1]})


def test_the_mask_overrides_what_the_layer_says(device):
    ours, eager = pair(hf.LlamaConfig(**GROUPED), device, hf.AutoModel)
    ours.config.is_causal = eager.config.is_causal = False
    x = torch.randn(1, 7, 32, device=device)
    mask = masking_utils.create_bidirectional_mask(ours.config, x, None)
    rotation = ours.rotary_emb(x, torch.arange(7, device=device)[None])
    expected = eager.layers[0].self_attn(x, rotation, None)[0]
    assert_close(ours.layers[0].self_attn(x, rotation, mask)[0], expected)


def test_mllama_sees_its_whole_image(device):
    config = hf.MllamaTextConfig(**GROUPED, cross_attention_layers=[1])
    models = [build(hf.MllamaTextModel, config, x).to(device) for x in ("attentiongrid", "eager")]
    text, image = torch.randn(2, 3, 12, 32, device=device)
    assert_close(*(x.layers[1].cross_attn(text, image)[0] for x in models))


def test_a_sliding_layer_without_a_mask_sees_its_band(device):
    ours, eager = pair(DECODERS["mistral: window"](), device, hf.AutoModel)
    x, tokens = torch.randn(1, 9, 32, device=device), torch.arange(9, device=device)
    rotation = ours.rotary_emb(x, tokens[None])
    distance = tokens[:, None] - tokens
    band = torch.where((distance >= 0) & (distance < 5), 0, -torch.inf)
    expected = eager.layers[0].self_attn(x, rotation, band)[0]
    assert_close(ours.layers[0].self_attn(x, rotation, None)[0], expected)


def test_one_query_without_a_mask_comes_after_the_keys():
    v = torch.arange(9.0).view(1, 1, 9, 1)
    for window, mean in ((None, 4), (5, 6)):
        out, _ = attention_forward(
            None, v[:, :, :1], v, v, None, is_causal=True, sliding_window=window
        )
        assert out.item() == pytest.approx(mean)


def test_causal_queries_without_a_mask_or_a_place_are_refused():
    q, k = torch.randn(1, 1, 5, 8), torch.randn(1, 1, 9, 8)
    with pytest.raises(ValueError, match="needs a mask to place 5 queries among 9 keys"):
        attention_forward(None, q, k, k, None, is_causal=True)


@pytest.mark.parametrize(
    "config", [llama4, DECODERS["llama"], DECODERS["gpt2"]], ids=["llama4", "llama", "gpt2"]
)
@pytest.mark.parametrize("way", ["no cache", "cache", "static cache", "mask of ones", "offsets"])
@pytest.mark.parametrize("lengths", [[9, 8], [5, 1, 1, 7]], ids=str)
def test_packed_documents_give_what_they_give_alone(device, config, way, lengths):
    ours, eager = pair(config(), device)
    ids, positions = packed(lengths, device)
    extra = {
        "no cache": {"use_cache": False},
        "cache": {},
        "static cache": {CACHE: hf.StaticCache(ours.config, 20)},
        "mask of ones": {"attention_mask": torch.ones_like(ids), "use_cache": False},
        "offsets": {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0)},
    }[way]
    with torch.no_grad():
        logits = ours(ids, position_ids=positions, **extra).logits
        assert_close(logits, each_alone(eager, ids, lengths))


def test_seq_idx_alone_marks_documents(device):
    ours, eager = pair(DECODERS["llama"](), device)
    ids, positions = packed([9, 8], device)
    logits = ours(ids, seq_idx=(positions == 0).cumsum(1)).logits
    assert_close(logits, each_alone(eager, ids, [9, 8]))


def test_packed_documents_are_found_under_compile(device):
    ours, eager = pair(DECODERS["mistral: window"](), device)
    ids, positions = packed([7, 6], device)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    logits = compiled(ids, torch.ones_like(ids), positions, use_cache=False).logits
    assert_close(logits, each_alone(eager, ids, [7, 6]))


@pytest.mark.parametrize(
    ("positions", "padding"),
    [
        ([0, 0, 1, 1, 2, 2], 0),
        ([0, 1, 2, 7, 8, 9], 0),
        ([1, 1, 0, 1, 2, 3], 2),
        ([0, 0, 0, 1, 2, 3], 2),
    ],
    ids=["shared", "gap", "padded with 1", "padded with 0"],
)
def test_other_positions_start_no_document(device, positions, padding):
    inputs = {"input_ids": torch.randint(2, 50, (1, 6)), "position_ids": torch.tensor([positions])}
    inputs["attention_mask"] = (torch.arange(6) >= padding).long()[None]
    inputs = {name: x.to(device) for name, x in inputs.items()}
    assert_same_outputs(*pair(DECODERS["llama"](), device), inputs)


@pytest.mark.filterwarnings("ignore:attentiongrid")
@pytest.mark.parametrize("name", ["doge", "mpnet", "bloom"])
@pytest.mark.parametrize("implementation", ["attentiongrid", "attentiongrid_dense"])
def test_a_model_that_reads_its_mask(device, name, implementation):
    eager, config, _ = tiny_model(name)
    ours = build(type(eager), config, implementation)
    assert_same_outputs(ours.to(device), eager.to(device), batch(device))


READINGS = {
    "slice": lambda mask: mask[:, :, 1:, :4],
    "add": lambda mask: torch.ones(5) + mask,
    "scale": lambda mask: 0.5 * mask,
    "compare": lambda mask: mask == 0,
    "join": lambda mask: torch.cat([mask, torch.zeros(2, 1, 5, 3)], dim=-1),
    "pad": lambda mask: torch.nn.functional.pad(mask, (1, 0)),
    "convert": lambda mask: mask.to(torch.float64),
    "method": lambda mask: copy.copy(mask).expand(-1, 3, -1, -1),
}


@pytest.mark.parametrize("reading", READINGS)
def test_a_compact_mask_reads_as_the_eager_one(reading):
    arguments = {"attention_mask": torch.arange(5) >= torch.tensor([[0], [2]])}
    expected = READINGS[reading](masking_utils.eager_mask(2, 5, 5, **arguments))
    assert torch.equal(READINGS[reading](create_mask(2, 5, 5, **arguments)), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_model_writes_into_its_mask_counts(mode):
    with mode():
        mask, v = create_mask(1, 4, 4), torch.arange(4.0).view(1, 1, 4, 1)
        mask[..., 2:, 0] = -torch.inf
        assert attention_forward(None, 0 * v, v, v, mask)[0].flatten().tolist() == [0, 0.5, 1.5, 2]


@pytest.mark.parametrize("name", ["llama", "mistral: window", "gpt2"])
def test_a_mask_that_nobody_reads_is_never_built(device, name, monkeypatch):
    ours, _ = pair(DECODERS[name](), device)
    monkeypatch.setattr(masking_utils, "sdpa_mask", None)
    assert ours.generate(**batch(device), max_new_tokens=2).shape == (3, 14)
