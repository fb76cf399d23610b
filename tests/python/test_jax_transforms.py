"""AttentionGrid.jax under JAX's transforms, its errors, and what it imports."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import AttentionGrid.jax as agj
from AttentionGrid import patterns
from jax_support import assert_close, assert_equal, normal, with_gradients
from test_process import run

pytestmark = pytest.mark.usefixtures("jax_device")

SHAPE = (2, 4, 40, 8)


@pytest.mark.parametrize("axes", [(0, 0, 0, 0, 0), (2, None, None, None, 0), (None, 1, 1, 0, None)])
def test_vmap_equals_a_loop(axes):
    @with_gradients
    def attend(q, k, v, sinks, ids):
        pattern = patterns.documents(ids[:, 0] > 0)
        return agj.attention(q, k, v, pattern, sinks=sinks, return_lse=True)

    shapes = (SHAPE, SHAPE, SHAPE, (4,), (2, 1, 40))
    stacks = normal(*[(5, *shape) for shape in shapes])
    pairs = list(zip(stacks, axes, strict=True))
    mapped = [x[0] if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]
    loop = [attend(*[x[0 if axis is None else i] for x, axis in pairs]) for i in range(5)]
    expected = jax.tree.map(lambda *samples: jnp.stack(samples), *loop)
    assert_equal(jax.jit(jax.vmap(attend, axes))(*mapped), expected)


def test_the_gradient_of_nested_vmaps_sums_over_shared_arguments():
    def pairs(attend):
        return jax.vmap(jax.vmap(attend, (0, None, None)), (None, 0, None))

    arrays = normal((3, *SHAPE), (2, *SHAPE), SHAPE)
    ours, theirs = (with_gradients(pairs(x.dot_product_attention)) for x in (agj, jax.nn))
    assert_close(jax.jit(ours)(*arrays), jax.jit(theirs)(*arrays))


def test_each_mapped_key_has_its_own_dropout():
    (x,), keys = normal(SHAPE), jax.random.split(jax.random.key(0), 3)

    def attend(key):
        return agj.attention(x, x, x, dropout=0.5, dropout_rng=key)

    assert_equal(jax.vmap(attend)(keys), jnp.stack([attend(key) for key in keys]))


def test_checkpoint_in_a_scan():
    def stack(attend):
        @jax.checkpoint
        def layer(x, bias):
            return x + attend(x, x, x, bias, is_causal=True), None

        return jax.jit(with_gradients(lambda x, biases: jax.lax.scan(layer, x, biases)[0]))

    arrays = normal((2, 20, 2, 8), (3, 20, 20))
    assert_close(*(stack(x.dot_product_attention)(*arrays) for x in (agj, jax.nn)))


def test_only_the_lse_has_an_upstream_gradient():
    q, k = normal(SHAPE, SHAPE)
    ours = with_gradients(lambda q: agj.attention(q, k, k, scale=1, return_lse=True)[1])
    assert_close(ours(q), with_gradients(lambda q: jax.nn.logsumexp(q @ k.mT, -1))(q))


def test_training_is_two_calls_with_no_copy_and_no_gradient_of_a_constant_bias():
    def step(q, k, v, bias, upstream):
        out, pull_back = jax.vjp(lambda *x: agj.dot_product_attention(*x, bias), q, k, v)
        return out, pull_back(upstream)

    x, bias = jnp.ones((1, 512, 2, 64)), jnp.ones((512, 512))
    compiled = jax.jit(step).lower(x, x, x, bias, x).compile()
    targets = re.findall(r'custom_call_target="(\w+)"', compiled.as_text())
    assert targets == ["attentiongrid_attention", "attentiongrid_attention_backward"]
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


def test_several_python_threads_at_once():
    train = jax.jit(with_gradients(lambda x: agj.attention(x, x, x, causal=True)))
    cases = normal(*[(1, 3, 300, 32)] * 12)
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(train, cases)), list(map(train, cases)))


def test_derivatives_that_do_not_exist():
    (x,) = normal(SHAPE)

    def total(x, **options):
        return agj.attention(x, x, x, **options).sum()

    with pytest.raises(ValueError, match="alibi_slopes must be constant"):
        jax.grad(lambda slopes: total(x, alibi_slopes=slopes))(jnp.ones(4))
    with pytest.raises(NotImplementedError, match="aft_decode: has no gradient"):
        jax.grad(lambda x: agj.aft_decode(x, x, x)[0].sum())(x[0])


X = jnp.zeros(SHAPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": X[..., :7]}, r"k must have shape \[B=2, Hkv, Nk, D=8\], got \[2, 4, 40, 7\]"),
        ({"q": X[0, 0, 0, 0]}, "q must have shape"),
        ({"q": X[0], "layout": "BNHD"}, r"q must have shape \[B, N, H, D\]"),
        ({"v": X.astype(jnp.bfloat16)}, "v must be float32, got bfloat16"),
        ({"v": None}, "v must be a JAX or NumPy array, got NoneType"),
        ({"mask": X[..., :1]}, "mask must be bool, got float32"),
        ({"mask": X.astype(jnp.int8)}, "mask must be .*, got int8"),
        ({"bias": X}, "bias must broadcast to"),
        ({"bias": X[None, None]}, "bias must have fewer axes"),
        ({"pattern": X > 0}, "pattern must come from"),
        ({"pattern": patterns.padding(jnp.ones((2, 39), bool))}, r"key_mask.*39"),
        ({"causal": 1}, "causal must be True or False, got 1"),
        ({"scale": "1"}, "scale must be a plain Python value"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"dropout": 0.1}, "dropout_rng must be a key"),
        ({"layout": "NBHD"}, "layout must be"),
    ],
)
def test_a_bad_argument_is_named_while_tracing(arguments, message):
    with pytest.raises((ValueError, TypeError), match=f"^attention: .*{message}"):
        jax.eval_shape(partial(agj.attention, **{"q": X, "k": X, "v": X} | arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: agj.aft(X, X, X), "aft: q must have shape"),
        (lambda: agj.aft(X[0], X[0], X[0], band=X[0, 0]), "aft: band must"),
        (lambda: agj.aft_conv(X, X[:, 1:], X, X[0]), "aft_conv: k must"),
        (lambda: agj.hierarchical_attention(X, X, X, 0), "block_size must"),
        (lambda: agj.hierarchical_attention(X[0, 0], X, X), "q must have shape"),
        (lambda: agj.fused_landmark_attention(X, X, X, X > 0), "is_mem must"),
        (lambda: agj.merge_attention([X], [X]), "lse"),
        (lambda: agj.rotary_embedding(X, rotary_dim=3), "rotary_dim"),
        (lambda: agj.soft_top_k(X, 2, mask=jnp.ones(3, bool)), "soft_top_k: mask must"),
        (lambda: agj.dot_product_attention(X, X[..., 1:], X), r"key must .* \[2, any, any, 8\]"),
        (lambda: agj.dot_product_attention(X, X, X, query_seq_lengths=3), "query_seq_lengths"),
        (lambda: agj.dot_product_attention(X, X, X, implementation="x"), "implementation"),
    ],
)
def test_the_other_ops_name_a_bad_argument(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_a_bad_value_in_one_sample_is_an_error_at_run_time(jax_device):
    if jax_device.type != "cpu":
        pytest.skip("values are checked on the CPU only")
    attend = jax.jit(jax.vmap(lambda lengths: agj.attention(X, X, X, kv_lengths=lengths)))
    lengths = jnp.ones((8, 2), int)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"kv_lengths must.*41"):
        attend(lengths.at[5, 1].set(41)).block_until_ready()
    assert_equal(attend(lengths)[0], X)


def test_jax_users_import_no_torch_start_no_thread_and_may_shard():
    code = """
