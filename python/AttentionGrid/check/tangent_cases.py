"""The family of cases for forward-mode derivatives. Their gradients are second derivatives."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import other_cases, softmax_cases
from .case import Case, Draw


def _tangent(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Each input also serves, with its last axis reversed, as its own tangent."""

    def call(**arguments: Any) -> Any:
        def of_inputs(*inputs: Tensor) -> Any:
            return function(**arguments | dict(zip(names, inputs, strict=True)))

        point = tuple(arguments[name] for name in names)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch's own.
            return torch.func.jvp(of_inputs, point, tuple(x.detach().flip(-1) for x in point))[1]

    return call


def tangents(draw: Draw) -> Iterator[Case]:
    cases = [*other_cases.rotary(draw)]
    if draw.device == "cpu":  # CUDA has only those of rotary embedding, which is linear.
        options = [x for x in softmax_cases.options(draw) if x.name in ("bias", "sinks", "weights")]
        cases += [*options, *other_cases.merge(draw)]
    for case in cases:
        function, formula = (_tangent(x, [*case.inputs]) for x in (case.function, case.formula))
        yield replace(case, function=function, formula=formula, trains="q" in case.inputs)


FAMILIES = [tangents]
