"""Label smoothing, class weights and the cap of `linear_cross_entropy`, in both frameworks."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch.nn import functional as F

import AttentionGrid as ag
from AttentionGrid import reference
from jax_support import to_jax, to_torch

OPTIONS = list(itertools.product([0.0, 0.2], [False, True], [None, 3.0]))


def problem(dtype, rows=(3, 11), classes=77):
    torch.manual_seed(0)
    leaves = [torch.randn(x, dtype=dtype) for x in ((*rows, 8), (classes, 8), (classes,))]
    targets = torch.randint(classes, rows).where(torch.rand(rows) < 0.8, -100)
    return [x.requires_grad_() for x in leaves], targets, torch.rand(classes, dtype=dtype) * 3


def plain(leaves, targets, reduction, label_smoothing, class_weight, softcap):
    logits = F.linear(*leaves).flatten(0, -2)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(logits, targets.flatten(), class_weight, **options)
    return loss.view(targets.shape) if reduction == "none" else loss


def with_gradients(loss, leaves):
    return loss, *torch.autograd.grad(loss.square().sum(), leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_equals_pytorchs_loss(dtype, reduction):
    leaves, targets, weights = problem(dtype)
    exact = [x.double() for x in leaves]
    for smoothing, weighs, softcap in OPTIONS:
        options = {"reduction": reduction, "label_smoothing": smoothing, "softcap": softcap}
        options["class_weight"] = weights.double() if weighs else None
        expected = with_gradients(plain(exact, targets, **options), exact)
        for function in (ag.linear_cross_entropy, reference.linear_cross_entropy):
            got = with_gradients(function(*leaves[:2], targets, leaves[2], **options), leaves)
            for x, y in zip(got, expected, strict=True):
                assert (x - y).abs().max() <= 32 * torch.finfo(dtype).eps * y.abs().max()


@pytest.mark.parametrize(("reduction", "rows"), [("mean", (3, 11)), ("none", (1, 301))])
def test_jax_equals_pytorchs_loss(reduction, rows):
    leaves, targets, weights = problem(torch.float32, rows, 9001)  # 301 rows are several chunks.
    options = {"reduction": reduction, "label_smoothing": 0.2, "softcap": 3.0}
    expected = with_gradients(plain(leaves, targets, class_weight=weights, **options), leaves)
    options["class_weight"] = to_jax(weights)

    def loss(hidden, weight, bias):
        return ag.jax.linear_cross_entropy(hidden, weight, to_jax(targets), bias, **options)

    value, pull = jax.vjp(loss, *map(to_jax, leaves))
    for x, y in zip((value, *pull(2 * value)), expected, strict=True):
        assert (to_torch(x) - y).abs().max() <= 1e-5 * y.abs().max()


def test_jax_equals_optax():
    (hidden, weight, _), targets, _ = problem(torch.float32)
    hidden, weight, targets = to_jax((hidden, weight, targets.clamp(min=0)))
    labels = optax.smooth_labels(jax.nn.one_hot(targets, len(weight)), 0.1)
    expected = optax.softmax_cross_entropy(hidden @ weight.T, labels).mean()
    got = ag.jax.linear_cross_entropy(hidden, weight, targets, label_smoothing=0.1)
    assert jnp.allclose(got, expected, rtol=1e-5)


def test_a_mean_over_no_weight_is_zero():
    leaves, targets, weights = problem(torch.float32)
    loss = ag.linear_cross_entropy(*leaves[:2], targets, class_weight=weights * 0)
    assert not any(x.any() for x in with_gradients(loss, leaves[:2]))


def test_bad_options_are_refused_by_name():
    leaves, targets, weights = problem(torch.float32)
    wrong = [("label_smoothing", x) for x in (-0.1, 1.5, torch.nan, "0.1")]
    wrong += [("softcap", x) for x in (0, torch.inf)]
    wrong += [("class_weight", x) for x in (weights[1:], weights.long())]
    for name, value in wrong:
        with pytest.raises(ValueError, match=name):
            ag.linear_cross_entropy(*leaves[:2], targets, **{name: value})
        with pytest.raises(ValueError, match=name):
            ag.jax.linear_cross_entropy(*to_jax((*leaves[:2], targets)), **{name: to_jax(value)})
    with pytest.raises(ValueError, match="class_weight must be constant"):
        ag.linear_cross_entropy(*leaves[:2], targets, class_weight=weights.requires_grad_())
    with pytest.raises(ValueError, match="targets"):
        ag.linear_cross_entropy(*leaves[:2], targets + 500, class_weight=weights.detach())
