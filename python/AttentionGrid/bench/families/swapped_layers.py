"""One whole decoder layer of a transformers model with random weights, swapped and as it comes.

Youtu's latent layer decodes a token. The linear layer of Qwen3.5-0.8B reads a prompt, or trains.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

import AttentionGrid as ag

from ..case import FP32, Case, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..workload import Step, check, step
from . import Family


def _trial(config: Any, build: Callable[[Any], Step], tokens: int, train: bool = False) -> Trial:
    """The error is the distance from the model's own result. The work is that of its weights."""
    from transformers import AutoModel

    own = AutoModel.from_config(config, dtype=FP32, attn_implementation="sdpa").train(train)
    ours, peer = build(ag.swap_attention(copy.deepcopy(own))), build(own)
    flops = (6 if train else 2) * tokens * sum(x.numel() for x in own.layers.parameters())
    return Trial(ours, [Peer("transformers", lambda: peer)], check(peer), flops)


def youtu(case: Case) -> Trial:
    from transformers import YoutuConfig

    config = YoutuConfig(num_hidden_layers=1, vocab_size=2, bos_token_id=0, eos_token_id=1)
    token = torch.randn(1, 1, config.hidden_size)
    widths = (config.kv_lora_rank, config.qk_rope_head_dim)
    earlier = [torch.randn(1, 1, case.shape.length - 2, width) for width in widths]

    @torch.no_grad()
    def build(model: Any) -> Step:
        past = model(inputs_embeds=token, use_cache=True).cache  # The kind that `generate` uses.
        past.update(*earlier, 0)

        @torch.no_grad()
        def decode() -> tuple[Tensor]:
            out = model(inputs_embeds=token, cache=past).last_hidden_state
            past.crop(-1)
            return (out,)

        return decode

    return _trial(config, build, 1)


def qwen(case: Case) -> Trial:
    from transformers import Qwen3_5TextConfig

    config = Qwen3_5TextConfig(
        vocab_size=2,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        linear_num_key_heads=case.shape.heads,
        linear_num_value_heads=case.shape.heads,
    )
    x, dout = torch.randn(2, 1, case.shape.length, config.hidden_size)

    def build(model: Any) -> Step:
        layer = model.layers[0].requires_grad_(case.train)
        form = partial(layer, position_embeddings=None)
        return step(form, [x], dout if case.train else None, list(layer.parameters()))

    return _trial(config, build, case.shape.length, case.train)


def rows(device: str, rng: Random) -> Iterator[Case]:
    if device == "cpu":
        yield Case("youtu-layer", youtu, FP32, Shape(1, 16, 4096, 192, queries=1))
        yield from Case("qwen3.5-layer", qwen, FP32, Shape(1, 16, 2048, 128)).both()


def draw(sampler: CaseSampler) -> Case:
    if sampler.case.mechanism == "youtu-layer":
        return replace(sampler.case, shape=Shape(1, 16, sampler.length(3, 1024), 192, queries=1))
    return replace(sampler.case, shape=Shape(1, 16, sampler.size(1, 128), 128))


SWEPT = [
    Swept("youtu-layer", youtu, draw, ["transformers"], 0.2, train_share=0, dtypes=["fp32"]),
    Swept("qwen3.5-layer", qwen, draw, ["transformers"], 0.3, dtypes=["fp32"]),
]
FAMILIES = [Family("swapped-layers", rows, SWEPT)]
