"""Finds out how a decoder rotates its queries, and keeps the rotation exact at any position."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import traits


class Rotation(NamedTuple):
    """Turns pairs of channels, from channel `start` on, by the position times their frequency."""

    rotary: Any
    buffer: str
    start: int
    is_interleaved: bool

    def angles(self, positions: Tensor) -> Tensor:
        """[B, N, pairs], in float64: float32 is off by a tenth of a radian at a million tokens."""
        return positions[..., None].double() * getattr(self.rotary, self.buffer).to(
            positions.device
        )

    def turn(self, x: Tensor, angles: Tensor) -> Tensor:
        """`x` is [B, H, N, D]."""
        pairs, dtype = angles.shape[2], torch.promote_types(x.dtype, torch.float32)
        end, step = self.start + 2 * pairs, 2 if self.is_interleaved else 1
        first = slice(self.start, end if self.is_interleaved else end - pairs, step)
        second = slice(self.start + (1 if self.is_interleaved else pairs), end, step)
        cos, sin = angles.cos().to(dtype)[:, None], angles.sin().to(dtype)[:, None]
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned


class _Table(NamedTuple):
    """How a rotary module lays out its cosines and sines."""

    buffer: str
    columns: list[int]
    amplitude: float


def find_rotations(decoder: Any, trained: int) -> dict[Any, Rotation | None] | None:
    """For each layer, or None unless plain rotary embedding is all that tells positions apart.

    A token that is alone attends to itself wherever it stands. So in such a decoder its queries at
    two positions differ by nothing but the rotation, in every layer; None is a layer without one.
    Its rotary modules are made exact past the trained length.
    """
    rotaries = [x for x in decoder.modules() if any(_frequencies(x))]
    kinds = str([getattr(x, "rope_type", "") for x in rotaries])
    if not rotaries or "dynamic" in kinds or "longrope" in kinds or decoder.device.type == "meta":
        return None
    if not {"input_ids", "position_ids"} <= traits.arguments(decoder):
        return None
    positions = torch.tensor([[0], [trained - 1]], device=decoder.device)
    queries, calls = _probe(decoder, rotaries, positions)
    tables = {(x, name): _table_of(x, name, given, out) for x, name, given, out in calls}
    if not tables or None in tables.values():
        return None
    rotations = {}
    for layer, query in queries.items():
        candidates = [None, *_candidates(list(tables), query.shape[3])]
        errors = [_error(x, query, positions[1:]) for x in candidates]
        if not min(errors) < (0.05 if query.itemsize < 4 else 1e-3):
            return None
        rotations[layer] = candidates[errors.index(min(errors))]
    for rotary in {x for x, _ in tables}:
        rotary.exact_tables = trained, {name: y for (x, name), y in tables.items() if x is rotary}
        rotary.exact_hook = rotary.register_forward_hook(_make_exact, with_kwargs=True)
    return rotations


def restore_rotations(model: Any) -> None:
    """Undoes what `find_rotations` did to the rotary modules."""
    for module in model.modules():
        if hasattr(module, "exact_hook"):
            module.exact_hook.remove()
            del module.exact_hook, module.exact_tables


def _frequencies(module: Any) -> Iterator[str]:
    names = (name for name, _ in module.named_buffers(recurse=False))
    return (x for x in names if x.endswith("inv_freq") and "original" not in x)


def _call(args: Any, kwargs: Any) -> tuple[str, Any]:
    """The buffer and the positions of a call of a rotary module."""
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    kind = given.get("layer_type")
    return f"{kind}_inv_freq" if kind else "inv_freq", given.get("position_ids")


@torch.no_grad()
def _probe(decoder: Any, rotaries: list[Any], positions: Tensor) -> tuple[Any, list[Any]]:
    """Each layer's queries, and the calls of the rotary modules."""
    queries: dict[Any, Tensor] = {}
    calls = []

    def note(rotary: Any, args: Any, kwargs: Any, out: Any) -> None:
        calls.append((rotary, *_call(args, kwargs), out))

    with ExitStack() as undo:
        for rotary in rotaries:
            undo.enter_context(rotary.register_forward_hook(note, with_kwargs=True))
        for module in decoder.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if traits.calls_interface(module):
                undo.callback(setattr, module, "narrowing", getattr(module, "narrowing", None))
                module.narrowing = _Recorder(queries)
        # The padding token may be all zeros, which any rotation fits.
        token = 2 if getattr(decoder.config, "pad_token_id", None) == 1 else 1
        ids = torch.full_like(positions, token)
        decoder(input_ids=ids, position_ids=positions, use_cache=False)
    return queries, calls


class _Recorder(NamedTuple):
    """Takes the place of a layer's `Narrowing`."""

    queries: dict[Any, Tensor]

    def parts(self, layer: Any, query: Tensor, options: Any, *_: Any) -> Any:
        self.queries[layer] = query
        return [(query, options)]


def _table_of(rotary: Any, buffer: str, positions: Any, out: Any) -> _Table | None:
    is_plain = (
        isinstance(positions, Tensor) and positions.shape == (2, 1) and isinstance(out, tuple)
    )
    if not is_plain or len(out) != 2 or buffer not in _frequencies(rotary):
        return None
    pairs = torch.arange(len(getattr(rotary, buffer)))
    amplitude = getattr(rotary, buffer.replace("inv_freq", "attention_scaling"), 1.0)
    # Rounded as the module rounds them, since the angles may be large.
    angles = Rotation(rotary, buffer, 0, False).angles(positions).float()
    for columns in (pairs, pairs.repeat(2), pairs.repeat_interleave(2)):
        table = _Table(buffer, columns.tolist(), amplitude)
        matches = (
            x.shape == y.shape and torch.allclose(x.float(), y, atol=0.02)
            for x, y in zip(out, _filled(table, angles), strict=True)
        )
        if all(matches):
            return table
    return None


def _filled(table: _Table, angles: Tensor) -> tuple[Tensor, Tensor]:
    angles = angles[..., table.columns]
    return angles.cos() * table.amplitude, angles.sin() * table.amplitude


def _candidates(buffers: list[tuple[Any, str]], width: int) -> Iterator[Rotation]:
    for rotary, buffer in buffers:
        spare = width - 2 * len(getattr(rotary, buffer))
        for start in {0, spare} if spare >= 0 else ():
            yield from (Rotation(rotary, buffer, start, x) for x in (False, True))


def _error(rotation: Rotation | None, query: Tensor, distance: Tensor) -> float:
    first, last = query.float().chunk(2)
    if rotation is not None:
        first = rotation.turn(first, rotation.angles(distance.to(query.device)).float())
    return float((first - last).norm() / last.norm())


def _make_exact(rotary: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """Recomputes the cosines and sines of the positions past the trained length."""
    trained, tables = rotary.exact_tables
    buffer, positions = _call(args, kwargs)
    exact = _filled(tables[buffer], Rotation(rotary, buffer, 0, False).angles(positions))
    is_past = positions[..., None] >= trained
    return tuple(x.to(y.dtype).where(is_past, y) for x, y in zip(exact, out, strict=True))
