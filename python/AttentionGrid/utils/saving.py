"""Saving a whole model, and building it again."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor, nn

from . import model_file
from .config import USE_INTO, Builder, assign, describe, is_storable, locate
from .model_file import plain_name
from .structure import TENSOR, Structure, attributes, uncompiled, weights


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's weights, the arguments that built it and its settings to one file.

    The file is in the safetensors format. It appears whole or not at all, so an interruption leaves
    an earlier one as it was.

    Args:
        model: Any module. `load_model` can build the library's models again by itself, and fills
            others through `into`.
        path: The file to write. Missing folders are made.

    Raises:
        TypeError: If a weight is no dense tensor, such as a quantised one.
        PermissionError: If `path` is a read-only file.

    Examples:
        >>> ag.utils.save_model(ag.Decoder(16, depth=2, heads=2), "decoder.safetensors")
        >>> ag.utils.load_model("decoder.safetensors").depth
        2
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save_model: model is a {type(model).__name__}; expected an nn.Module")
    tensors = model.state_dict()
    for name, x in tensors.items():
        if not is_storable(x):
            got = f"{x.type()} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"save_model: {name} is a {got}; expected a plain, dense tensor")
    structure = Structure.of(model)
    tensors |= {x: y for x, y in attributes(model).items() if structure.settings.get(x) == TENSOR}
    path = Path(path).expanduser().resolve()
    model_file.write(path, describe(uncompiled(model)), structure, tensors)


def _check_shapes(model: nn.Module, tensors: dict[str, Tensor], advice: str = "") -> None:
    saved = {name: list(x.shape) for name, x in tensors.items()}
    wanted = {plain_name(name): list(x.shape) for name, x in model.state_dict().items()}
    for name in sorted(saved | wanted):
        if saved.get(name) != wanted.get(name):
            raise ValueError(
                f"{name} is {saved.get(name, 'absent')} in the file "
                f"and {wanted.get(name, 'absent')} in the model{advice}"
            )


def _check_structure(model: nn.Module, saved: Structure, advice: str) -> None:
    for name, in_file, in_model in saved.differences(model):
        raise ValueError(
            f"{name} is {shorten(in_file, 200)} in the file and {shorten(in_model, 200)} in the "
            f"model{advice}. With strict=False the difference is accepted"
        )


def _restore(
    model: nn.Module, saved: Structure, builder: Builder, loose: dict[str, Tensor]
) -> None:
    """Makes the changes that followed construction, as far as the file can describe them."""
    built = Structure.of(model).settings
    for name, value in saved.settings.items():
        # A setting that is a part, as a `Rotary` is, may no longer be shared as it was built.
        if name not in built or value != built[name] or name in saved.parts:
            with suppress(AttributeError, TypeError, ValueError):  # _check_structure reports it.
                assign(model, name, loose[name].clone() if name in loose else builder(value))
    for first, *others in [*saved.shared_parts, *saved.ties]:
        for name in others:
            with suppress(AttributeError, TypeError):
                setattr(*locate(model, name), getattr(*locate(model, first)))


def _build(
    call: Any,
    saved: Structure,
    tensors: dict[str, Tensor],
    loose: dict[str, Tensor],
    custom: list[Any],
) -> nn.Module:
    try:
        # The trial has no storage, so that a config cannot take more memory than its weights.
        for device in ["cpu"] if custom else ["meta", "cpu"]:
            with torch.random.fork_rng([]), torch.device(device):
                model = (builder := Builder(custom, len(tensors)))(call)
                _restore(model, saved, builder, loose)
            _check_shapes(model, tensors, f"; {USE_INTO}")
    except (ArithmeticError, AttributeError, RuntimeError, TypeError) as error:
        raise ValueError(f"its config builds no model ({error})") from error
    for name, x in model.state_dict(keep_vars=True).items():
        x.data = x.data.to(tensors[plain_name(name)].dtype)
        if saved.parts and isinstance(x, nn.Parameter):
            x.requires_grad_(x.is_floating_point() or x.is_complex())
    return model.eval()


def _fill_loose(model: nn.Module, loose: dict[str, Tensor], keeps_dtypes: bool) -> None:
    """Those that are views of weights, or computed from them, stay so."""
    for name, old in attributes(model).items():
        if name in loose and is_storable(old) and old.grad_fn is None:
            new = loose[name].to(old.device, old.dtype if keeps_dtypes else None, copy=True)
            if new.dtype != old.dtype or not torch.equal(new, old):
                assign(model, name, new.requires_grad_(old.requires_grad))


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    custom: Iterable[Callable[..., Any]] = (),
    into: nn.Module | None = None,
    strict: bool = True,
) -> Any:
    """Builds the model that `save_model` wrote, in evaluation mode and in its saved dtypes.

    Args:
        path: The file to read.
        device: Where to put the model. A new one is on the CPU by default.
        custom: The classes and functions of your own that built it. The file holds only their
            names, and nothing is imported for a name.
        into: A model to fill instead, which keeps its dtypes, its mode and what it has frozen. This
            serves any module, such as one that was built from a lambda.
        strict: False accepts a model whose classes, hooks, settings or ties are not the file's.

    Returns:
        The new model, or `into`.

    Raises:
        ValueError: If the file is damaged, newer than this version, or another model's. `into` is
            then unchanged.

    Examples:
        >>> ag.utils.save_model(torch.nn.Linear(4, 2), "head.safetensors")
        >>> ag.utils.load_model("head.safetensors", into=torch.nn.Linear(4, 2))
        Linear(in_features=4, out_features=2, bias=True)
    """
    if isinstance(device, nn.Module) or not (into is None or isinstance(into, nn.Module)):
        raise TypeError("load_model: a model to fill must be an nn.Module, given as into=")
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"load_model: {path} is not a file")
    try:
        call, saved, tensors = model_file.read(path)
        # Loose tensors are plain attributes and the buffers that `state_dict` leaves out.
        loose = {x: tensors.pop(x) for x in [*tensors] if saved.settings.get(x) == TENSOR}
        if into is None:
            custom = [custom] if callable(custom) else list(custom)
            model = _build(call, saved, tensors, loose, custom)
            advice = f" that it builds; pass your own functions in custom=, or {USE_INTO}"
        else:
            _check_shapes(model := uncompiled(into), tensors)
            advice = "; expected the same"
        if strict and (saved.parts or into is not None):
            _check_structure(model, saved, advice)
    except ValueError as error:
        raise ValueError(f"load_model: cannot load {path}: {error}") from error
    model.load_state_dict({name: tensors[plain_name(name)] for name in model.state_dict()})
    if strict or into is None:
        _fill_loose(model, loose, keeps_dtypes=into is not None)
        present = weights(model)
        for name in present.keys() & saved.frozen:
            present[name].requires_grad_(False)
    return (model if into is None else into).to(device)