import os, sys, jax, jax.numpy as jnp, numpy as np
import AttentionGrid as ag
from jax.sharding import PartitionSpec as P

pattern = ag.patterns.window(99) & ag.patterns.padding(jnp.arange(256) > 3)
x, sinks = jax.random.normal(jax.random.key(0), (2, 4, 256, 32)), jnp.ones(4)
attend = lambda x, sinks: ag.jax.attention(x, x, x, pattern, sinks=sinks)
gradient = lambda f: jax.jit(jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1)))
compiled = gradient(attend).lower(x, sinks).compile()
threads = set(os.listdir("/proc/self/task"))
expected = jax.block_until_ready(compiled(x, sinks))
assert set(os.listdir("/proc/self/task")) <= threads

mesh = jax.sharding.Mesh(jax.devices("cpu"), ("batch",))
sharded = jax.shard_map(attend, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
for ours, theirs in zip(gradient(sharded)(x, sinks), expected):
    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)

assert ag.patterns.causal().density(3, 3) == 6 / 9
assert ag.patterns.causal().to_dense(3, 3).sum() == 6
ag.BlockwiseParallelJax, ag.blockwise_cross_entropy(x, jnp.zeros(x.shape[:3], int))
assert "torch" not in sys.modules
"""
    run(code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


def test_torch_users_import_no_jax():
    code = """
import inspect, sys, AttentionGrid as ag
pattern = ag.patterns.causal()
import torch
x = torch.randn(1, 2, 9, 8)
ag.attention(x, x, x, pattern & ag.patterns.padding(torch.ones(9, dtype=bool)))
assert torch.utils._pytree.tree_leaves(pattern) == []
inspect.getmembers(ag)
assert not {"jax", "jaxlib", "flax"} & set(sys.modules)
"""
    run(code)
