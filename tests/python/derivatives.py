"""Every kind of derivative of a function, for comparing with its formula's."""

import torch
from torch import func

from AttentionGrid import reference


def draw_like(tensors, seed):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(x.shape, generator=generator).bfloat16().half().to(x) for x in tensors)


def on_tuples(function, names):
    def call(*tensors):
        results = function(**dict(zip(names, tensors, strict=True)))
        # The lse of a row that sees nothing is -inf, which finite differences cannot take.
        results = results if isinstance(results, tuple) else (results,)
        return tuple(x.masked_fill(x == -torch.inf, 0) for x in results)

    return call


def all_derivatives(function, inputs, dtype=None):
    """Those along one direction, along two, and of the gradients along one."""
    call, point = (
        on_tuples(function, inputs),
        tuple(x.to(dtype or x.dtype) for x in inputs.values()),
    )
    first, second = draw_like(point, 1), draw_like(point, 2)

    def tangents(*x):
        return func.jvp(call, x, first)[1]

    def gradients(*x):
        results, pull = func.vjp(call, *x)
        return pull(draw_like(results, 3))

    once, twice = func.jvp(tangents, point, second)
    found = {f"tangent {i}": x for i, x in enumerate(once)}
    found |= {f"second tangent {i}": x for i, x in enumerate(twice)}
    products = zip(inputs, func.jvp(gradients, point, first)[1], strict=True)
    return found | {f"Hessian product for {name}": x for name, x in products}


def assert_derivatives_match(function, formula, **inputs):
    """Within three times the error of the formula in the inputs' own dtype. In float64, where
    nothing is more exact than the formula, the two must agree to twelve digits."""
    ours, exact = all_derivatives(function, inputs), all_derivatives(formula, inputs, torch.float64)
    if next(iter(inputs.values())).dtype is torch.float64:
        torch.testing.assert_close(ours, exact, rtol=1e-12, atol=1e-12)
        return
    plain = all_derivatives(formula, inputs)
    for name, x in ours.items():
        reference.accuracy.assert_accurate(name, x, plain[name], exact[name], 3)


def assert_gradchecks_pass(function, **inputs):
    call = on_tuples(function, inputs)
    point = tuple(x.double().requires_grad_() for x in inputs.values())
    flags = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        call, point, check_forward_ad=True, check_batched_forward_grad=True, **flags
    )
    assert torch.autograd.gradgradcheck(call, point, check_fwd_over_rev=True, **flags)
