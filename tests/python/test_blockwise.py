from copy import deepcopy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.nn.functional import gelu, layer_norm, linear, relu, silu
from torch.profiler import profile

from AttentionGrid import BlockwiseParallel, reference
from AttentionGrid.models.blockwise.policies import POLICIES
from AttentionGrid.reference import DTYPES, assert_matches, dtype_name
from AttentionGrid.utils import load_model, save_model

WIDTH, HEADS = 24, 3
ACTIVATIONS = {
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "relu": relu,
    "silu": silu,
    "swish": silu,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
}


def make(device="cpu", **options):
    sizes = {"q_chunk_size": 5, "k_chunk_size": 7, "hidden_size": WIDTH, "num_heads": HEADS}
    block = BlockwiseParallel(**sizes | {"rotary_dim": 4, "intermediate_size": 40} | options)
    for norm in (block.attn_norm, block.ffn_norm):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
        torch.nn.init.uniform_(norm.bias, -0.5, 0.5)
    return block.to(device)


def formula(block, mask, positions, x, **p):
    """The whole block at once, in the dtype of x, with the parameters `p`."""

    def norm(name, y):
        return layer_norm(y, y.shape[2:], p[f"{name}.weight"], p[f"{name}.bias"])

    def dense(name, y):
        return linear(y, p[f"{name}.weight"], p.get(f"{name}.bias"))

    q, k, v = (
        dense(f"{name}_proj", norm("attn_norm", x)).unflatten(2, (HEADS, -1)).transpose(1, 2)
        for name in "qkv"
    )
    q, k = (
        reference.rotary_embedding(y, positions, block.rotary_dim, interleaved=True) for y in (q, k)
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask.ndim == 2 else mask) > 0
    mixed = reference.attention(q, k, v, causal=block.causal, mask=mask)
    h = x + dense("out_proj", mixed.transpose(1, 2).flatten(2))
    activation = ACTIVATIONS[block.activation_function]
    return h + dense("fc_out", activation(dense("fc_in", norm("ffn_norm", h))))


def assert_matches_formula(block, x, mask, positions):
    def ours(x, **parameters):
        return functional_call(block, parameters, (x, mask, positions))

    parameters = dict(block.named_parameters())
    assert_matches(ours, partial(formula, block, mask, positions), x=x, **parameters)


