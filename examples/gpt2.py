"""Pretrained GPT-2 reads a text and continues it, on our kernels and on PyTorch's.

python examples/gpt2.py [--text FILE] [--dtype bfloat16] [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import AttentionGrid
from arguments import device, positive, read_text

IMPLEMENTATIONS = ("attentiongrid", "sdpa")
CONTEXT = 1024
NEW_TOKENS = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: a chapter of the Python reference")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", type=device, default="cpu")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each task to time")
    return parser.parse_args()


def compare(model: Any, task: str, run: Callable[[], Tensor], rounds: int) -> list[Tensor]:
    """Runs the implementations in turn, prints their median times and returns their results."""
    seconds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    results = {}
    for _ in range(rounds):
        for name in IMPLEMENTATIONS:
            model.set_attn_implementation(name)
            start = time.perf_counter()
            results[name] = run()
            if model.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    times = (f"{name} {1e3 * statistics.median(x):.0f} ms" for name, x in seconds.items())
    print(f"{task}: {', '.join(times)}")
    return list(results.values())


def check_logits(ours: Tensor, theirs: Tensor) -> None:
    difference, largest = (ours - theirs).abs().max().item(), theirs.abs().max().item()
    print(f"  logits differ by at most {difference:.2g}; the largest is {largest:.0f}")
    # Rounding errors grow through the layers, and a wrong mask changes the leading digit.
    if not difference <= torch.finfo(ours.dtype).eps ** 0.5 * largest:
        raise SystemExit("The logits do not match.")


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    try:
        text = read_text(arguments.text) if arguments.text else topics["execmodel"]
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"gpt2: {error}") from None
    ids = tokenizer(" ".join(text.split()), truncation=True, max_length=CONTEXT).input_ids
    if len(ids) < 2:
        raise SystemExit(f"{arguments.text} must hold at least two tokens.")
    ids = torch.tensor([ids], device=arguments.device)

    rounds = arguments.rounds
    AttentionGrid.integrations.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="attentiongrid", dtype=arguments.dtype
    ).to(arguments.device)

    ours, theirs = compare(model, f"Read {ids.shape[1]} tokens", lambda: model(ids).logits, rounds)
    check_logits(ours, theirs)
    loss = torch.nn.functional.cross_entropy(ours[0, :-1].float(), ids[0, 1:])
    print(f"  perplexity {loss.exp():.1f}")

    shift = ids.shape[1] // 3
    batch = torch.cat([ids, ids.roll(shift, dims=1)])
    mask = torch.ones_like(batch)
    mask[1, :shift] = 0
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    ours, theirs = compare(
        model, "Read a left-padded pair", lambda: model(batch, **inputs).logits, rounds
    )
    check_logits(ours[mask.bool()], theirs[mask.bool()])

    prompt = ids[:, : CONTEXT - NEW_TOKENS]
    options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": tokenizer.eos_token_id}
    ours, theirs = compare(
        model,
        f"Generate {NEW_TOKENS} tokens after {prompt.shape[1]}",
        lambda: model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, **options),
        rounds,
    )
    print(f"  the two continuations {'are the same' if torch.equal(ours, theirs) else 'differ'}")
    ending, continuation = prompt[0, -24:], ours[0, prompt.shape[1] :]
    print(f"  ...{tokenizer.decode(ending)} [{tokenizer.decode(continuation)}]")


if __name__ == "__main__":
    main()
