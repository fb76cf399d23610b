"""The speed and the memory that each row of the benchmark aims for."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from AttentionGrid.bench.case import BF16, FP16, FP32, Case
from AttentionGrid.bench.compare import Measurement
from AttentionGrid.bench.families import loss, structured
from AttentionGrid.bench.peers import onnx_runtime


@dataclass(frozen=True)
class Target:
    """The figure that `read` gives must reach `least`, and stay below `below`."""

    goal: str
    read: Callable[[Measurement], float | None]
    least: float
    style: str = ".2f"
    below: float = math.inf
    ceiling: float | None = None  # This share of the machine's peak also meets it.

    def describe(self, result: Measurement) -> str:
        value = self.read(result)
        return self.goal if value is None else f"{self.goal} ({value:{self.style}})"

    def met(self, result: Measurement) -> bool | None:
        """None when what it compares with was not measured."""
        if self.ceiling is not None and result.shares.get("peak", 0) >= self.ceiling:
            return True
        value = self.read(result)
        return None if value is None else self.least <= value < self.below


def speedup(factor: float, peer: str | None = None, ceiling: float | None = None) -> Target:
    """Over `peer`, or over the best peer when none is named."""
    goal = f"{factor:g}x {peer or 'best'}"
    return Target(goal, lambda x: x.ratios.get(peer or x.best_peer or ""), factor, ceiling=ceiling)


def share(fraction: float, limit: str = "peak") -> Target:
    """Of the rate of one of the trial's limits."""
    return Target(f"{fraction:.0%} {limit}", lambda x: x.shares.get(limit), fraction, ".0%")


def less_memory(factor: float, peer: str) -> Target:
    return Target(
        f"{factor:g}x less memory than {peer}", lambda x: x.memory_ratios.get(peer), factor
    )


def attention_speedup(factor: float) -> Target:
    """Within a whole model."""

    def read(result: Measurement) -> float | None:
        seconds = result.attention_seconds
        return seconds["sdpa"] / seconds["ours"] if "sdpa" in seconds else None

    return Target(f"{factor:g}x sdpa in attention", read, factor)


KEEPS_UP = speedup(0.95)  # Every case of the sweep must.
READS_AT_THE_LIMIT = Target(
    "70% of the bandwidth or 85% of the arithmetic",
    lambda x: max(x.shares.get("peak", 0) / 0.7, x.shares.get("arithmetic", 0) / 0.85),
    least=1,
)
LINEAR_MEMORY = Target("memory < 3x qkv", lambda x: x.memory, 0, below=3)


def _ceiling(case: Case) -> float:
    """The share of the measured peak past which a CPU kernel has little left to gain."""
    return 0.75 if case.train else 0.85


def _faster(case: Case, factor: float, peer: str | None = None) -> Target:
    return speedup(factor, peer, _ceiling(case))


def _from(case: Case, length: int, *targets: Target) -> list[Target]:
    """In the sweep, these apply from that length on."""
    return list(targets) if not case.swept or case.shape.length >= length else []


def _dense(case: Case) -> list[Target]:
    if case.dtype is BF16:
        return [_faster(case, 2.2 if case.train else 2.5, "sdpa")]
    if case.dtype is FP16:
        return [_faster(case, 5 if case.train else 2, "sdpa")]
    targets = [share(_ceiling(case))]
    if onnx_runtime.serves(case) and not case.shape.kv_heads:
        targets.append(_faster(case, 1, "onnx"))
    return [*targets, _faster(case, 1.4, "sdpa")] if case.mechanism == "causal" else targets


def _reordered(case: Case) -> list[Target]:
    """Rows that see 256 keys on average must also come near our dense rate."""
    length, options = case.shape.length, case.options
    keys_seen = {
        "hash": length / options.get("buckets", 1) / 2,
        "qk-drop": length / 4,
        "dilated": options.get("segment", length) / options.get("rate", 1) / 2,
        "landmark": 0 if options else length / 2,
    }.get(case.mechanism, 0)
    return _from(case, 1024, _faster(case, 2), *[share(0.6, "dense")] * (keys_seen >= 256))


def _aft(case: Case) -> list[Target]:
    spec = case.options["spec"]
    if case.isolated:
        return [share(0.5, "T=64k"), LINEAR_MEMORY]
    if not case.train or (spec.form == "local" and (spec.size > 32 or not spec.dense)):
        return []
    factor = {"full": 1.3, "local": 40 if case.shape.length >= 4096 else 4}.get(spec.form, 4)
    return _from(case, 256, _faster(case, factor, "pytorch"))


def _linear(case: Case) -> list[Target]:
    def over_transformers(factor: float) -> Target:
        def read(result: Measurement) -> float | None:
            ratios = result.ratios.items()
            return min((x for name, x in ratios if name.startswith("transformers")), default=None)

        return Target(f"{factor:g}x transformers", read, factor, ceiling=_ceiling(case))

    if case.mechanism == "conv1d":
        return [share(0.7)]
    if case.mechanism == "delta-layer":
        return [over_transformers(1.35)]
    if case.train or case.mechanism == "mamba2":
        return [over_transformers(5 if case.train else 4)]
    if not onnx_runtime.serves(case):
        return [over_transformers(4)]
    return [_faster(case, 1 if case.shape.length == 1 else 2.5, "onnx")]


