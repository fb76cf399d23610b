"""The character model that train_lm.py and compare_attention.py train."""

import math
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import AttentionGrid as ag


@dataclass(frozen=True)
class Config:
    """The defaults are those of labml's AFT experiment."""

    attention: str = "aft-local"
    positions: str = "sinusoidal"
    seq_len: int = 256
    batch_size: int = 32
    layers: int = 6
    d_model: int = 128
    d_ff: int = 256
    heads: int = 4
    window: int = 32
    dropout: float = 0.1
    warmup: int = 2000
    seed: int = 0


def encode(text: str, alphabet: list[str]) -> Tensor:
    codes = {character: code for code, character in enumerate(alphabet)}
    return torch.tensor([codes[x] for x in text])


def split(ids: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Every window [seq_len + 1] of the first nine tenths, and the last tenth."""
    cut = len(ids) * 9 // 10
    return ids[:cut].unfold(0, config.seq_len + 1, 1), ids[cut:]


class StridedGlobalAttention(ag.GlobalAttention):
    """A mechanism of our own making: one token in every `window_size` is global."""

    def forward(self, x: Tensor, mask: None = None, *, cache: Any = None) -> Tensor:  # type: ignore[override]
        first = 0 if cache is None else cache.next_position
        positions = torch.arange(first, first + x.shape[1], device=x.device).expand(len(x), -1)
        return super().forward(x, mask, positions % (self.window_size or 1) == 0, cache=cache)


def mechanisms(config: Config) -> dict[str, Any]:
    """The `attention=` of each name. `window` sets the size of its windows or blocks."""
    w, rates = config.window, [1, 4, 16]
    heads, width = max(config.heads // 2, 1), config.d_model // config.heads
    routed: dict[str, Any] = {"num_heavy_tokens_q": w, "num_heavy_tokens_kv": w}
    routed |= {"light_heads": heads, "light_dim_head": width, "light_window_size": 2 * w}
    routed |= {"heavy_heads": heads, "heavy_dim_head": width}
    return {
        "plain": ag.SelfAttention,
        "multi-query": ag.MultiQueryAttention,
        "local": partial(ag.LocalAttention, window_size=w),
        "global": partial(StridedGlobalAttention, window_size=w),
        "hash": partial(ag.HashAttention, num_buckets=8),
        "dilated": partial(ag.DilatedAttention, dilation_rate=2, segment_size=w),
        "longnet": partial(
            ag.LongNet, dilation_rates=rates, segment_lengths=[w * r for r in rates]
        ),
        "landmark": partial(ag.LandmarkAttention, block_size=w),
        "hierarchical": partial(ag.HierarchicalAttention, block_size=w),
        "colt5": partial(ag.Colt5Attention, **routed),
        "aft-simple": ag.AFTSimple,
        "aft-local": partial(ag.AFTLocal, seq_len=config.seq_len, local_window_size=w),
        "aft-full": partial(ag.AFTFull, seq_len=config.seq_len),
        "aft-conv": partial(ag.AFTConv1d, kernel_size=w),
        "gated-delta": ag.GatedDeltaNet,
    }


CHOICES = {
    "attention": list(mechanisms(Config())),
    "positions": ["sinusoidal", "learned", "rotary", "none"],
}


def build_model(config: Config, vocabulary: int) -> ag.AutoregressiveWrapper:
    torch.manual_seed(config.seed % 2**64)
    rotary = config.positions == "rotary"
    layers = ag.Decoder(
        config.d_model,
        config.layers,
        config.heads,
        rotary_pos_emb=rotary,
        attention=mechanisms(config)[config.attention],
        residual_dropout=config.dropout,
        ff_mult=config.d_ff / config.d_model,
        ff_activation="relu",
        ff_dropout=config.dropout,
    )
    labml = config.positions == "sinusoidal"
    net = ag.TransformerWrapper(
        num_tokens=vocabulary,
        max_seq_len=config.seq_len,
        attn_layers=layers,
        pos_emb="none" if rotary else config.positions,
        emb_scale=config.d_model**0.5 if labml else 1.0,
        logits_bias=True,
    )
    if labml:
        nn.init.normal_(net.token_emb.weight)
    return ag.AutoregressiveWrapper(net)


class LabmlAttention(ag.AbstractAttention):
    """The labml-nn package's layer, with the first weights of ours."""

    causal = True
    visible: Tensor

    def __init__(self, ours: nn.Module, config: Config) -> None:
        super().__init__()
        labml = import_module("labml_nn.transformers.aft")
        self.layer = labml.AFTLocal(config.d_model, config.seq_len, config.window)
        self.layer.load_state_dict(ours.state_dict(), strict=False)
        visible = torch.ones(config.seq_len, config.seq_len, dtype=torch.bool).tril()
        self.register_buffer("visible", visible[..., None], persistent=False)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, cache: Any = None) -> Tensor:
        x = x.transpose(0, 1).contiguous()
        return self.layer(query=x, key=x, value=x, mask=self.visible).transpose(0, 1)


def use_labml(model: nn.Module, config: Config) -> None:
    if config.attention != "aft-local":
        raise ValueError(f"got --attention {config.attention}; expected aft-local with --labml")
    for name, module in list(model.named_modules()):
        if isinstance(module, ag.AFTAttention):
            model.set_submodule(name, LabmlAttention(module.layer, config))


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, windows: Tensor, step: int, config: Config
) -> float:
    """Learns from a random batch of `windows` [count, seq_len + 1], and returns its bits."""
    # A seed for each step makes a resumed run repeat an unbroken one.
    torch.manual_seed((config.seed * 1_000_003 + step) % 2**64)
    rate = config.d_model**-0.5 * min(step**-0.5, step * config.warmup**-1.5)
    optimizer.param_groups[0]["lr"] = rate
    loss = model.train()(windows[torch.randint(len(windows), (config.batch_size,))])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item() / math.log(2)


@torch.no_grad()
def validate(model: nn.Module, text: Tensor, config: Config) -> float:
    """Bits per character over the whole of `text`."""
    model.eval()
    windows = text.unfold(0, config.seq_len + 1, config.seq_len)
    nats = sum(model(x).item() * len(x) for x in windows.split(config.batch_size))
    return nats / len(windows) / math.log(2)
