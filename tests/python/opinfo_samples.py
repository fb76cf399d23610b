"""Runs PyTorch's own samples for `scaled_dot_product_attention` under `enable()`.

Some have so few queries that they would stay with PyTorch, so they also run with the limits off.
"""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import AttentionGrid as ag
from AttentionGrid.switching import routing

(INFO,) = (x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.bfloat16: 2**-6,
    torch.float16: 2**-9,
}


def outcome(sample, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in (sample.input, *sample.args)]
    options = dict(sample.kwargs)
    if (mask := options.get("attn_mask")) is not None and mask.is_floating_point():
        options["attn_mask"] = mask.detach().to(dtype)
    out = INFO.op(*inputs, **options)
    return out, *torch.autograd.grad(out.sum(), inputs, materialize_grads=True)


def check(sample, dtype):
    exact, theirs = outcome(sample, torch.float64), outcome(sample, dtype)
    with ag.enable():
        ours = outcome(sample, dtype)
    assert (ours[0].dtype, ours[0].stride()) == (theirs[0].dtype, theirs[0].stride())
    if not sample.kwargs.get("dropout_p"):
        scale = max(x.norm() for x in exact)
        for x, y in zip(ours, exact, strict=True):
            assert (x - y).norm() <= TOLERANCES[dtype] * scale, sample
    elif dtype is torch.float64:  # Our dropout draws other numbers. INFO.op sets the seed.
        with ag.enable():
            run = partial(INFO.op, **sample.kwargs)
            assert torch.autograd.gradcheck(run, (sample.input, *sample.args), fast_mode=True)
            assert torch.autograd.gradgradcheck(run, (sample.input, *sample.args), fast_mode=True)


def check_all():
    for dtype in TOLERANCES:
        for sample in INFO.sample_inputs("cpu", dtype, requires_grad=True):
            check(sample, dtype)
    for wrong in INFO.error_inputs("cpu") if INFO.error_inputs_func else ():
        sample = wrong.sample_input
        with ag.enable(), pytest.raises(wrong.error_type, match=wrong.error_regex):
            INFO.op(sample.input, *sample.args, **sample.kwargs)


if __name__ == "__main__":
    check_all()
    with mock.patch.object(routing, "_reason_from_shape", return_value=None), ag.report() as r:
        check_all()
    print(r)
    assert r.calls["attention"] > 10 * r.passed_over.total()
