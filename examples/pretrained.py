"""Loads a pretrained decoder and a text, and passes the text through the decoder's cache."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from arguments import device, positive, read_text


class Reading(NamedTuple):
    loss: float
    cache_bytes: int
    """The most that the cache took between two pieces, spare room included."""


def add_arguments(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder"
    )
    parser.add_argument("--tokens", type=positive, default=tokens, help="how many to read")
    parser.add_argument("--piece", type=positive, default=500, help="how many to read at once")
    parser.add_argument("--device", type=device, default="cpu")


def load(arguments: argparse.Namespace) -> tuple[Any, Tensor]:
    """The model in fp32, and the first tokens of the text."""
    try:
        if arguments.tokens < 2:
            raise ValueError(f"--tokens is {arguments.tokens}; expected at least 2")
        text = read_text(arguments.text)
        ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
        if len(ids) < arguments.tokens:
            raise ValueError(f"{arguments.text} has {len(ids)} tokens; expected {arguments.tokens}")
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    return model.to(arguments.device), torch.tensor(
        ids[: arguments.tokens], device=arguments.device
    )


def read_in_pieces(model: Any, ids: Tensor, piece: int, scored: int) -> Reading:
    """The loss is the mean over the last `scored` of the tokens `ids` [N].

    The first token goes in alone, so that all the others attend to what the cache holds.
    """
    past: dict[str, Any] = {}
    total, largest, last = 0.0, 0, len(ids) - 1
    starts = [0, *range(1, last, piece)]
    for start, end in zip(starts, [*starts[1:], last], strict=True):
        count = end - max(start, last - scored)
        output = model(ids[None, start:end], use_cache=True, logits_to_keep=max(count, 1), **past)
        if count > 0:
            targets = ids[end + 1 - count : end + 1]
            total += cross_entropy(output.logits[0], targets, reduction="sum").item()
        past = {name: output[name] for name in output if name != "logits"}  # The cache.
        held = [y for cache in past.values() for x in cache.layers for y in (x.keys, x.values)]
        largest = max(largest, sum(x.untyped_storage().nbytes() for x in held))
    return Reading(total / scored, largest)
