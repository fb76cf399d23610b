"""A tiny random model of each latent, top-k and linear family, beside a swapped copy of it."""

import copy
from functools import cache

import pytest
import torch
import transformers as hf

import AttentionGrid as ag
import tiny_models
from transformers_support import CACHE

# For the families whose defaults `tiny_models` cannot shrink, or shrinks to no layer of the kind.
_SMALL = {
    **{"vocab_size": 160, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 16},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_experts_per_tok": 2},
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "num_hidden_layers": 3}
_QWEN4 = {
    **{"layer_types": ["linear_attention", "indexed_attention"], "num_key_value_heads": 2},
    **{"linear_key_head_dim": 8, "linear_num_key_heads": 2, "hc_lowrank": 4, "head_dim": 8},
    **{"linear_value_head_dim": 6, "linear_num_value_heads": 4, "indexer_compress_ratio": 2},
    **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4},
}
_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 8}
_SETTINGS = {
    "bailing_hybrid": {
        **(_HYBRID | _LATENT),
        **{"num_experts": 4, "num_expert_group": 1, "topk_group": 1, "linear_head_dim": 8},
        **{"linear_num_heads": 4, "num_nextn_predict_layers": 0, "head_dim": 4},
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1], "mamba_chunk_size": 8},
    "dots3_note_text": {
        **_LATENT,
        **{"layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 5},
        **{"per_layer_config": {1: {"kv_lora_rank": 10}}, "q_lora_rank": 8, "n_routed_experts": 4},
        "head_dim": 12,
        **{"index_topk": 6, "index_head_dim": 8, "shared_experts_intermediate_size": 8},
    },
    "granitemoehybrid": _HYBRID | _MAMBA | {"time_step_limit": (0.1, 0.9), "mamba_chunk_size": 8},
    "kolibri1_1": {
        **{"layer_types": ["sliding_attention", "indexed_attention"], "sliding_window": 5},
        **{"index_layers": [1], "kv_source_layers": [0, 1], "head_dim": 16, "index_topk": 3},
        **{"num_sink_tokens": 1, "num_local_tokens": 2, "index_num_heads": 1},
        **{"num_local_experts": 4, "mlp_only_layers": [0], "mlp_only_intermediate_size": 8},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_experts": 4},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "qwen4_text": _QWEN4,
    "qwen4_exp_text": _QWEN4 | _EXPERTS,
    "qwen4_moe_text": _QWEN4 | _EXPERTS,
    "zamba": _ZAMBA | {"mamba_dt_rank": 4, "use_mamba_kernels": False},
    "zamba2": _ZAMBA | {"n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 8},
}
_MODEL_TYPES = {name.removesuffix("_text"): name for name in (*_SETTINGS, "inkling_text")}


def each_family(families, *sample):
    """All but the sample are slow."""
    marked = [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in sample)) for x in sorted(families)
    ]
    return pytest.mark.parametrize("family", marked)


@cache
def _eager(family):
    name = _MODEL_TYPES.get(family, family)
    if name in _SETTINGS:
        config = hf.CONFIG_MAPPING[name](**_SMALL | _SETTINGS[name])
    else:
        config = copy.deepcopy(tiny_models.tiny_model(name)[1])
    text = config.get_text_config()
    if hasattr(text, "index_n_heads"):
        # With a few heads, relu gives many keys a score of 0, and `topk` breaks ties as it likes.
        text.index_n_heads = 32
    for key in text.to_dict():
        if "dropout" in key and isinstance(getattr(text, key), float):
            setattr(text, key, 0.0)
    return tiny_models.build(tiny_models.model_class(name), config, "eager")


def pair(family):
    """The swapped model, and the same under `eager` and its own PyTorch code."""
    eager = copy.deepcopy(_eager(family))
    return ag.swap_attention(copy.deepcopy(eager)), eager


def padded_batch(side="left"):
    mask = (torch.arange(14) >= torch.tensor([[0], [5]])).long()
    mask = mask if side == "left" else mask.flip(1)
    return {"input_ids": torch.randint(10, 90, (2, 14)), "attention_mask": mask}


def assert_near(ours, expected, name="logits", floor=0.0):
    error, size = (ours - expected).abs().max().item(), expected.abs().max().item()
    assert error <= 1e-3 * max(size, floor), f"{name}: off by {error:.1e} of {size:.1e}"


def assert_same_training(ours, eager, sides=("left", "right")):
    """Logits and gradients, with padding on either side. Returns the report of our calls."""
    with ag.report() as report:
        for side in sides:
            inputs, results = padded_batch(side), []
            real = inputs["attention_mask"].bool()
            for model in (ours, eager):
                model.train().zero_grad()
                logits = model(**inputs, use_cache=False).logits[real]
                logits.sin().sum().backward()
                results.append(logits)
            assert_near(*results)
            expected = {name: x.grad for name, x in eager.named_parameters() if x.grad is not None}
            floor = 1e-3 * max(x.abs().max().item() for x in expected.values())
            for name, grad in expected.items():
                assert_near(ours.get_parameter(name).grad, grad, name, floor)
    return report


def assert_same_generation(ours, eager, **options):
    """Tokens and their logits, with padding. Returns the report of our calls."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= padded_batch() | {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    expected = eager.eval().generate(**options)
    with ag.report() as report:
        result = ours.eval().generate(**options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_near(torch.stack(result.logits), torch.stack(expected.logits))
    return report


@torch.no_grad()
def assert_same_pieces(ours, eager):
    """A prompt that is read in pieces, of which the later ones continue a cache."""
    ids, results = torch.randint(10, 90, (2, 20)), []
    for model in (ours.eval(), eager.eval()):
        past, logits = None, []
        for piece in ids.split([2, 12, 1, 2, 3], 1):
            out = model(piece, use_cache=True, **{CACHE: past})
            past = getattr(out, CACHE)
            logits.append(out.logits)
        results.append(torch.cat(logits, 1))
    assert_near(*results)
