"""Whole transformers models with random weights, after `swap_attention` and on `sdpa`.

GPT-2 trains. SmolLM2-135M reads a prompt or decodes one token, with all sequences but the first
padded on the left.
"""

import copy
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import AttentionGrid as ag
from AttentionGrid import reference

from ..case import BF16, FP32, Case, Cases, Shape
from ..compare import Peer, Trial
from ..sampler import CaseSampler, Swept
from ..stopwatch import Stopwatch


def sized(
    case: Case, phase: str, length: int, layers: int, heads: int = 12, batch: int = 1, **more: str
) -> Case:
    """`phase` is "train", "prefill" or "decode". Only GPT-2 can have fewer `heads`.

    `more` may hold precision="high" or kv_dtype="int8".
    """
    train = phase == "train"
    label = f"{phase} N{length} {layers}/{12 if train else 30} layers"
    label += f" B{batch}" * (batch > 1) + f" {heads}/12 heads" * (heads != 12)
    label = " ".join([label, *more.values()])
    shape = Shape(batch, 9, length, 64, kv_heads=3, queries=1 if phase == "decode" else None)
    if train:
        shape = Shape(batch, heads, length, 64)
    case = case.but(mechanism="gpt2" if train else "smollm2", shape=shape, train=train)
    return case.having(label, layers=layers, **more)


def _config(case: Case, layers: int) -> Any:
    """The vocabulary shrinks with the model, so that the output layer keeps its share of work."""
    from transformers import GPT2Config, LlamaConfig

    shape, common = case.shape, dict.fromkeys(("bos_token_id", "eos_token_id"))
    if case.train:
        return GPT2Config(
            vocab_size=50257 * layers * shape.heads // 12**2,
            n_layer=layers,
            n_head=shape.heads,
            n_embd=shape.d_model,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) | common,
        )
    return LlamaConfig(
        vocab_size=49152 * layers // 30,
        num_hidden_layers=layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        hidden_size=shape.d_model,
        intermediate_size=1536,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        **common,
    )


def _step(case: Case, layers: int, model: Any) -> Callable[[], Tensor]:
    """Returns logits, or in training the gradient of the first layer's attention weights."""
    batch, kv_heads, length, head_dim = case.shape.kv
    random = {"generator": torch.Generator(model.device).manual_seed(0), "device": model.device}
    ids = torch.randint(model.config.vocab_size, (batch, length), **random)
    starts = torch.arange(batch, device=ids.device)[:, None] * length // (2 * batch)
    mask = (torch.arange(length, device=ids.device) >= starts).long() if batch > 1 else None

    def train() -> Tensor:
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return model.transformer.h[0].attn.c_attn.weight.grad

    if not case.shape.queries:
        prefill = torch.no_grad()(lambda: model(ids, mask, logits_to_keep=1).logits)
        return train if case.train else prefill

    size = (2, batch, kv_heads, length - 1, head_dim)
    earlier = (torch.randn(size, dtype=model.dtype, **random) for _ in range(layers))
    return decoding(model, ids[:, :1], mask, earlier)


@torch.no_grad()
def decoding(
    model: Any, ids: Tensor, mask: Tensor | None, earlier: Iterable[Any]
) -> Callable[[], Tensor]:
    """A step from the model's own kind of cache, which holds the `earlier` rows of each layer."""
    name, past = list(model(ids, use_cache=True).items())[-1]
    past.reset()
    for layer, cached in enumerate(earlier):
        past.update(*cached, layer)

    @torch.no_grad()
    def decode() -> Tensor:
        out = model(ids, mask, **{name: past})[0]
        past.crop(-1)
        return out

    return decode


def _flops(case: Case, layers: int, model: Any) -> float:
    shape, head, queries = case.shape, model.lm_head.weight.numel(), case.shape.q[2]
    weights = sum(x.numel() for x in model.parameters()) - head
    products = 2 * weights * queries + 2 * head * (queries if case.train else 1)
    attention = 4 * shape.d_model * layers * queries * (shape.length - queries / 2)
    return shape.batch * (3 * products + 3.5 * attention if case.train else products + attention)


