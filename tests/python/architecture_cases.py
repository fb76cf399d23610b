"""Compares one architecture on our kernels with its `eager` implementation."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import AttentionGrid
from AttentionGrid.integrations.transformers import attention as adapter
from AttentionGrid.integrations.transformers.survey import calls_interface
from tiny_models import LENGTH, CannotShrink, build, image_inputs, tiny_model

AttentionGrid.integrations.transformers.register()

TOLERANCE = 1e-3  # Of the largest value in a result.
DOCUMENTS = [7, 5]


class Case(NamedTuple):
    """Functions of a model. The first runs on our kernels and the others on `eager`."""

    run: Callable
    reference: Callable
    alone: Callable | None = None


def _floats(output):
    leaves = tree_leaves(dict(output) if hasattr(output, "keys") else output)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _forward(inputs):
    """The model's results, without those for padding."""
    real = inputs.get("attention_mask")

    def run(model):
        results = _floats(model(**inputs))
        if real is None:
            return results
        return [x[real.bool()] if x.shape[:2] == real.shape else x for x in results]

    return run


def _padded(inputs, side):
    x = inputs.get("input_ids", next(x for name, x in inputs.items() if "decoder" not in name))
    length = max(x.shape[1:])
    real = (torch.arange(length) >= torch.tensor([[0], [length // 3]])).long()
    return inputs | {"attention_mask": real if side == "left" else real.flip(1)}


def _generate(inputs, cache):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"cache_implementation": cache} if cache else {}
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    return lambda model: list(model.generate(**inputs, **options).logits)


def _weights(inputs):
    def run(model):
        output = model(**inputs, output_attentions=True)
        return _floats({name: x for name, x in output.items() if "attentions" in name})

    return run


def _with_images(model, inputs):
    """The batch with an image in each row, or None if no guess at its keywords fits."""
    for images in image_inputs(model.config):
        try:
            features = model.get_image_features(**images, return_dict=True).pooler_output
            count = sum(x.numel() // x.shape[-1] for x in features) // 2
            ids = inputs["input_ids"]
            slots = torch.full((2, count), model.config.image_token_id)
            ids = torch.cat([ids[:, :5], slots, ids[:, 5:]], dim=1)
            kinds = {"token_type_ids", "mm_token_type_ids"} & _arguments(model)
            kinds = dict.fromkeys(kinds, (ids == model.config.image_token_id).long())
            batch = inputs | images | kinds | {"input_ids": ids}
            model(**batch)
            return batch
        except Exception:
            continue
    return None


def _arguments(model):
    return set(inspect.signature(model.forward).parameters)


def _packed_cases(ids):
    positions = torch.cat([torch.arange(n) for n in DOCUMENTS]).expand(2, LENGTH)
    packed = {"input_ids": ids, "position_ids": positions}

    def first(**inputs):
        return lambda model: _floats(model(**inputs))[:1]

    def alone(model):
        pieces = [first(input_ids=x)(model)[0] for x in ids.split(DOCUMENTS, dim=1)]
        return [torch.cat(pieces, dim=1)]

    # `eager` finds no documents beside a cache or a mask of ones, and in some models never does.
    plain = first(**packed, use_cache=False)
    cached = first(**packed, use_cache=True, attention_mask=torch.ones_like(ids))
    return {"packed": Case(plain, plain, alone), "packed with a cache": Case(cached, plain, alone)}


def cases(model, inputs):
    runs = {"unpadded": _forward(inputs), "weights": _weights(inputs)}
    if "attention_mask" in _arguments(model):
        runs |= {f"{x}-padded": _forward(_padded(inputs, x)) for x in ("left", "right")}
    if model.can_generate():
        prompt = _padded(inputs, "left") if "input_ids" in inputs else inputs
        runs |= {"generation": _generate(prompt, None), "static cache": _generate(prompt, "static")}
    takes_images = "input_ids" in inputs and hasattr(model, "get_image_features")
    if takes_images and (batch := _with_images(model, inputs)):
        runs["images"] = _forward(_padded(batch, "left"))
    found = {name: Case(run, run) for name, run in runs.items()}
    if set(inputs) == {"input_ids"} and "position_ids" in _arguments(model):
        found |= _packed_cases(inputs["input_ids"])
    return found


def _difference(results, expected):
    """The largest, in proportion to each result's largest value."""
    if [x.shape for x in results] != [x.shape for x in expected]:
        return torch.inf
    worst = 0.0
    for x, y in zip(results, expected, strict=True):
        x, y = x[y.isfinite()], y[y.isfinite()]
        if y.numel():
            error = (x - y).abs().max() / y.abs().max().clamp(min=1e-6)
            worst = max(worst, error.nan_to_num(torch.inf).item())
    return worst


def _seeded(run, model):
    torch.manual_seed(0)
    return run(model)


def _describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {str(error)[:300]}"


def _without_blind_queries(softmax):
    """`eager` gives a query that sees no key a mean of values, later ones too. We give 0."""

    def selecting(x, *args, **kwargs):
        return softmax(x, *args, **kwargs) * (x.amax(-1, keepdim=True) > -1e30)

    return mock.patch.object(F, "softmax", selecting)


@contextmanager
def _with_boolean_masks_applied(model):
    """`eager` adds a boolean mask to the scores. We hide what is False, as `sdpa` does."""

    def additive(x):
        is_mask = isinstance(x, torch.Tensor) and x.dtype is torch.bool and x.ndim == 4
        return torch.where(x, 0, torch.finfo().min) if is_mask else x

    def convert(layer, args, kwargs):
        return tuple(map(additive, args)), {name: additive(x) for name, x in kwargs.items()}

    with ExitStack() as hooks:
        for layer in filter(calls_interface, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(convert, with_kwargs=True))
        yield


def _outcome(case, ours, eager):
    """None if `eager` cannot run the case."""
    try:
        expected = _seeded(case.reference, eager)
    except Exception:
        return None
    if not any(x.isfinite().any() for x in expected):
        return None
    try:
        results = _seeded(case.run, ours)
    except Exception as error:
        return f"failed: {_describe(error)}"
    if (difference := _difference(results, expected)) <= TOLERANCE:
        return "same"
    if case.alone and _difference(results, _seeded(case.alone, eager)) <= TOLERANCE:
        return "same: as each document alone"
    for note, correction in (
        ("with 0 for queries that see no key", _without_blind_queries(F.softmax)),
        ("with boolean masks applied", _with_boolean_masks_applied(eager)),
    ):
        with correction:
            if _difference(results, _seeded(case.reference, eager)) <= TOLERANCE:
                return f"same: {note}"
    return f"wrong: by {difference:.2g}"


@torch.no_grad()
def compare(name):
    """The architecture's verdict, with the outcome of each case or else a reason."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            eager, config, inputs = tiny_model(name)
        except CannotShrink as error:
            return {"verdict": "not shrunk", "reason": str(error)}
        try:
            ours = build(type(eager), config, "attentiongrid")
        except Exception as error:
            return {"verdict": "failed", "reason": _describe(error)}
        with mock.patch.object(adapter, "attention", wraps=adapter.attention) as kernel:
            outcomes = {x: _outcome(case, ours, eager) for x, case in cases(eager, inputs).items()}
    outcomes = {case: x for case, x in outcomes.items() if x is not None}
    said = [str(x.message) for x in caught if str(x.message).startswith("attentiongrid:")]
    kinds = {x.partition(":")[0] for x in outcomes.values()}
    if "unpadded" not in outcomes:
        return {"verdict": "not shrunk", "reason": "eager gives no finite result"}
    if faults := kinds - {"same"}:
        verdict = max(faults)
    elif len(said) > 1 or (kernel.called and any("does not use" in x for x in said)):
        verdict = "misreported"
    elif kernel.called:
        verdict = "same, partly on our kernels" if said else "same, on our kernels"
    else:
        verdict = "same, on its own code" if said else "misreported"
    return {"verdict": verdict, "cases": outcomes, "warnings": said}
