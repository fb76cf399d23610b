"""Whole jobs and layers of other libraries' models, after `swap_attention` and as they come.

The configurations are the published ones, and the weights are random.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import AttentionGrid as ag
from AttentionGrid import reference

from ..case import FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..layer import layer_step
from ..sampler import CaseSampler, Swept
from ..workload import Step, Workload, check
from . import models

# A model, and what computes its result. In training, that also leaves the gradients.
Job = tuple[nn.Module, Callable[[Any], Tensor]]


def _bert(batch: int, length: int, layers: int = 12) -> Job:
    from transformers import BertConfig, BertForSequenceClassification

    ids, labels = torch.randint(1000, (batch, length)), torch.randint(2, (batch,))

    def compute(model: Any) -> Tensor:
        model.zero_grad()
        model(ids, labels=labels).loss.backward()
        return model.bert.encoder.layer[0].attention.self.value.weight.grad

    return BertForSequenceClassification(BertConfig(num_hidden_layers=layers)), compute


def encoder(length: int) -> Job:
    """Two layers of width 256, with PyTorch's default dropout."""
    x, dout = torch.randn(2, 2, length, 256)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)

    def compute(model: Any) -> Tensor:
        model.zero_grad()
        model(x).backward(dout)
        return model.layers[0].self_attn.in_proj_weight.grad

    return nn.TransformerEncoder(layer, 2), compute


def _minilm(batch: int, length: int, layers: int = 6) -> Job:
    """The encoder of all-MiniLM-L6-v2, on lengths that rise by a constant factor."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=layers)
    lengths = length * torch.logspace(-4, 0, batch, base=2)
    ids, mask = torch.randint(1000, (batch, length)), torch.arange(length) < lengths[:, None]
    return BertModel(config), lambda model: model(ids, mask.long())[0][mask]


def _whisper(tokens: int, layers: int = 6) -> Job:
    """Whisper-base encodes 30 seconds, and decodes from its cache."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": layers, "attention_heads": 8, "ffn_dim": 2048}
    both = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()}
    audio, ids = torch.randn(1, 80, 3000), torch.randint(1000, (1, tokens))

    def compute(model: Any) -> Tensor:
        encoded, past = model.get_encoder()(audio), None
        for token in ids.split(1, dim=1):
            out = model(encoder_outputs=encoded, decoder_input_ids=token, cache=past)
            past = out[1]
        return out.logits

    return WhisperForConditionalGeneration(WhisperConfig(d_model=512, **both)), compute


def _vit(name: str, batch: int, layers: int = 12) -> Job:
    import timm

    # DINOv2's first layer scales are so small that they would hide any error.
    scales = {"init_values": 1.0} if "dinov2" in name else {}
    model = timm.create_model(name, depth=layers, num_classes=0, **scales)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"])
    return model, lambda model: model(images)


def _dit(side: int, layers: int) -> Job:
    """One denoising step of DiT-XL/2, with and without the class, as guidance needs."""
    from diffusers import DiTTransformer2DModel

    latents, step = torch.randn(2, 4, side // 8, side // 8), torch.tensor([500, 500])
    model = DiTTransformer2DModel(sample_size=side // 8, num_layers=layers, out_channels=8)
    return model, lambda model: model(latents, step, torch.tensor([1, 1000])).sample


def trial(case: Case, build: Callable[[], Job]) -> Trial:
    theirs, compute = build()
    ours = ag.swap_attention(copy.deepcopy(theirs))
    compute = torch.set_grad_enabled(case.train)(compute)
    with ag.report() as ran:  # Without dropout, whose numbers differ.
        error = reference.relative_error(compute(ours.eval()), compute(theirs.eval()))
    if not ran.calls:
        raise RuntimeError(f"none of our kernels ran: {ran}")

    @cache
    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)

    def step(model: nn.Module) -> None:
        update = optimizer(model).step if case.train else lambda: None
        compute(model)
        update()

    peer = Peer("pytorch", lambda: partial(step, theirs), checked=False)
    return Trial(partial(step, ours), [peer], lambda _: error)


def decoder_layer(case: Case) -> Trial:
    """Youtu's latent layer decodes a token, and Qwen3.5-0.8B's linear one reads a prompt or trains.

    The error is the distance from the model's own result. The work is that of its weights.
    """
    from transformers import AutoModel, Qwen3_5TextConfig, YoutuConfig

    shape, common = case.shape, {"num_hidden_layers": 1, "vocab_size": 2}
    if shape.queries:
        config = YoutuConfig(bos_token_id=0, eos_token_id=1, **common)
        widths = (config.kv_lora_rank, config.qk_rope_head_dim)
        earlier = [[torch.randn(1, 1, shape.length - 1, width) for width in widths]]
    else:
        common |= {"hidden_size": 1024, "intermediate_size": 3584}
        common |= {"linear_num_key_heads": shape.heads, "linear_num_value_heads": shape.heads}
        config = Qwen3_5TextConfig(layer_types=["linear_attention"], **common)
    work = Workload.random(case, (1, shape.q[2], config.hidden_size))

    def build(model: Any) -> Step:
        if not shape.queries:
            return layer_step(model.layers[0], work, lambda f, x: f(x, position_embeddings=None))
        decode = models.decoding(model, torch.tensor([[1]]), None, earlier)
        return lambda: (decode(),)

    own = AutoModel.from_config(config, dtype=FP32, attn_implementation="sdpa").train(case.train)
    ours, peer = build(ag.swap_attention(copy.deepcopy(own))), build(own)
    flops = (6 if case.train else 2) * shape.q[2] * sum(x.numel() for x in own.layers.parameters())
    return Trial(ours, [Peer("transformers", lambda: peer)], check(peer), flops)


def row(label: str, build: Callable[..., Job], *sizes: Any) -> Case:
    case = Case("swap", trial, FP32, train=build in (_bert, encoder))
    return case.having(label, build=partial(build, *sizes))


def rows(seed: int) -> Cases:
    """On CUDA a swapped model stays with PyTorch."""
    yield row("bert-base fine-tuning B8 N128", _bert, 8, 128)
    yield row("bert-base fine-tuning B2 N512", _bert, 2, 512)
    yield row("minilm B32 N16-256", _minilm, 32, 256)
    yield row("whisper-base 30 s, 32 tokens", _whisper, 32)
    yield row("vit-b/16 B4 224 px", _vit, "vit_base_patch16_224", 4)
    yield row("vit-s/14 B1 518 px", _vit, "vit_small_patch14_dinov2", 1)
    yield row("dit-xl/2 B2 512 px 3/28 layers", _dit, 512, 3)
    yield Case("youtu-layer", decoder_layer, FP32, Shape(1, 16, 4096, 192, queries=1))
    yield from Case("qwen3.5-layer", decoder_layer, FP32, Shape(1, 16, 2048, 128)).both()


def draw(sampler: CaseSampler) -> Case:
    if sampler.case.mechanism == "youtu-layer":
        return sampler.case.but(shape=Shape(1, 16, sampler.length(3, 1024), 192, queries=1))
    return sampler.case.but(shape=Shape(1, 16, sampler.size(1, 128), 128))


SWEPT = [
    Swept(mechanism, decoder_layer, draw, ["transformers"], weight, train_share, ["fp32"])
    for mechanism, weight, train_share in (("youtu-layer", 0.2, 0), ("qwen3.5-layer", 0.3, 0.5))
]
