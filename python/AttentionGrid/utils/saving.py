"""A model in one safetensors file, whose header holds the JSON config."""

import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..models.recorded import uncompiled
from .recipes import Builder, describe

FORMAT_VERSION = 2
_CONFIG, _CHECKSUM = "attention_grid.config", "attention_grid.crc32"


def _checksum(config: str, tensors: dict[str, Tensor]) -> str:
    """safetensors checks sizes and offsets, but would not notice a changed byte."""
    value = zlib.crc32(config.encode())
    for name, x in sorted(tensors.items()):
        value = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), value)
        if x.numel():
            value = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _plain_name(name: str) -> str:
    """The name that a weight has when no part of the model is compiled."""
    return name.replace("_orig_mod.", "")


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """On the CPU, and each with storage of its own, as safetensors requires."""
    tensors, seen = {}, set()
    for name, x in model.state_dict().items():
        x = x.cpu().contiguous()
        storage = x.untyped_storage().data_ptr()
        tensors[_plain_name(name)] = x.clone() if storage in seen else x
        seen.add(storage)
    return tensors


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the weights of `model`, and the arguments that built it, to one file.

    The file appears whole or not at all: an interruption leaves an earlier one as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save_model: model is a {type(model).__name__}; expected an nn.Module")
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"save_model: {path} is a folder; expected the path of a file")
    config = json.dumps({"format_version": FORMAT_VERSION, "model": describe(uncompiled(model))})
    tensors = _weights(model)
    metadata = {"format": "pt", _CONFIG: config, _CHECKSUM: _checksum(config, tensors)}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # safetensors would leave the file readable by its owner alone.
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        save_file(tensors, partial, metadata)
        partial.chmod(mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"save_model: cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """The recipe and the weights."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _CONFIG not in metadata:
                raise ValueError("it has no config; expected a file from save_model")
            config = json.loads(metadata[_CONFIG])
            version = config["format_version"]
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version}; expected at most {FORMAT_VERSION}. "
                    "A newer AttentionGrid wrote it"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            recipe = config["model"]
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is damaged, or not from save_model ({error!r})") from error
    if metadata.get(_CHECKSUM) != _checksum(metadata[_CONFIG], tensors):
        raise ValueError("it is damaged: its checksum does not match")
    return recipe, {_plain_name(name): x for name, x in tensors.items()}


def _check_fit(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    saved = {name: list(x.shape) for name, x in tensors.items()}
    wanted = {_plain_name(name): list(x.shape) for name, x in model.state_dict().items()}
    for name in sorted(saved | wanted):
        if saved.get(name) != wanted.get(name):
            raise ValueError(
                f"{name} is {saved.get(name, 'absent')} in the file "
                f"and {wanted.get(name, 'absent')} in the model"
            )


def _build(recipe: Any, tensors: dict[str, Tensor], custom: list[Any]) -> nn.Module:
    try:
        if not custom:
            # A trial without storage, so that a config cannot take more memory than its weights.
            with torch.device("meta"):
                _check_fit(Builder([], len(tensors))(recipe), tensors)
        with torch.random.fork_rng([]), torch.device("cpu"):
            model = Builder(custom, len(tensors))(recipe)
        _check_fit(model, tensors)
    except (ArithmeticError, AttributeError, RuntimeError, TypeError) as error:
        raise ValueError(f"its config builds no model ({error})") from error
    for name, x in model.state_dict(keep_vars=True).items():
        x.data = x.data.to(tensors[_plain_name(name)].dtype)
    return model.eval()


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    custom: Iterable[Callable[..., Any]] = (),
    into: nn.Module | None = None,
) -> Any:
    """Builds the model that `save_model` wrote, in evaluation mode and in its saved dtypes.

    Args:
        device: where to put it; the CPU by default.
        custom: the classes and functions of your own that built it. The file holds only their
            names, and nothing is imported for a name.
        into: a model to fill instead, which keeps its dtypes and mode. This serves any module,
            such as one that was built from a lambda.

    Raises:
        ValueError: for a file that is damaged, newer or another model's. `into` is then unchanged.
    """
    if isinstance(device, nn.Module) or not (into is None or isinstance(into, nn.Module)):
        raise TypeError("load_model: a model to fill must be an nn.Module, given as into=")
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"load_model: {path} is not a file")
    try:
        recipe, tensors = _read(path)
        if into is None:
            model = _build(recipe, tensors, [custom] if callable(custom) else list(custom))
        else:
            _check_fit(model := uncompiled(into), tensors)
    except ValueError as error:
        raise ValueError(f"load_model: cannot load {path}: {error}") from error
    model.load_state_dict({name: tensors[_plain_name(name)] for name in model.state_dict()})
    return (model if into is None else into).to(device)
