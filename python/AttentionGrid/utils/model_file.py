"""One safetensors file, whose header holds a JSON config and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .atomic import replacing
from .config import crc32
from .structure import Structure

FORMAT_VERSION = 3
CONFIG, CHECKSUM = "attention_grid.config", "attention_grid.crc32"


def checksum(config: str, tensors: dict[str, Tensor]) -> str:
    """safetensors checks sizes and offsets, but would not notice a changed byte."""
    value = zlib.crc32(config.encode())
    for name, x in sorted(tensors.items()):
        value = crc32(x, zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), value))
    return f"{value:08x}"


def plain_name(name: str) -> str:
    """The name that a weight has when no part of the model is compiled."""
    return name.replace("_orig_mod.", "")


def write(path: Path, call: Any, structure: Structure, tensors: dict[str, Tensor]) -> None:
    """`call` describes the constructor's."""
    config = json.dumps(
        {"format_version": FORMAT_VERSION, "model": call, "structure": vars(structure)}
    )
    stored, seen = {}, set()
    for name, x in tensors.items():
        x = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # safetensors wants each tensor to have storage of its own.
        storage = x.untyped_storage().data_ptr()
        stored[plain_name(name)] = x.clone() if storage in seen else x
        seen.add(storage)
    metadata = {"format": "pt", CONFIG: config, CHECKSUM: checksum(config, stored)}
    try:
        with replacing(path) as partial:
            save_file(stored, partial, metadata)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"save_model: cannot write {path}: {error}") from error


def read(path: Path) -> tuple[Any, Structure, dict[str, Tensor]]:
    """What `write` got. The structure is empty in format 1, and the changed settings in 2."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if CONFIG not in metadata:
                raise ValueError("it has no config; expected a file from save_model")
            config = json.loads(metadata[CONFIG])
            version = config["format_version"]
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version}; expected at most {FORMAT_VERSION}. "
                    "A newer AttentionGrid wrote it"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        call = config["model"]
        changed = {"settings": call["settings"]} if "changed" in call else {}
        structure = Structure(**(config["structure"] if version > 2 else changed))
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is damaged, or not from save_model ({error!r})") from error
    if metadata.get(CHECKSUM) != checksum(metadata[CONFIG], tensors):
        raise ValueError("it is damaged: its checksum does not match")
    return call, structure, {plain_name(name): x for name, x in tensors.items()}