def _attention_error(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> float:
    """Of the last rows of a causal call, against float64."""
    k, v = ag.dequantize_kv(k, v) if k.dtype is torch.int8 else (k, v)
    q, k, v = (x.cpu().double() for x in (q[:1, :, -32:], k[:1], v[:1]))
    exact = reference.attention(q, k, v, causal=True)
    return reference.relative_error(out[:1, -32:].transpose(1, 2), exact)


def trial(case: Case, layers: int, precision: str = "highest", kv_dtype: str = "") -> Trial:
    from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

    from AttentionGrid.integrations.transformers import register

    register()
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(_config(case, layers), dtype=case.dtype)
    model.loss_type = "ForCausalLM"  # GPT-2 names none, which draws a warning.
    model.train(case.train)
    models = {"ours": copy.deepcopy(model, {id(x): x for x in model.parameters()}), "sdpa": model}
    watches = {}
    for name, source in (("ours", "attentiongrid"), ("sdpa", "sdpa")):
        watches[name] = Stopwatch(AttentionInterface()[source], case.device)
        AttentionInterface.register(f"timed_{name}", watches[name])
        AttentionMaskInterface.register(f"timed_{name}", AttentionMaskInterface()[source])
        models[name].config._attn_implementation = f"timed_{name}"
        watches[name].start_step()
    ag.swap_attention(models["ours"], kv_dtype=getattr(torch, kv_dtype) if kv_dtype else None)
    steps = {name: _step(case, layers, x) for name, x in models.items()}

    def run(name: str) -> tuple[Tensor, list[Tensor]]:
        former = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            watches[name].start_step()
            return steps[name](), watches[name].last_call
        finally:
            torch.set_float32_matmul_precision(former)

    expected = cache(lambda: run("sdpa")[0])

    def error(result: tuple[Tensor, list[Tensor]]) -> float:
        # Two right bf16 models drift apart with every layer, so only fp32 ones are compared whole.
        whole = reference.relative_error(result[0], expected()) if case.dtype is FP32 else 0
        return whole + _attention_error(*result[1])

    def figures(timed: Collection[str]) -> dict[str, Any]:
        return {"attention_seconds": {name: watches[name].seconds() for name in timed}}

    peers = [Peer("sdpa", lambda: partial(run, "sdpa"))]
    return Trial(partial(run, "ours"), peers, error, _flops(case, layers, model), figures=figures)


def rows(seed: int) -> Cases:
    fp32, bf16 = (partial(sized, Case("model", trial, dtype)) for dtype in (FP32, BF16))
    cuda = partial(sized, Case("model", trial, BF16, device="cuda"))
    for row in (fp32, bf16, cuda):
        yield row("prefill", 8000, 30 if row is cuda else 1)
        yield row("decode", 8000, 30)
        yield row("decode", 8000, 30, kv_dtype="int8")
    yield fp32("prefill", 8000, 1, precision="high")
    # Without bf16 hardware, PyTorch takes half a minute for one GPT-2 layer of full width.
    yield from (fp32("train", 1024, 2), bf16("train", 1024, 1, heads=3), cuda("train", 1024, 12))


def draw(sampler: CaseSampler) -> Case:
    """One layer. Its projections limit the length, and more so in 16 bits."""
    case = sampler.case
    batch = 1 if case.train or sampler.chance(0.5) else sampler.size(2, 8)
    most = max(int(sampler.budget / (1e7 if case.dtype.itemsize > 2 else 6e7)) // batch, 2)
    if case.train:
        return sized(case, "train", sampler.length(2, min(most, 1024)), 1, heads=sampler.size(1, 4))
    if sampler.chance(0.5):
        more: Any = {"precision": "high"} if case.dtype is FP32 and sampler.chance(0.3) else {}
        return sized(case, "prefill", sampler.length(1, most), 1, batch=batch, **more)
    more = {"kv_dtype": "int8"} if sampler.chance(0.3) else {}
    return sized(case, "decode", sampler.length(2, 8192), 1, batch=batch, **more)


SWEPT = [
    Swept("gpt2", trial, draw, ["transformers"], weight=0.5, train_share=1),
    Swept("smollm2", trial, draw, ["transformers"], train_share=0),
]
