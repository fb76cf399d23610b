"""Small transformers models in pairs, one on our kernels and one on `eager`."""

import copy
import inspect

import pytest
import torch
import transformers as hf

import AttentionGrid

AttentionGrid.integrations.transformers.register()
AttentionGrid.integrations.transformers.register("attentiongrid_dense", compact_masks=False)

# Both were renamed between transformers 5.17 and 5.27.
_IS_RENAMED = "cache" in inspect.signature(hf.LlamaModel.forward).parameters
CACHE = "cache" if _IS_RENAMED else "past_key_values"


def enable_checkpointing(model):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()


SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GENERATING = {"output_logits": True, "return_dict_in_generate": True}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "gpt2": lambda: hf.GPT2Config(**SIZES),
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "mistral: window": lambda: hf.MistralConfig(**GROUPED, sliding_window=5),
    "gemma2: softcap": lambda: hf.Gemma2Config(
        **GROUPED, sliding_window=5, attn_logit_softcapping=0.5, query_pre_attn_scalar=4
    ),
    "gpt_oss: sinks": lambda: hf.GptOssConfig(
        **GROUPED, sliding_window=5, num_local_experts=2, num_experts_per_tok=1
    ),
}
each_decoder = pytest.mark.parametrize("name", DECODERS)


def pair(config, device, kind=hf.AutoModelForCausalLM, implementation="attentiongrid"):
    eager = kind.from_config(copy.deepcopy(config), attn_implementation="eager")
    ours = kind.from_config(config, attn_implementation=implementation)
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def swapped_pair(config, kind=hf.AutoModelForCausalLM, **settings):
    eager = kind.from_config(config, attn_implementation="eager").eval()
    return AttentionGrid.swap_attention(copy.deepcopy(eager), **settings), eager


def batch(device, side="left"):
    mask = (torch.arange(12) >= torch.tensor([[0], [4], [9]])).long()
    return {
        "input_ids": torch.randint(2, 50, (3, 12)).to(device),
        "attention_mask": (mask if side == "left" else mask.flip(1)).to(device),
    }


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


def assert_same_outputs(ours, eager, inputs):
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real])
