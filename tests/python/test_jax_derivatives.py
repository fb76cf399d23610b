"""Forward-mode and second derivatives under JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import AttentionGrid.jax as agj
from AttentionGrid import patterns, reference
from cases import DIFFERENTIABLE, OPTIONS, Shape, draw_options
from derivatives import all_derivatives, draw_like
from jax_support import assert_close, normal, to_jax


def in_jax(function, inputs):
    """What `all_derivatives` finds, in its order."""
    tensors = tuple(inputs.values())
    point, first, second = map(to_jax, (tensors, draw_like(tensors, 1), draw_like(tensors, 2)))

    def call(*arrays):
        results = function(**dict(zip(inputs, arrays, strict=True)))
        results = results if isinstance(results, tuple) else (results,)
        return tuple(jnp.where(x == -jnp.inf, 0, x) for x in results)

    def gradients(*x):
        results, pull = jax.vjp(call, *x)
        return pull(to_jax(draw_like([torch.empty(y.shape) for y in results], 3)))

    def find(*point):
        once, twice = jax.jvp(lambda *x: jax.jvp(call, x, first)[1], point, second)
        return [*once, *twice, *jax.jvp(gradients, point, first)[1]]

    return jax.jit(find)(*point)


@pytest.mark.parametrize("weights", [False, True])
def test_all_options(weights):
    shape = Shape(nq=20, nk=31)
    names = {*OPTIONS} - {"dropout", "return_lse" if weights else ""}
    ours, theirs = draw_options(names, shape, "cpu")
    inputs = dict(zip("qk" if weights else "qkv", shape.draw("cpu"), strict=False))
    inputs |= {name: ours[name] for name in DIFFERENTIABLE}
    function = agj.attention_weights if weights else agj.attention

    def formula(**x):
        return reference.weights(**theirs | x)[0] if weights else reference.attention(**theirs | x)

    found = in_jax(partial(function, **{k: to_jax(x) for k, x in ours.items()}), inputs)
    assert_close(found, [*all_derivatives(formula, inputs, torch.float64).values()])


def ours(x):
    """On [B, N, H, D], in two parts that are merged."""
    q, even = agj.rotary_embedding(x, layout="BNHD"), jnp.arange(x.shape[1])[None] % 2 == 0
    parts = [
        agj.attention(q, x, x, patterns.padding(kept), return_lse=True, layout="BNHD")
        for kept in (even, ~even)
    ]
    out, _ = agj.merge_attention([y.swapaxes(1, 2) for y, _ in parts], [y for _, y in parts])
    return jnp.sin(out).sum()


def theirs(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    turned = jax.lax.complex(x[..., :half], x[..., half:]) * jnp.exp(1j * angles)
    q = jnp.concatenate([turned.real, turned.imag], -1)
    return jnp.sin(jax.nn.dot_product_attention(q, x, x)).sum()


def scanned(f):
    return lambda x: jax.lax.scan(lambda y, _: (y + f(y) / 9, None), x, length=2)[0].sum()


def transposed_twice(f, x):
    push = jax.linearize(jax.grad(f), x)[1]
    return jax.linear_transpose(lambda u: jax.linear_transpose(push, x)(u)[0], x)(x)


WAYS = {
    "hessian": lambda f, x: jax.hessian(f)(x),
    "jacrev of jacrev": lambda f, x: jax.jacrev(jax.jacrev(f))(x),
    "jacrev of jacfwd": lambda f, x: jax.jacrev(jax.jacfwd(f))(x),
    "jacfwd of jacfwd": lambda f, x: jax.jacfwd(jax.jacfwd(f))(x),
    "hessian of vmap": lambda f, x: jax.hessian(lambda y: jax.vmap(f)(y).sum())(jnp.stack([x, -x])),
    "checkpoint in scan": lambda f, x: jax.hessian(scanned(jax.checkpoint(f)))(x),
    "linear_transpose": transposed_twice,
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way(way):
    (x,) = normal((1, 3, 2, 4))
    assert_close(*(jax.jit(partial(WAYS[way], f))(x) for f in (ours, theirs)))


def test_without_jit_and_through_the_lse_alone():
    (x,) = normal((1, 1, 3, 4))

    def lse(x):
        return agj.attention(x, x, x, scale=1.0, return_lse=True)[1].sum()

    def formula(x):
        return jax.nn.logsumexp(x @ x.mT, -1).sum()

    with jax.disable_jit():
        found = jax.jvp(jax.grad(lse), (x,), (x,))
    assert_close(found, jax.jit(lambda x: jax.jvp(jax.grad(formula), (x,), (x,)))(x))


def test_grad_runs_no_tangent():
    (x,) = normal((1, 2, 3, 4))
    text = jax.jit(jax.grad(lambda x: agj.attention(x, x, x).sum())).lower(x).as_text()
    assert text.count("custom_call @attentiongrid") == 2


def test_derivatives_that_do_not_exist():
    (x,) = normal((1, 2, 4, 4))

    def total(x):
        return agj.attention(x, x, x).sum()

    def pooled(x):
        return agj.hierarchical_attention(x, x, x, block_size=2).sum()

    for outer in (jax.jacfwd, jax.jacrev):
        with pytest.raises(NotImplementedError, match=r"^attention: third derivatives"):
            jax.eval_shape(outer(jax.hessian(total)), x)
        with pytest.raises(NotImplementedError, match=r"^hierarchical_attention: second"):
            jax.eval_shape(outer(jax.grad(pooled)), x)
    with pytest.raises(NotImplementedError, match=r"^hierarchical_attention: .* forward-mode"):
        jax.jvp(pooled, (x,), (x,))
    traced = jax.jit(lambda x: jax.jvp(total, (x,), (x,))).trace(x)
    with pytest.raises(NotImplementedError, match=r"^attention: .* only on the CPU"):
        traced.lower(lowering_platforms=("cuda",))
