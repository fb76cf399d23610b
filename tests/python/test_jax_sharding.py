"""Explicit meshes, and JAX's strict and debugging flags."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import AttentionGrid.jax as ag
from AttentionGrid.jax import blockwise
from AttentionGrid.jax.blockwise import chunks


def normal(*shapes):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(x, np.float32)) for x in shapes]


def with_gradients(function, *arrays):
    def loss(*xs):
        return jnp.square(out := function(*xs)).sum(), out

    gradients, out = jax.grad(loss, tuple(range(len(arrays))), has_aux=True)(*arrays)
    return out, *gradients


def assert_alike(got, expected):
    for x, y in zip(got, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


def ops_on(mesh):
    def check(ours, arrays, specs, out_spec, theirs=None, context=True):
        expected = jax.jit(partial(with_gradients, theirs or ours))(*arrays)
        placed = jax.device_put(arrays, [NamedSharding(mesh, x) for x in specs])
        with jax.set_mesh(mesh) if context else nullcontext():
            got = jax.jit(partial(with_gradients, ours))(*placed) if context else [ours(*placed)]
        assert_alike(got, expected[: len(got)])
        for x, spec in zip(got, [out_spec, *specs], strict=False):
            assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim), (
                x.sharding,
                spec,
            )

    both, by_token = P("data", None, "model"), P("data", "model")
    arrays = normal((2, 8, 4, 8), (2, 8, 2, 8), (2, 8, 2, 8), (1, 4, 8, 8))
    options = {"is_causal": True, "query_seq_lengths": np.array([8, 5], np.int32)}
    ours, theirs = (partial(x.dot_product_attention, **options) for x in (ag, jax.nn))
    check(ours, arrays, [both] * 3 + [P()], both, theirs)
    check(ours, arrays, [both] * 3 + [P()], both, theirs, context=False)
    check(ours, arrays, [by_token] * 3 + [P()], P("data"), theirs)

    heads = P("data", "model")
    qkv = normal((2, 4, 8, 8), (2, 1, 8, 8), (2, 1, 8, 8), (4,))
    pattern = ag.patterns.documents(jnp.arange(16).reshape(2, 8) // 3)

    def with_sinks(q, k, v, sinks):
        q = ag.rotary_embedding(q, 3)
        parts = ag.attention(q, k, v, pattern, sinks=sinks, return_lse=True)
        return ag.merge_attention([parts[0], q], [parts[1], 2 * parts[1]])[0]

    check(with_sinks, qkv, [heads, P("data"), P("data"), P()], heads)
    check(ag.aft, normal(*[(2, 8, 4)] * 3), [P("data")] * 3, P("data"))
    check(partial(ag.soft_top_k, k=2), normal((2, 8, 4)), [by_token], by_token)
    check(ag.aft_conv, normal(*[(2, 4, 4, 2)] * 3, (2, 3, 3)), [both] * 3 + [P()], P("data"))
    targets = np.arange(16, dtype=np.int32).reshape(2, 8) % 5
    loss = partial(ag.linear_cross_entropy, targets=targets, label_smoothing=0.1)
    check(loss, normal((2, 8, 4), (6, 4)), [P("data"), P("model")], P())

    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((2, 2, 32, 1)), heads)
        out = np.asarray(ag.attention(x, x, x, dropout=0.5, dropout_rng=jax.random.key(0)))
        assert len(np.unique(out.reshape(4, 32), axis=0)) == 4
        assert "all-gather" not in jax.jit(ag.attention).lower(x, x, x).compile().as_text()


def blockwise_on(mesh):
    chunks.LEAST_TOKENS = 4
    (x,) = normal((2, 10, 8))
    tokens = jnp.arange(20).reshape(2, 10) % 6

    def model(adapted):
        block = blockwise.BlockwiseParallelJax(4, 4, 8, 2, 2, 16, max_position_embeddings=12)
        head = blockwise.Blockwise_LM_Head(6, 4, hidden_size=8)
        if adapted:  # A random stream keeps them out of chunks.
            dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))
            block.fc_in = nnx.Sequential(block.fc_in, dropout)
            head.lm_head = nnx.Sequential(head.lm_head, dropout)
        return nnx.List([block, head])

    @nnx.jit
    def run(layers, x, tokens):
        def loss(layers, x):
            y = layers[0](x, tokens, tokens)
            z = blockwise.blockwise_compute_ffn(layers[0], y, 4)
            logs = layers[1](blockwise.blockwise_compute_ffn(jnp.tanh, z, 4))
            loss, accuracy = blockwise.blockwise_cross_entropy(logs, tokens, tokens)
            return loss, (y, loss, accuracy)

        gradients, results = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layers, x)
        cached = layers[0](x, tokens, init_cache=True), layers[0](x[:, :2])
        return jax.tree.leaves((results, gradients[::-1], cached))

    for adapted, spec, of_kernels in (
        (False, P("data", "model"), P("data", "model")),
        (True, P("model", "data"), P()),
    ):
        expected = run(model(adapted), x, tokens)
        with jax.set_mesh(mesh):
            layers = model(adapted)
            layers = jax.tree.map(
                lambda w, split=of_kernels: jax.device_put(w, split if w.ndim == 2 else P()), layers
            )
            got = run(layers, *jax.device_put((x, tokens), spec))
        assert_alike(got, expected)
        for array in (got[0], got[3]):  # The block's output and the gradient of its input.
            assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)

    with jax.set_mesh(mesh):
        block = blockwise.BlockwiseParallelJax(4, 4, 8, 2, 2, 16, attn_pdrop=0.5, resid_pdrop=0.5)
        twins = jax.device_put(x[jnp.array([0, 0])], P("data"))
        assert not np.allclose(*np.asarray(block(twins, deterministic=False)))
        assert (
            "all-gather" not in jax.jit(lambda f, x: f(x)).lower(block, twins).compile().as_text()
        )


@pytest.mark.parametrize("check", [ops_on, blockwise_on])
def test_explicit_meshes(check):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, __file__, check.__name__]
    subprocess.run(command, env=environment, check=True, timeout=300)


def test_strict_and_debugging_flags():
    dtype = jnp.bfloat16  # It is the one that needs promotions.
    q, k, v, bias = (x.astype(dtype) for x in normal(*[(2, 6, 2, 8)] * 3, (1, 2, 6, 6)))
    lengths, mask = jnp.array([6, 3]), jnp.ones((2, 1, 6, 6), bool)
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "mask": mask}
    options |= {"is_causal": True, "local_window_size": 2}
    positions, weight, targets = jnp.asarray(2), q[0, :, 0], jnp.zeros((2, 6, 2), int)
    with (
        jax.debug_infs(True),
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        got = with_gradients(partial(ag.dot_product_attention, **options), q, k, v, bias)
        for function in (
            lambda x: ag.attention(
                x, k, v, ag.patterns.keep(mask[:, :, 0, :2] ^ True, mask[0, 0, 0, :2])
            ),
            lambda x: ag.rotary_embedding(x, positions),
            lambda x: ag.linear_cross_entropy(x, weight, targets, weight[:, 0]),
            lambda x: jax.jit(lambda scale: ag.attention(x, k, v, scale=scale))(x[0, 0, 0, 0]),
        ):
            assert all(jnp.isfinite(x).all() for x in with_gradients(function, q))
    theirs = partial(jax.nn.dot_product_attention, **options)
    exact = jax.jit(partial(with_gradients, theirs))(*(x.astype(float) for x in (q, k, v, bias)))
    for x, y in zip(got, exact, strict=True):
        assert abs(x.astype(float) - y).max() < 4 * jnp.finfo(dtype).eps * abs(y).max()


if __name__ == "__main__":
    globals()[sys.argv[1]](jax.make_mesh((2, 2), ("data", "model")))
