"""The JAX block against the PyTorch block and plain float64 formulas, and its head and loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import AttentionGrid as ag
from jax_support import assert_close, assert_equal, normal, to_torch, with_gradients

pytestmark = pytest.mark.usefixtures("jax_device")

SMALL = {"q_chunk_size": 48, "k_chunk_size": 16, "hidden_size": 16, "num_heads": 2}
SMALL |= {"rotary_dim": 4, "intermediate_size": 24}


def make(**options):
    """A block whose biases and norms differ from their plain starting values."""
    block = ag.BlockwiseParallelJax(**SMALL | options)
    for seed, (_, parameter) in enumerate(nnx.to_flat_state(nnx.state(block, nnx.Param))):
        if parameter.ndim == 1:
            parameter[...] += normal(parameter.shape, seed=seed)[0] / 4
    return block


def as_state_dict(state):
    """Flax's parameters or gradients under PyTorch's names and in its shapes."""
    return {
        f"{layer}.{'bias' if name == 'bias' else 'weight'}": np.asarray(x[...]).T
        for (layer, name), x in nnx.to_flat_state(state)
    }


def plain_block(w, x, visible, positions, activation, causal):
    """The formula in PyTorch, with no chunks and all the scores."""
    functional, length = torch.nn.functional, x.shape[1]

    def norm(x, name):
        return functional.layer_norm(x, (16,), w[f"{name}.weight"], w[f"{name}.bias"])

    def rotated(x):
        angles = positions[:, None, :, None] * 10000.0 ** -(torch.arange(2).double() / 2)
        pairs = torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(pairs).flatten(3), x[..., 4:]], 3)

    a = norm(x, "attn_norm")
    q, k, v = ((a @ w[f"{n}_proj.weight"].T).unflatten(2, (2, 8)).transpose(1, 2) for n in "qkv")
    visible = visible & torch.ones(length, length, dtype=torch.bool).tril(0 if causal else length)
    scores = (rotated(q) @ rotated(k).mT / 8**0.5).masked_fill(~visible, -1e300)
    h = x + ((scores.softmax(3) * visible) @ v).transpose(1, 2).flatten(2) @ w["out_proj.weight"].T
    z = norm(h, "ffn_norm") @ w["fc_in.weight"].T + w["fc_in.bias"]
    gates = {
        "gelu": (1 + torch.erf(z / 2**0.5)) / 2,
        "gelu_new": (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
        "relu": z > 0,
        "silu": z.sigmoid(),
        "quick_gelu": (1.702 * z).sigmoid(),
    }
    return h + (z * gates[activation]) @ w["fc_out.weight"].T + w["fc_out.bias"]


@pytest.mark.parametrize(
    ("length", "rows", "activation", "causal", "policy"),
    [
        (731, 1, "gelu", True, "nothing_saveable"),  # Groups of heads, and uneven chunks.
        (731, 1, "gelu_new", False, "dots_saveable"),
        (30, 30, "relu", True, "everything_saveable"),
        (30, 30, "silu", False, "dots_with_no_batch_dims_saveable"),
        (30, 1, "quick_gelu", True, "nothing_saveable"),
    ],
)
def test_the_jax_block_the_torch_block_and_the_formula_agree(
    length, rows, activation, causal, policy
):
    options = {"activation_function": activation, "causal": causal, "policy": policy}
    x, upstream, mask = normal((3, length, 16), (3, length, 16), (3, 1, rows, length))
    mask, positions = mask + 1, jnp.asarray(np.random.default_rng(0).integers(0, 999, (3, length)))
    structure, state = nnx.split(make(**options))

    @jax.jit
    def run(state, x):
        y, pull_back = jax.vjp(lambda s, x: nnx.merge(structure, s)(x, mask, positions), state, x)
        return y, *pull_back(upstream)

    y, gradients, grad_x = run(state, x)
    ours = {"y": y, "x": grad_x} | as_state_dict(gradients)

    def in_torch(function, weights, dtype):
        leaves = {"x": to_torch(x).to(dtype).requires_grad_()} | weights
        y = function(leaves["x"])
        found = torch.autograd.grad(y, list(leaves.values()), to_torch(upstream).to(dtype))
        return {name: g.numpy() for name, g in zip(leaves, found, strict=True)} | {
            "y": y.detach().numpy()
        }

    weights = {name: torch.tensor(w) for name, w in as_state_dict(state).items()}
    twin = ag.BlockwiseParallel(**SMALL | options)
    twin.load_state_dict(weights)
    wide = {name: w.double().requires_grad_() for name, w in weights.items()}
    arguments = to_torch(mask) > 0, to_torch(positions)
    exact = in_torch(lambda x: plain_block(wide, x, *arguments, activation, causal), wide, float)
    theirs = in_torch(lambda x: twin(x, *arguments), dict(twin.named_parameters()), torch.float32)
    assert_close(ours, exact, 5e-6)
    assert_close(theirs, exact, 5e-6)


def test_it_runs_straight_after_construction():
    block = ag.BlockwiseParallelJax(
        q_chunk_size=64,
        k_chunk_size=64,
        hidden_size=768,
        num_heads=12,
        rotary_dim=32,
        intermediate_size=3072,
    )
    for batch, length, rows in ((1, 100, 100), (8, 128, 1)):
        (x,) = normal((batch, length, block.hidden_size))
        y = block.forward(x, jnp.ones((batch, 1, rows, length)), jnp.arange(length)[None])
        assert y.shape == x.shape
        assert jnp.isfinite(y).all()


def test_a_model_trains_with_optax():
    rngs = nnx.Rngs(0)
    block = ag.BlockwiseParallelJax(**SMALL, attn_pdrop=0.05, resid_pdrop=0.05, rngs=rngs)
    head = ag.Blockwise_LM_Head(8, 4, hidden_size=16, rngs=rngs)
    model = nnx.Sequential(nnx.Embed(8, 16, rngs=rngs), block, head)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    tokens = jax.random.randint(jax.random.key(0), (64, 6), 0, 8)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            embed, block, head = model.layers
            # Only attention can tell a later position what the first token was.
            first = jnp.broadcast_to(tokens[:, :1], tokens.shape)
            return ag.blockwise_cross_entropy(
                head(block(embed(tokens), deterministic=False)), first
            )

        results, gradients = nnx.value_and_grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        return results

    (first, _), *_, (last, accuracy) = [step(model, optimizer) for _ in range(150)]
    assert last < first / 5
    assert accuracy > 0.85


@pytest.mark.parametrize("float32_logits", [False, True])
def test_bfloat16_computes_with_float32_parameters(float32_logits):
    block, (x,) = make(dtype=jnp.bfloat16, float32_logits=float32_logits), normal((2, 20, 16))
    y = block(x, init_cache=float32_logits)
    assert (y.dtype, block.fc_in.kernel.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(y, make()(x), 2**-5)


def test_dropout_follows_rngs_and_not_the_chunks():
    (x,), options = normal((2, 1100, 16)), {"attn_pdrop": 0.2, "resid_pdrop": 0.3}
    block = make(**options)
    first = block(x, deterministic=False)
    assert_close(make(**options, q_chunk_size=2000)(x, deterministic=False), first)
    assert float((first == x).mean()) == pytest.approx(0.3**2, abs=0.01)
    assert not jnp.allclose(block(x, deterministic=False), first)
    block.eval()
    assert_close(block(x, deterministic=False), make()(x))


@pytest.mark.parametrize(("keys", "jit"), [("new", False), ("used", False), ("all", True)])
def test_decoding_from_the_cache_equals_the_full_pass(keys, jit, jax_device):
    block, (x,) = make(max_position_embeddings=10), normal((2, 9, 16))
    mask = jnp.arange(10) >= jnp.array([[0], [2]])
    expected = block(x, mask[:, :9])
    call = ag.BlockwiseParallelJax.forward
    call = nnx.jit(call, static_argnames="init_cache") if jit else call
    parts = []
    for start, end in ((0, 7), (7, 8), (8, 9)):
        part = {"new": mask[:, start:end], "used": mask[:, :end], "all": mask}[keys]
        parts.append(call(block, x[:, start:end], part, init_cache=start == 0))
    assert_close(jnp.concatenate(parts, 1), expected)
    if jax_device.type == "cpu" or not jit:
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"must .*10.*got 11"):
            call(nnx.clone(block), x[:, :2]).block_until_ready()
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="must"):
            call(nnx.clone(block), x[:, :1], mask[:, :5]).block_until_ready()
    block.clear_cache()
    assert_equal(block(x, mask[:, :9]), expected)


def test_training_memory_is_a_few_times_the_input_and_attention_runs_once():
    structure, state = nnx.split(ag.BlockwiseParallelJax(64, 64, 128, 4, None, 512))
    x = jax.ShapeDtypeStruct((1, 2**17, 128), jnp.float32)
    gradient = jax.grad(lambda state, x: (nnx.merge(structure, state)(x) ** 2).sum())
    compiled = jax.jit(gradient).lower(state, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * x.size
    assert compiled.as_text().count('custom_call_target="attentiongrid_attention"') == 1


def test_blockwise_attention_has_no_scale_of_its_own():
    def plain(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias, scale=1.0, is_causal=True)

    arrays = normal(*[(2, 21, 3, 8)] * 3, (2, 1, 21, 21))
    ours = partial(ag.blockwise_compute_attn, query_chunk_size=4, key_chunk_size=5)
    assert_close(*(jax.jit(with_gradients(f))(*arrays) for f in (ours, plain)))
    dropping = partial(ours, *arrays, attn_pdrop=0.5, dropout_rng=jax.random.key(0))
    assert_equal(dropping(deterministic=True), ours(*arrays))
    assert not jnp.allclose(dropping(), ours(*arrays))


def test_the_feed_forward_of_a_block_or_any_callable_in_chunks():
    block, (x,) = make(), normal((2, 23, 16))

    def plain(x):
        return block.fc_out(jax.nn.gelu(block.fc_in(block.ffn_norm(x)), approximate=False))

    expected = jax.jit(with_gradients(plain))(x)
    for cell in (block, plain):
        chunked = partial(ag.blockwise_compute_ffn, cell, chunk_size=5)
        assert_close(jax.jit(with_gradients(chunked))(x), expected)
    assert_close(ag.blockwise_compute_ffn(jnp.tanh, x, 99), jnp.tanh(x))


def test_a_cell_with_dropout_draws_anew_for_each_chunk_and_call():
    cell, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones((1, 2, 64))
    assert_equal(ag.blockwise_compute_ffn(cell, x, 1), x)
    calls = [ag.blockwise_compute_ffn(cell, x, 1, deterministic=False)[0] for _ in range(2)]
    assert len(np.unique(np.concatenate(calls), axis=0)) == 4


def test_the_head_takes_its_width_from_the_first_call():
    head, (x,) = ag.Blockwise_LM_Head(11, 100), normal((2, 1200, 6))
    with pytest.raises(ValueError, match="hidden_size must be given"):
        jax.eval_shape(head, x)
    logs = head(x)
    plain = with_gradients(lambda x: jax.nn.log_softmax(head.lm_head(x)))
    assert_close(jax.jit(with_gradients(head))(x), jax.jit(plain)(x))
    assert_close(ag.Blockwise_LM_Head(11, 7, hidden_size=6, probabilities=True)(x), jnp.exp(logs))


def test_the_loss_and_accuracy_are_means_over_valid_tokens():
    (logits,) = normal((2, 7, 5))
    tokens, valid = jnp.arange(14).reshape(2, 7) % 5, jnp.arange(7) < jnp.array([[7], [2]])

    def plain(logits):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return losses.mean(where=valid), (logits.argmax(2) == tokens).mean(where=valid)

    def ours(logits, valid=valid):
        junk = jnp.where(valid[..., None], logits, jnp.nan), jnp.where(valid, tokens, -7)
        return ag.blockwise_cross_entropy(*junk, valid * 1.0, chunk_size=3)

    assert_close(*(jax.jit(with_gradients(f))(logits) for f in (ours, plain)))
    nothing = jax.jit(with_gradients(partial(ours, valid=valid & False)))(logits)
    assert_equal(nothing, ((0, 0), (jnp.zeros_like(logits),)))


def test_a_loss_over_many_classes_of_which_only_the_target_is_possible():
    logits = jnp.full((1, 100_000), -jnp.inf).at[0, 77].set(3.0)
    loss = partial(ag.blockwise_cross_entropy, tokens=jnp.array([77]))
    assert_equal(jax.jit(with_gradients(loss))(logits), ((0, 1), (jnp.zeros_like(logits),)))


X = jnp.zeros((2, 5, 16))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: make(num_heads=3), "num_heads"),
        (lambda: make(q_chunk_size=0), "q_chunk_size"),
        (lambda: make(rotary_dim=10), "rotary_dim"),
        (lambda: make(policy="all"), "policy"),
        (lambda: make(activation_function="tanh"), "activation_function"),
        (lambda: make(resid_pdrop=2), "resid_pdrop"),
        (lambda: make(dtype=jnp.int32), "dtype"),
        (lambda: make()(X[0]), "hidden_states"),
        (lambda: make()(X, X), "attention_mask"),
        (lambda: make()(X, None, X[..., 0]), "position_ids"),
        (lambda: make(max_position_embeddings=4)(X, init_cache=True), "cached positions"),
        (lambda: ag.blockwise_compute_ffn(jnp.tanh, X, 0), "chunk_size"),
        (lambda: ag.blockwise_compute_attn(*[X[None]] * 3, attn_pdrop=0.1), "dropout_rng"),
        (lambda: ag.Blockwise_LM_Head(5, 2, hidden_size=3)(X), "hidden_states"),
        (lambda: ag.blockwise_cross_entropy(X, X[..., 0]), "tokens"),
        (lambda: ag.blockwise_cross_entropy(X, jnp.ones((2, 5), int), X), "valid"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises(ValueError, match=f"{name} (must|is .*; expected)"):
        call()


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj", "out_proj"])
@pytest.mark.parametrize("kind", ["bias", "lora"])
def test_a_replaced_projection_is_called(name, kind):
    block, merged = (ag.BlockwiseParallelJax(4, 4, 16, 2, None, 32) for _ in range(2))
    normal, rngs = nnx.initializers.normal(0.3), nnx.Rngs(1)
    x = jax.random.normal(jax.random.key(0), (2, 7, 16))
    plain = block(x)
    if kind == "lora":
        layer = nnx.LoRALinear(16, 16, lora_rank=2, b_initializer=normal, use_bias=False, rngs=rngs)
        getattr(merged, name).kernel[...] = layer(jnp.eye(16))
    else:
        layer = nnx.Linear(16, 16, bias_init=normal, rngs=rngs)
        setattr(merged, name, nnx.Sequential(layer))
    setattr(block, name, layer)
    expected = merged(x)
    assert jnp.abs(expected - plain).max() > 0.01
    assert jnp.abs(block(x, init_cache=kind == "lora") - expected).max() < 1e-4


class Counting(nnx.Module):
    """A wrapper with state."""

    def __init__(self, base):
        self.base, self.calls = base, nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        self.calls[...] += 1
        return self.base(x)


def test_a_wrapper_keeps_its_state_and_is_called_once():
    (x,), block = normal((40, 60, 16)), make()
    model = nnx.Sequential(block, head := ag.Blockwise_LM_Head(5, 4, hidden_size=16))
    expected = model(x), ag.blockwise_compute_ffn(block, x, 7)
    block.k_proj, block.fc_out, head.lm_head = wrappers = [
        Counting(y) for y in (block.k_proj, block.fc_out, head.lm_head)
    ]
    np.testing.assert_allclose(nnx.jit(lambda y: y(x))(model), expected[0], atol=1e-5)
    np.testing.assert_allclose(ag.blockwise_compute_ffn(block, x, 7), expected[1], atol=1e-5)
    assert [int(y.calls[...]) for y in wrappers] == [1, 2, 1]