def _on_cuda(case: Case) -> list[Target]:
    """The Hopper kernels have higher targets than the portable ones."""
    chosen = os.environ.get("ATTENTIONGRID_CUDA") == "hopper"
    hopper = chosen and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    match case.mechanism:
        case "dense" | "causal":
            return [speedup(0.9, "flash"), *[speedup(1, "cudnn")] * hopper]
        case "window" | "documents" | "global" | "blocks":
            return [speedup(2 if hopper else 1.1, "flex")]
        case "hash" | "qk-drop" | "dilated" | "landmark" if not case.options:
            return [speedup(3 if hopper else 2)]
        case "decode":
            return [share(0.88 if hopper else 0.8)]
        case "aft-local":
            return [speedup(3, "pytorch"), less_memory(10, "pytorch")]
    return _eager(case)


def _eager(case: Case) -> list[Target]:
    """Of the mechanism's own function or fixed row. A mechanism that is not named has none."""
    shape, fixed = case.shape, not case.swept
    match case.mechanism:
        case "dense" | "causal" | "cross" if shape.q[2] >= 1024:
            return _from(case, 1024, *_dense(case))
        case "narrow" if "causal" not in case.options:
            return [speedup(1.5, "our fp32")]
        case "narrow":
            over_sdpa = 2.3 if case.options["causal"] else 2
            return [speedup(1.5, "our fp32"), speedup(over_sdpa, "sdpa"), speedup(1.8, "onnx")]
        case "short" if shape.batch * shape.heads >= 48:
            return [_faster(case, 2, "sdpa")]
        case "tiny":
            return [speedup(1, "sdpa")]
        case "bias" if case.train:
            return _from(case, 2048, _faster(case, 1.5, "sdpa"))
        case "shared-bias":
            return [speedup(1.8, "ours on one thread")]
        case "dropout":
            return _from(case, 2048, _faster(case, 4, "sdpa"))
        case "decode" | "paged" if shape.queries == 1:
            return _from(case, 4096, READS_AT_THE_LIMIT, _faster(case, 2))
        case "int8":
            return [speedup(1.5, "our bf16"), speedup(3, "onnx"), less_memory(1 / 0.57, "bf16")]
        case "layout":
            return [speedup(1 / 1.2, "our contiguous")]
        case "latent-decode":
            return _from(case, 4096, _faster(case, 2))
        case "window" | "documents" | "global" | "blocks" if case.train:
            return _from(case, 20 * case.options.get("span", 0), _faster(case, 10, "sdpa"))
        case "window" | "documents" | "global" | "blocks":
            return _from(case, structured.SHORT + 1, _faster(case, 2.5, "flex"))
        case "local":
            return _from(case, 1024, _faster(case, 2, None if fixed else "local-attention"))
        case "rotary" if fixed:
            return [speedup(2)]
        case "landmark" if fixed and case.options.get("retrieves"):
            return [speedup(2)]
        case "hash" | "qk-drop" | "dilated" | "longnet" | "landmark":
            return _reordered(case)
        case "selected":
            return [share(0.6, "dense"), speedup(3, "gather")] * fixed
        case "top-keys" if case.isolated:
            return [LINEAR_MEMORY]
        case "top-keys":
            return [share(0.7)] * fixed
        case "neighborhood" if shape.length <= structured.LONGEST_MASKED:
            return [speedup(2, "ours from_mask"), *[speedup(10, "flex")] * (not case.train)] * fixed
        case "neighborhood":
            return [share(0.5, "128x128")]
        case "hierarchical" | "colt5":
            return _from(case, 1024, speedup(2))
        case "aft-local" | "aft-simple" | "aft-full" | "aft-conv":
            return _aft(case)
        case "loss" if fixed:
            return [speedup(1), *[less_memory(4, "eager")] * loss.weighs_memory(case)]
        case "smollm2" if fixed and case.dtype is FP32:
            decoding = 1.85 if case.options.get("kv_dtype") else 1.6
            prefill = 1.45 if case.options.get("precision") == "high" else 1
            return [speedup(decoding if shape.queries else prefill, "sdpa"), attention_speedup(1)]
        case "gpt2" | "smollm2" if fixed:
            return [speedup(1, "sdpa"), attention_speedup(2 if case.dtype is BF16 else 1)]
        case "swap":
            return [speedup(1, "pytorch")]
        case "youtu-layer":
            return [speedup(8, "transformers")]
        case "qwen3.5-layer":
            return [speedup(1.35, "transformers")]
        case "jvp" | "hvp" | "double-backward" if case.isolated:
            return [Target("memory < 10x qkv", lambda x: x.memory, 0, below=10)]
        case "jvp" | "hvp" | "double-backward":
            return [speedup(2, "math")]
        case "gated-delta" | "kda" | "mamba2" | "conv1d" | "delta-layer" if fixed:
            return _linear(case)
        case "memory":
            return [LINEAR_MEMORY]
        case "million":
            return [share(1 / 1.5, f"tokens/{unit} of 100k") for unit in ("s", "byte")]
    return []


def targets_of(case: Case) -> list[Target]:
    targets = _on_cuda if case.device == "cuda" else _eager
    own = []
    if case.interface == "jax" and case.mechanism in ("jax", "dense", "causal", "window", "decode"):
        own = _from(case, 1024, _faster(case, 3, "jax.nn"), speedup(0.9, "ours in torch"))
    elif case.interface in ("function", "cpp") or case.mechanism == "colt5":
        own = targets(case)
    return [KEEPS_UP, *own] if case.swept else own