def step(block, x, *arguments, seed=1, **options):
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    y = block(x, *arguments, **options)
    return y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], x.detach().cos().to(y))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Short inputs then have several chunks and several groups of heads."""
    monkeypatch.setattr("AttentionGrid.models.blockwise.block._LEAST_TOKENS", {"cpu": 8, "cuda": 8})


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=dtype_name)
def test_matches_the_unchunked_block(device, dtype):
    if device.type == "cuda" and dtype is torch.float64:
        pytest.skip("CUDA has no float64 kernels")
    x = torch.randn(2, 23, WIDTH, dtype=dtype, device=device)
    positions = torch.arange(23, device=device)[None]
    assert_matches_formula(make(device, dtype=dtype), x, None, positions)


@settings(max_examples=25)
@given(
    batch=st.integers(1, 3),
    length=st.integers(1, 30),
    mask_axes=st.sampled_from(["BN", "B11N", "B1NN", "11NN"]),
    shared_positions=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "q_chunk_size": st.integers(3, 40),
            "rotary_dim": st.sampled_from([None, 0, 6]),
            "activation_function": st.sampled_from(list(ACTIVATIONS)),
            "causal": st.booleans(),
            "policy": st.sampled_from(list(POLICIES)),
        }
    ),
)
def test_any_options(device, batch, length, mask_axes, shared_positions, options):
    shape = [{"B": batch, "N": length, "1": 1}[axis] for axis in mask_axes]
    mask = torch.randint(-1, 4, shape, device=device).float()
    positions = torch.randint(5000, (1 if shared_positions else batch, length), device=device)
    x = torch.randn(batch, length, WIDTH, device=device)
    assert_matches_formula(make(device, **options), x, mask, positions)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens(device, shape):
    y, *gradients = step(make(device), torch.randn(*shape, WIDTH, device=device))
    assert y.shape == (*shape, WIDTH)
    assert not any(x.any() for x in gradients)


@pytest.mark.parametrize("policy", POLICIES)
def test_dropout_depends_on_neither_chunks_nor_policy(device, policy):
    block = make(device, attn_pdrop=0.3, resid_pdrop=0.2, policy=policy)
    whole = deepcopy(block)
    whole.policy, whole.q_chunk_size = "everything_saveable", 100
    x = torch.randn(2, 23, WIDTH, device=device)
    got, expected = (step(b, x, deterministic=False) for b in (block, whole))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("name", ["attn_pdrop", "resid_pdrop"])
def test_dropout_acts_only_on_request_and_in_training(device, name):
    block, x = make(device, **{name: 0.5}), torch.randn(2, 23, WIDTH, device=device)
    assert torch.equal(block(x), block(x))
    assert not torch.allclose(block(x, deterministic=False), block(x, deterministic=False))
    assert torch.equal(block.eval()(x, deterministic=False), block(x))


def test_residual_dropout_keeps_the_mean(device):
    block, x = make(device, resid_pdrop=0.25), torch.zeros(1, 400, WIDTH, device=device)
    for parameter in block.parameters():
        parameter.detach().zero_()
    block.fc_out.bias.detach().fill_(3)
    y = block(x, deterministic=False)
    assert y.unique().tolist() == [0, 4]
    assert abs(y.mean() - 3) < 0.1
    block.resid_pdrop = 1
    assert not block(x, deterministic=False).any()


@pytest.mark.parametrize("covers", ["new keys", "new pairs", "used slots", "all slots"])
@torch.no_grad()
def test_the_cache_continues_the_sequence(device, covers):
    block, x = make(device, max_position_embeddings=20), torch.randn(2, 17, WIDTH, device=device)
    valid = torch.ones(2, 20, device=device)
    valid[0, :3] = valid[1, 8:11] = 0
    expected = block(x, valid[:, :17])
    for _ in range(2):
        pieces = []
        for begin, end in ((0, 10), (10, 11), (11, 12), (12, 17)):
            new = valid[:, begin:end]
            mask = {
                "new keys": None if new.all() else new,
                "new pairs": new[:, None, None].expand(-1, -1, end - begin, -1),
                "used slots": valid[:, :end],
                "all slots": valid[:, None, None],
            }[covers]
            pieces.append(block(x[:, begin:end], mask, init_cache=begin == 0))
        torch.testing.assert_close(torch.cat(pieces, 1), expected)
    block.clear_cache()
    torch.testing.assert_close(block(x, valid[:, :17]), expected)


def test_a_refused_call_leaves_the_cache_as_it_was(device):
    block, x = make(device, max_position_embeddings=8), torch.randn(1, 9, WIDTH, device=device)
    expected = block(x)
    block(x[:, :6], init_cache=True)
    for tokens, restart in ((x[:, 6:], False), (x, True)):
        with pytest.raises(ValueError, match="is 9; expected at most max_position_embeddings=8"):
            block(tokens, init_cache=restart)
    torch.testing.assert_close(block(x[:, 6:8]), expected[:, 6:8])


@pytest.mark.parametrize("policy", ["nothing_saveable", "dots_saveable"])
@pytest.mark.parametrize("float32_logits", [False, True])
def test_autocast(device, float32_logits, policy):
    block = make(device, float32_logits=float32_logits, policy=policy)
    x = torch.randn(2, 23, WIDTH, device=device)
    expected = step(block, x)
    with torch.autocast(device.type, torch.bfloat16):
        y = block(x.requires_grad_())
    got = y, *torch.autograd.grad(y, [x, *block.parameters()], x.detach().cos())
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)]
    assert 1e-4 < max(errors) < 0.03


def test_the_meta_device_and_inference_mode():
    x = torch.randn(2, 23, WIDTH)
    assert step(make("meta"), x.to("meta"))[1].shape == x.shape
    block = make()
    with torch.inference_mode():
        y = block(x)
    assert torch.equal(y, block(x))


def test_compiles_into_one_graph(device):
    block, x = make(device, q_chunk_size=8), torch.randn(2, 12, WIDTH, device=device)
    mask = torch.rand(2, 12, device=device) > 0.2
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, x, mask), step(block, x, mask))


@pytest.mark.parametrize("learned", ["", "attn_norm", "v_proj", "fc_out"])
def test_only_some_parameters_need_gradients(device, learned):
    block, x = make(device), torch.randn(2, 23, WIDTH, device=device)
    expected = dict(zip(["x", *dict(block.named_parameters())], step(block, x)[1:], strict=True))
    leaves = {"x": x, **dict(block.named_parameters())}
    for name, leaf in leaves.items():
        leaf.requires_grad_(name.startswith(learned or "x"))
    y = block(x)
    for _ in range(2):
        y.backward(x.detach().cos(), retain_graph=True)
    got = {name: leaf.grad / 2 for name, leaf in leaves.items() if leaf.requires_grad}
    torch.testing.assert_close(got, {name: expected[name] for name in got})


@pytest.mark.parametrize("length", [3, 23])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_retained_graph_serves_again(device, policy, length):
    block = make(device, policy=policy, attn_pdrop=0.3, resid_pdrop=0.2)
    x = torch.randn(2, length, WIDTH, device=device, requires_grad=True)
    _, *expected = step(block, x, deterministic=False)
    torch.manual_seed(1)
    with torch.autograd.graph.save_on_cpu():
        y = block(x, deterministic=False)
    for again in (True, True, False):
        got = torch.autograd.grad(y, [x, *block.parameters()], x.detach().cos(), retain_graph=again)
        torch.testing.assert_close(got, expected)


def test_a_projection_may_be_wrapped_and_draw_random_numbers(device):
    block = make(device)
    for name in ("q_proj", "fc_in"):
        setattr(block, name, torch.nn.Sequential(torch.nn.Dropout(0.3), getattr(block, name)))
    x, direction = torch.randn(2, 2, 23, WIDTH, device=device)
    _, gradient, *_ = step(block, x)
    change = step(block, x + 0.005 * direction)[0] - step(block, x - 0.005 * direction)[0]
    slope = (change * x.cos()).sum() / 0.01
    torch.testing.assert_close((gradient * direction).sum(), slope, rtol=0, atol=0.02)


def test_many_chunks_add_no_rounding_to_16_bit_gradients(device):
    block = make(device, dtype=torch.bfloat16)
    x = torch.randn(32, 8, WIDTH, dtype=torch.bfloat16, device=device)
    exact = x.cos().double().sum((0, 1))
    assert (step(block, x)[-1] - exact).norm() / exact.norm() < 2.0**-8


@pytest.mark.parametrize("policy", POLICIES)
def test_what_each_policy_keeps_and_computes_again(policy):
    block = make(policy=policy, intermediate_size=4 * WIDTH, q_chunk_size=512)
    x = torch.randn(32, 64, WIDTH)
    with profile(profile_memory=True) as forward:
        y = block(x)
    with profile() as backward:
        y.sum().backward()
    kept = sum(event.self_cpu_memory_usage for event in forward.events()) / x.nbytes
    # The result and attention's output; then the results of the six linear maps; then the rest.
    low, high = {"nothing": (2, 3), "dots": (11, 14), "everything": (16, 19)}[policy.split("_")[0]]
    assert low <= kept <= high
    names = {event.name for event in backward.events()}
    assert ("aten::gelu" in names) == (policy != "everything_saveable")


def test_saves_and_loads(tmp_path):
    block = make(dtype=torch.bfloat16, activation_function="silu", rotary_dim=None)
    save_model(block, tmp_path / "block")
    x = torch.randn(2, 9, WIDTH)
    assert torch.equal(load_model(tmp_path / "block")(x), block(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q_chunk_size", 0),
        ("num_heads", 5),
        ("rotary_dim", 3),
        ("rotary_dim", 10),
        ("layer_norm_epsilon", -1),
        ("activation_function", "tanh"),
        ("policy", "all"),
        ("resid_pdrop", 2),
        ("dtype", "float32"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"BlockwiseParallel: {name} is"):
        make(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_states", torch.zeros(2, 5, 3)),
        ("hidden_states", torch.zeros(2, 5, WIDTH).long()),
        ("attention_mask", torch.ones(2, 4)),
        ("attention_mask", torch.ones(2, 5, 5)),
        ("position_ids", torch.arange(5)),
        ("position_ids", torch.zeros(2, 5)),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"BlockwiseParallel: {name} "):
        make()(**{"hidden_states": torch.zeros(2, 5, WIDTH), name: value})
