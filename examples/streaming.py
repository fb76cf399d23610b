"""A pretrained decoder reads a text far longer than it was trained on, in constant memory.

python examples/streaming.py TEXT [--tokens 20000] [--window 1020] [--sinks 4]
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from arguments import positive
from AttentionGrid import patterns, swap_attention
from pretrained import add_arguments, load, read_in_pieces


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser, tokens=20_000)
    for name, default, meaning in (
        ("window", 1020, "how many earlier tokens each one sees"),
        ("sinks", 4, "how many of the first tokens each one sees too"),
        ("scored", 2000, "how many of the last tokens the loss is taken on"),
        ("stride", 100, "how many tokens are scored from each fresh window"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, help=meaning)
    arguments = parser.parse_args()
    if arguments.tokens <= arguments.scored + arguments.window + arguments.sinks:
        parser.error("--tokens must exceed the sum of --scored, --window and --sinks")
    if arguments.stride > arguments.window:
        parser.error("--stride must be at most --window")
    return arguments


def fresh_windows(model: Any, ids: Tensor, length: int, stride: int, scored: int) -> float:
    """The loss on the last `scored` tokens, from runs of `length` that are each read anew."""
    total = 0.0
    for end in range(len(ids), len(ids) - scored, -stride):
        count = min(stride, end - (len(ids) - scored))
        window = ids[None, end - 1 - length : end - 1]
        logits = model(window, use_cache=False, logits_to_keep=count).logits[0]
        total += cross_entropy(logits, ids[end - count : end], reduction="sum").item()
    return total / scored


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    model, ids = load(arguments)
    window, sinks, scored = arguments.window, arguments.sinks, arguments.scored
    length = window + sinks

    print(f"Loss on the last {scored} of {len(ids)} tokens")
    fresh = fresh_windows(swap_attention(model), ids, length, arguments.stride, scored)
    print(f"  fresh windows of {length}: {fresh:.4f}", flush=True)
    streams = {
        f"{sinks} sinks and a window of {window}": patterns.prefix(sinks) | patterns.window(window),
        f"a window of {length} without sinks": patterns.window(length),
    }
    for name, pattern in streams.items():
        swap_attention(model, pattern=pattern)
        loss, cache_bytes = read_in_pieces(model, ids, arguments.piece, scored)
        print(
            f"  {name}: {loss:.4f} ({loss / fresh - 1:+.1%}), "
            f"with at most {cache_bytes >> 20} MiB of cache",
            flush=True,
        )


if __name__ == "__main__":
    main()
