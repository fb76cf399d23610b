"""Reads what the examples take on their command lines."""

import argparse
from pathlib import Path

import torch

from AttentionGrid import built_with_cuda


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}; expected at least 1")
    return int(text)


def device(name: str) -> torch.device:
    try:
        if not name.startswith(("cpu", "cuda")) or (name != "cpu" and not built_with_cuda()):
            raise RuntimeError("this build has no kernels for it")
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name}: {error}") from error


def read_text(path: Path) -> str:
    """The same for every kind of line ending, and with or without a byte order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
