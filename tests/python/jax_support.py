"""Carries tensors between PyTorch and JAX, so that the float64 references serve both."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from AttentionGrid import patterns

# The tests spend their time in XLA's compiler, and not in what it makes.
jax.config.update("jax_disable_most_optimizations", True)


def to_jax(x):
    """Converts a tensor, a pattern or a tuple, and leaves anything else as it is."""
    if isinstance(x, patterns.Pattern):
        return patterns.Pattern(x.codes, tuple(map(to_jax, x.tensors)))
    if isinstance(x, tuple):
        return tuple(map(to_jax, x))
    if not isinstance(x, torch.Tensor):
        return x
    if x.dtype is torch.bfloat16:
        return to_jax(x.float()).astype(jnp.bfloat16)
    return jnp.array(x.detach().numpy())


def to_torch(x):
    if x.dtype == jnp.bfloat16:
        return to_torch(x.astype(jnp.float32)).bfloat16()
    return torch.from_numpy(np.array(x))


def in_torch(function, **constants):
    """A JAX function of keywords as a differentiable function of tensors."""
    constants = {name: to_jax(x) for name, x in constants.items()}

    def call(**inputs):
        def positional(*arrays):
            results = function(**dict(zip(inputs, arrays, strict=True)), **constants)
            return results if isinstance(results, tuple) else (results,)

        class Bridge(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *tensors):
                results, ctx.pull_back = jax.vjp(positional, *map(to_jax, tensors))
                return tuple(map(to_torch, results))

            @staticmethod
            def backward(ctx, *upstream):
                return tuple(map(to_torch, ctx.pull_back(tuple(map(to_jax, upstream)))))

        if torch.is_grad_enabled():
            return Bridge.apply(*inputs.values())
        return tuple(map(to_torch, positional(*map(to_jax, inputs.values()))))

    return call


def normal(*shapes, seed=0):
    """One float32 array for each shape."""
    generator = np.random.default_rng(seed)
    return [jnp.asarray(generator.standard_normal(shape, np.float32)) for shape in shapes]


def with_gradients(function):
    """Also returns the gradients of the arguments under a fixed, uneven upstream gradient."""

    def call(*arguments):
        results, pull_back = jax.vjp(function, *arguments)
        upstream = jax.tree.map(lambda x: normal(x.shape, seed=1)[0].astype(x.dtype), results)
        return results, pull_back(upstream)

    return call


def assert_close(ours, expected, tolerance=2e-5):
    """For pytrees; the tolerance is relative to each array's largest value, or to 1."""

    def compare(x, y):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        size = np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(x, y, 0, tolerance * size, equal_nan=False, strict=True)

    jax.tree.map(compare, ours, expected)


def assert_equal(ours, expected):
    assert_close(ours, expected, 0)
