"""Compares one architecture on our kernels with its `eager` implementation."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map
from transformers import Cache, DynamicCache

import AttentionGrid
from AttentionGrid.integrations.transformers import attention as adapter
from AttentionGrid.integrations.transformers.traits import calls_interface
from tiny_models import HEADS, LENGTH, CannotShrink, build, image_inputs, tiny_model

AttentionGrid.integrations.transformers.register()

TOLERANCE = 1e-3  # Of the largest value in a result.
INT8_TOLERANCE = 0.05  # Its kernels round the queries too, and a value may round the other way.
DOCUMENTS = [7, 5]
PATTERN = AttentionGrid.patterns.window(2) | AttentionGrid.patterns.prefix(2)


class Case(NamedTuple):
    """Functions of a model. The first runs on our kernels and the others on `eager`."""

    run: Callable
    reference: Callable
    alone: Callable | None = None
    tolerance: float = TOLERANCE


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


def _generate(inputs, cache, **changes):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"cache_implementation": cache} if cache else {}
    options |= changes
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


def _swapped(run, **settings):
    return lambda model: run(AttentionGrid.swap_attention(copy.deepcopy(model), **settings))


def _update_and_round(cache, new_keys, *args, **kwargs):
    """What an int8 cache gives to the steps after the first."""
    held = Cache.update(cache, new_keys, *args, **kwargs)
    is_first = held[0].shape[2] == new_keys.shape[2]
    return held if is_first else AttentionGrid.dequantize_kv(*AttentionGrid.quantize_kv(*held))


def _swapped_cases(prompt):
    """Generation from the cache that appends in place; for text, under a pattern too."""
    greedy, beams = _generate(prompt, None), _generate(prompt, None, num_beams=2)
    found = {
        "in-place cache": Case(_swapped(greedy), greedy),
        "beams": Case(_swapped(beams), beams),
    }
    # The prompt is exact, so both sides choose the same token before the step that reads int8.
    short = _generate(prompt, None, max_new_tokens=2, min_new_tokens=2)
    rounded = mock.patch.object(DynamicCache, "update", _update_and_round)(short)
    found["int8"] = Case(_swapped(short, kv_dtype=torch.int8), rounded, tolerance=INT8_TOLERANCE)
    if set(prompt) != {"input_ids", "attention_mask"}:
        return found

    def masked(eager):
        with under_pattern(eager, PATTERN, prompt["attention_mask"]):
            return _forward(prompt)(eager)

    found["pattern"] = Case(_swapped(_forward(prompt), pattern=PATTERN), masked)
    long = _padded({"input_ids": prompt["input_ids"].repeat(1, 4)}, "left")
    runs = (_swapped(_generate(long, x), pattern=PATTERN) for x in (None, "dynamic"))
    return found | {"bounded cache": Case(*runs)}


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
    if model.can_generate():
        found |= _swapped_cases(prompt)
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


@contextmanager
def _with_ties_in_order():
    """An indexer gives many keys a score of 0, and `topk` leaves their order open."""

    def topk(x, k, dim=-1, largest=True, sorted=True):
        in_order = x.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk([y.narrow(dim, 0, k) for y in in_order])

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield


@contextmanager
def under_pattern(eager, pattern, real):
    """Adds `pattern`, counted from each row's first token in `real` [B, N], to the causal masks."""
    length = real.shape[1]
    tensors = tuple(x[..., :length] for x in pattern.tensors)
    if "blocks" in repr(pattern):
        tensors = pattern.tensors
    elif "mask" in repr(pattern):
        tensors = tuple(x[..., :length, :] for x in tensors)
    dense = type(pattern)(pattern.codes, tensors).to_dense(length, length, HEADS)
    starts = (real.cumsum(1) == 0).sum(1).tolist()
    visible = torch.cat([dense.roll((x, x), dims=(2, 3)) for x in starts])
    visible = visible[:, :1] if (visible == visible[:, :1]).all() else visible

    def narrow(x):
        is_mask = isinstance(x, torch.Tensor) and x.ndim == 4 and x.shape[2:] == (length, length)
        is_causal = is_mask and x.is_floating_point() and (x[..., -2, -1] < -1e30).all()
        return x.where(visible, torch.finfo().min) if is_causal else x

    def convert(layer, args, kwargs):
        return tree_map(narrow, (args, kwargs))

    with ExitStack() as hooks:
        for layer in filter(calls_interface, eager.modules()):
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
        is_refusal = str(error).startswith(("swap_attention:", "attentiongrid: the pattern"))
        return f"{'refused' if is_refusal else 'failed'}: {_describe(error)}"
    if (difference := _difference(results, expected)) <= case.tolerance:
        return "same"
    if case.alone and _difference(results, _seeded(case.alone, eager)) <= TOLERANCE:
        return "same: as each document alone"
    for note, correction in (
        ("with 0 for queries that see no key", _without_blind_queries(F.softmax)),
        ("with boolean masks applied", _with_boolean_masks_applied(eager)),
        ("with ties to the earlier key", _with_ties_in_order()),
    ):
        with correction:
            if _difference(results, _seeded(case.reference, eager)) <= case.tolerance:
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
        built = len(caught)
        with mock.patch.object(adapter, "attention", wraps=adapter.attention) as kernel:
            outcomes = {x: _outcome(case, ours, eager) for x, case in cases(eager, inputs).items()}
    outcomes = {case: x for case, x in outcomes.items() if x is not None}
    said = [str(x.message) for x in caught[:built] if str(x.message).startswith("attentiongrid:")]
    kinds = {x.partition(":")[0] for x in outcomes.values()}
    if "unpadded" not in outcomes:
        return {"verdict": "not shrunk", "reason": "eager gives no finite result"}
    if faults := kinds - {"same", "refused"}:
        verdict = max(faults)
    elif len(said) > 1 or (kernel.called and any("does not use" in x for x in said)):
        verdict = "misreported"
    elif kernel.called:
        verdict = "same, partly on our kernels" if said else "same, on our kernels"
    else:
        verdict = "same, on its own code" if said else "misreported"
    return {"verdict": verdict, "cases": outcomes, "warnings": said}
