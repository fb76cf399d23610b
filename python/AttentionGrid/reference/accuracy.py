"""How closely a kernel must match its formula."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def results_of(function: Callable[..., Any], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    results = function(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    return {f"result {index}": x for index, x in enumerate(results)}


def differentiate(
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor],
    dtype: torch.dtype | None = None,
    seed: int = 0,
) -> dict[str, Tensor]:
    """The results of `function(**inputs)` and the inputs' gradients under a random upstream one."""
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in inputs.items()}
    results = results_of(function, leaves)
    outputs, generator = list(results.values()), torch.Generator().manual_seed(seed)
    # Values that every dtype holds exactly.
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().half().to(x) for x in outputs]
    gradients = torch.autograd.grad(
        outputs, list(leaves.values()), upstream, materialize_grads=True
    )
    return {name: x.detach() for name, x in results.items()} | {
        f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)
    }


def relative_error(x: Tensor, exact: Tensor) -> float:
    """‖x - exact‖ / ‖exact‖, or the root mean square of `x` where it should be 0, as the gradient
    of q is with a single key."""
    norm = float(exact.norm())
    return float((x.to(exact) - exact).norm()) / (norm if norm > 1e-10 else x.numel() ** 0.5)


def largest_error(x: Tensor, exact: Tensor) -> float:
    """Infinite unless `x` is finite wherever `exact` is, and equal to it elsewhere."""
    errors = (x.double() - exact).abs().masked_fill(x == exact, 0).nan_to_num(torch.inf, torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def allowed_error(plain: Tensor, exact: Tensor, factor: float = 2) -> float:
    """`factor` times the largest error of plain PyTorch, plus a floor.

    The floor covers the cases in which plain PyTorch happens to be exact: one rounding of the
    largest value for 16-bit results, and a few for the accumulator's own dtypes.
    """
    finite = exact[exact.isfinite()].abs()
    size = max(finite.max().item() if finite.numel() else 0, 1)
    floor = size * torch.finfo(plain.dtype).eps * (1 if plain.dtype.itemsize == 2 else 16)
    return factor * largest_error(plain, exact) + floor


def assert_accurate(
    name: str, ours: Tensor, plain: Tensor, exact: Tensor, factor: float = 2
) -> None:
    """Raises AssertionError past the allowed error, under `python -O` too."""
    if ours.shape != exact.shape:
        raise AssertionError(f"{name}: shape {list(ours.shape)}, expected {list(exact.shape)}")
    error, allowed = largest_error(ours, exact), allowed_error(plain, exact, factor)
    if not allowed < torch.inf:
        raise AssertionError(f"{name}: plain PyTorch is not finite")
    if not error <= allowed:
        raise AssertionError(f"{name}: error {error:.3g}, allowed {allowed:.3g}")


def assert_all_accurate(
    ours: Mapping[str, Tensor],
    plain: Mapping[str, Tensor],
    exact: Mapping[str, Tensor],
    remark: str = "",
) -> None:
    """For what `differentiate` returns: twice the plain error for results, thrice for gradients."""
    for name, x in ours.items():
        factor = 2 if name.startswith("result") else 3
        assert_accurate(name + remark, x, plain[name], exact[name], factor)


def assert_matches(
    function: Callable[..., Any], formula: Callable[..., Any], **inputs: Tensor
) -> None:
    """Checks the results and gradients of `function` against `formula` in float64.

    Both take the inputs as keywords. Plain PyTorch is `formula` in the first input's dtype.
    `function` runs without gradients too, since that can take another kernel.
    """
    ours = differentiate(function, inputs)
    plain = differentiate(formula, inputs)
    exact = differentiate(formula, inputs, torch.float64)
    assert_all_accurate(ours, plain, exact)
    with torch.no_grad():
        assert_all_accurate(results_of(function, inputs), plain, exact, " without gradients")
