"""Whole transformers models with random weights, on our attention and on `sdpa`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from AttentionGrid.bench.case import Case, Measurement, Peer, Settings, Trial
from AttentionGrid.bench.dice import Dice, Swept
from AttentionGrid.bench.race import race
from AttentionGrid.bench.reference import distance
from AttentionGrid.bench.stopwatch import Stopwatch
from AttentionGrid.bench.targets import AttentionSpeedup, Speedup
from AttentionGrid.bench.timing import Pace

_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Job:
    """Training is GPT-2's, and the rest SmolLM2-135M's. The vocabulary shrinks with the model, so
    that the output layer keeps its share of the work."""

    work: Literal["prefill", "decode", "train"]
    length: int
    layers: int
    gpt2_heads: int = 12
    batch: int = 1  # All sequences but the first are padded on the left, except in training.

    @property
    def model(self) -> str:
        return "gpt2" if self.work == "train" else "smollm2"

    def __str__(self) -> str:
        name = (
            f"{self.work} N{self.length} {self.layers}/{12 if self.work == 'train' else 30} layers"
        )
        name += f" B{self.batch}" if self.batch > 1 else ""
        return name if self.gpt2_heads == 12 else f"{name} {self.gpt2_heads}/12 heads"

    def config(self) -> Any:
        import transformers

        tokens = {"bos_token_id": None, "eos_token_id": None}
        if self.work == "train":
            return transformers.GPT2Config(
                vocab_size=50257 * self.layers * self.gpt2_heads // 12**2,
                n_layer=self.layers,
                n_head=self.gpt2_heads,
                n_embd=self.gpt2_heads * _HEAD_WIDTH,
                **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) | tokens,
            )
        return transformers.LlamaConfig(
            vocab_size=49152 * self.layers // 30,
            num_hidden_layers=self.layers,
            num_attention_heads=9,
            num_key_value_heads=3,
            hidden_size=9 * _HEAD_WIDTH,
            intermediate_size=1536,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
            **tokens,
        )


def _step(job: Job, model: Any) -> Callable[[], Tensor]:
    """Returns logits, or in training the gradient of the first layer's attention weights."""
    from transformers import DynamicCache

    ids = torch.randint(model.config.vocab_size, (job.batch, job.length), device=model.device)
    starts = torch.arange(job.batch, device=ids.device)[:, None] * job.length // (2 * job.batch)
    mask = (torch.arange(job.length, device=ids.device) >= starts).long() if job.batch > 1 else None

    def train() -> Tensor:
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return model.transformer.h[0].attn.c_attn.weight.grad

    if job.work != "decode":
        prefill = torch.no_grad()(lambda: model(ids, mask, logits_to_keep=1).logits)
        return train if job.work == "train" else prefill

    cache = DynamicCache(config=model.config)
    for layer in range(job.layers):
        shape = (2, job.batch, model.config.num_key_value_heads, job.length - 1, _HEAD_WIDTH)
        cache.update(*torch.randn(shape, dtype=model.dtype, device=model.device), layer)

    @torch.no_grad()
    def decode() -> Tensor:
        logits = model(ids[:, :1], mask, cache=cache).logits
        cache.crop(-1)
        return logits

    return decode


def _flops(job: Job, model: Any) -> float:
    queries = 1 if job.work == "decode" else job.length
    weights = sum(x.numel() for x in model.parameters()) - model.lm_head.weight.numel()
    products = 2 * weights * queries
    products += 2 * model.lm_head.weight.numel() * (queries if job.work == "train" else 1)
    attention = 4 * model.config.hidden_size * job.layers * queries * (job.length - queries / 2)
    return float(3 * products + 3.5 * attention if job.work == "train" else products + attention)


def _attention_error(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> float:
    """Of the last rows of a causal call, against float64."""
    q, k, v = (x.cpu().double() for x in (q[:1, :, -32:], k[:1], v[:1]))
    rows, keys = q.shape[2], k.shape[2]
    visible = torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    exact = scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return distance(out[:1, -rows:].transpose(1, 2).cpu(), exact)


def measure(job: Job, device: str, dtype: torch.dtype, settings: Settings) -> Measurement:
    from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

    from AttentionGrid.integrations.transformers import register

    register()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(job.config(), dtype=dtype)
    model.loss_type = "ForCausalLM"  # GPT-2 names none, which draws a warning.
    step = _step(job, model.train(job.work == "train"))
    watches = {}
    for name, source in (("ours", "attentiongrid"), ("sdpa", "sdpa")):
        watches[name] = Stopwatch(AttentionInterface()[source], device)
        AttentionInterface.register(f"timed_{name}", watches[name])
        AttentionMaskInterface.register(f"timed_{name}", AttentionMaskInterface()[source])

    def run(name: str) -> tuple[Tensor, list[Tensor]]:
        model.config._attn_implementation = f"timed_{name}"
        watches[name].start_step()
        return step(), watches[name].last_call

    # Two right bf16 models drift apart with every layer, so only fp32 results are compared whole.
    expected = run("sdpa")[0] if dtype is torch.float32 else None

    def error(result: tuple[Tensor, list[Tensor]]) -> float:
        whole = 0 if expected is None else distance(result[0], expected)
        return whole + _attention_error(*result[1])

    peers = [Peer("sdpa", lambda: partial(run, "sdpa"))]
    trial = Trial(partial(run, "ours"), peers, error, job.batch * _flops(job, model), limits={})
    result = race(trial, Pace.of(device, settings.quick), settings)
    result.attention_seconds = {name: watches[name].seconds() for name in ("ours", *result.ratios)}
    return result


def cases(device: str, rng: Random) -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16) if device == "cpu" else (torch.bfloat16,):
        halved = dtype is torch.bfloat16
        # Without bf16 hardware, PyTorch takes half a minute for one GPT-2 layer of full width.
        train = Job("train", 1024, 1, gpt2_heads=3) if halved else Job("train", 1024, 2)
        jobs = [Job("prefill", 8192, 1), Job("decode", 8192, 6), train]
        if device == "cuda":
            jobs = [Job("prefill", 8192, 30), Job("decode", 8192, 30), Job("train", 1024, 12)]
        targets = (Speedup(1, "sdpa"), AttentionSpeedup(2 if halved else 1, "sdpa"))
        for job in jobs:
            yield Case(job.model, dtype, str(job), partial(measure, job, device, dtype), targets)


def draw(dice: Dice) -> Case:
    """One layer. Its projections limit the length, and more so in 16 bits."""
    batch = 1 if dice.train or dice.chance(0.5) else dice.size(2, 8)
    most = max(int(dice.budget / (1e7 if dice.dtype.itemsize > 2 else 6e7)) // batch, 2)
    if dice.train:
        job = Job("train", dice.length(2, min(most, 1024)), 1, gpt2_heads=dice.size(1, 4))
    elif dice.chance(0.5):
        job = Job("prefill", dice.length(1, most), 1, batch=batch)
    else:
        job = Job("decode", dice.length(2, 8192), 1, batch=batch)
    run = partial(measure, job, "cpu", dice.dtype)
    return Case(job.model, dice.dtype, str(job), run, (), quick=True)


SWEPT = [
    Swept("gpt2", draw, ["transformers"], weight=0.5, train_share=1),
    Swept("smollm2", draw, ["transformers"], train_share=0),
]
