"""Kept plans: how many are built, that none is stale, and what frees them."""

import copy
import gc
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import AttentionGrid as ag
from AttentionGrid import _native, patterns, reference

B, N = 4, 512


@pytest.fixture(autouse=True)
def empty_cache():
    limit = patterns.plan_cache_info().max_bytes
    patterns.set_plan_cache_limit(0)
    patterns.set_plan_cache_limit(limit)
    torch.manual_seed(0)
    yield
    patterns.set_plan_cache_limit(limit)


@contextmanager
def plans(built, reused):
    before = patterns.plan_cache_info()
    yield
    after = patterns.plan_cache_info()
    assert (after.built - before.built, after.reused - before.reused) == (built, reused)


def tokens(batch=B):
    return torch.randn(batch, 1, N, 8, requires_grad=True)


def flags(*shape):
    return torch.rand(*shape) < 0.8


def assert_attends(x, out, visible):
    assert_close(out, reference.attention(x, x, x, mask=visible).float())


def test_backward_uses_the_plan_of_forward():
    x, ids = tokens(), torch.randint(5, (B, N))
    with plans(built=1, reused=1):
        ag.attention(x, x, x, patterns.documents(ids.clone())).sum().backward()
    with plans(built=1, reused=1):
        ag.scaled_dot_product_attention(x, x, x, flags(B, 1, N, N)).sum().backward()
    with plans(built=0, reused=0):
        ag.attention(x, x, x, patterns.window(8), causal=True).sum().backward()


@pytest.mark.parametrize(
    ("attention", "branches"),
    [
        (None, 1),
        (partial(ag.LocalAttention, window_size=16), 1),
        (partial(ag.LongNet, dilation_rates=[1, 2], segment_lengths=[32, 64]), 2),
    ],
)
def test_the_layers_of_a_model_share_a_plan(attention, branches):
    model = ag.Decoder(16, 3, heads=2, attention=attention)
    x = torch.randn(B, N, 16)
    with plans(built=branches, reused=5 * branches):
        model(x, mask=flags(B, N)).sum().backward()
    with torch.no_grad(), plans(built=branches, reused=2 * branches):
        model(x, mask=flags(B, N))
    assert patterns.plan_cache_info().plans == 0


def test_the_layers_share_a_plan_in_each_step_of_decoding():
    model = ag.Decoder(16, 3, heads=2).eval()
    cache = model.new_cache()
    with torch.inference_mode():
        model(torch.randn(B, N, 16), mask=flags(B, N), cache=cache)
        for _ in range(3):
            with plans(built=1, reused=2):
                model(torch.randn(B, 1, 16), cache=cache)


def test_a_static_pattern_is_planned_once_for_a_layer_and_its_copies():
    layer = ag.LongNet(16, 4, dilation_rates=[2, 4], segment_lengths=[32, 64])
    x = torch.randn(B, N, 16)
    with plans(built=2, reused=0):
        expected = layer(x)
    with plans(built=0, reused=6):
        for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert torch.equal(other(x), expected)


CHANGES = {
    "in place": lambda mask, array: mask.logical_not_(),
    "through NumPy": lambda mask, array: np.logical_not(array[-1], out=array[-1]),
    "through .data": lambda mask, array: mask.data[..., -1].logical_not_(),
    "by assigning .data": lambda mask, array: setattr(mask, "data", ~mask),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [(B, 1, 1, N), (B, 1, N, N)])
def test_a_mask_that_has_changed_is_planned_again(change, shape):
    array = flags(*shape).numpy()
    x, mask = tokens(), torch.from_numpy(array)
    pattern = patterns.from_mask(mask)
    with plans(built=2, reused=0):
        ag.attention(x, x, x, pattern)
        CHANGES[change](mask, array)
        out = ag.attention(x, x, x, pattern)
    assert_attends(x, out, mask)


def test_a_plan_is_freed_with_its_tensor_and_not_with_a_view_of_it():
    x, mask = tokens().detach(), flags(B, N + 1)
    ag.attention(x, x, x, patterns.padding(mask[:, 1:]))
    gc.collect()
    assert patterns.plan_cache_info().plans == 1
    del mask
    assert patterns.plan_cache_info()[2:4] == (0, 0)


def test_a_graph_holds_its_plan_until_backward():
    x = tokens()
    out = ag.attention(x, x, x, patterns.padding(flags(B, N)))
    assert patterns.plan_cache_info().plans == 1
    out.sum().backward()
    assert patterns.plan_cache_info().plans == 0


def test_the_limit_bounds_what_live_tensors_hold():
    x, masks = tokens(), [flags(B, N) for _ in range(10)]
    patterns.set_plan_cache_limit(200_000)
    for mask in masks:
        ag.attention(x, x, x, patterns.padding(mask))
        assert 0 < patterns.plan_cache_info().bytes <= 200_000
    assert 1 < patterns.plan_cache_info().plans < 10


@pytest.mark.parametrize(
    ("limit", "error"), [(-1, ValueError), (2**64, ValueError), (1e6, TypeError)]
)
def test_a_bad_limit_is_refused(limit, error):
    before = patterns.plan_cache_info()
    with pytest.raises(error, match="set_plan_cache_limit: max_bytes must"):
        patterns.set_plan_cache_limit(limit)
    assert patterns.plan_cache_info() == before


def attend(x, mask):
    return ag.attention(x, x, x, patterns.padding(mask))


@pytest.mark.parametrize(
    ("wrapped", "calls"),
    [
        (lambda: torch.compile(attend, backend="aot_eager", fullgraph=True), 2),
        (lambda: partial(checkpoint, attend, use_reentrant=False), 3),
        (lambda: lambda x, mask: torch.vmap(attend)(x[:, None], mask[:, None])[:, 0], 2),
    ],
    ids=["compile", "checkpoint", "vmap"],
)
def test_transforms_reuse_plans_and_see_changes(wrapped, calls):
    function, x, mask = wrapped(), tokens(), flags(B, N)
    for _ in range(2):
        mask.numpy()[:] = flags(B, N).numpy()
        with plans(built=1, reused=calls - 1):
            (gradient,) = torch.autograd.grad(function(x, mask).sum(), x)
        expected = reference.attention(x, x, x, mask=mask[:, None, None]).sum()
        assert_close(gradient, torch.autograd.grad(expected, x)[0], rtol=1e-4, atol=1e-4)


def test_threads_share_plans_while_their_tensors_die():
    x, masks = tokens().detach(), [flags(B, N) for _ in range(3)]
    expected = [attend(x, mask.clone()) for mask in masks]

    def is_right(index):
        return torch.equal(attend(x, masks[index % 3].clone()), expected[index % 3])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(60)))
    assert patterns.plan_cache_info().plans == 0


def test_jax_reuses_the_plan_of_forward():
    jax = pytest.importorskip("jax")
    x, mask = (jax.numpy.asarray(t.detach().numpy()) for t in (tokens(), flags(B, N)))
    gradient = jax.jit(jax.grad(lambda x: ag.jax.attention(x, x, x, patterns.padding(mask)).sum()))
    with plans(built=1, reused=1):
        gradient(x).block_until_ready()


@pytest.mark.parametrize("window", [None, 64])
def test_the_layers_of_a_transformers_model_share_a_plan(window):
    hf = pytest.importorskip("transformers")
    from AttentionGrid.integrations.transformers import register

    register()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "vocab_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MistralConfig(**sizes, **heads, sliding_window=window)
    model = hf.AutoModel.from_config(config, attn_implementation="attentiongrid")
    ids = torch.randint(8, (B, N))
    mask = (torch.arange(N) >= torch.arange(B)[:, None]).long()
    with torch.no_grad(), plans(built=1, reused=2):
        model(ids, attention_mask=mask)
    with plans(built=1, reused=5):
        model(ids, attention_mask=mask.flip(0)).last_hidden_state.sum().backward()


def test_a_forked_child_starts_with_no_plans():
    x, mask = tokens().detach(), flags(B, N)
    patterns.set_plan_cache_limit(2**20)
    attend(x, mask)
    assert patterns.plan_cache_info().plans == 1
    with warnings.catch_warnings(action="ignore"):  # The child uses none of the other threads.
        child = os.fork()
    if child == 0:
        del mask
        os._exit(patterns.plan_cache_info() != (0, 0, 0, 0, 2**20))
    assert os.waitpid(child, 0)[1] == 0


def test_a_step_that_an_interrupt_keeps_from_its_exit_still_ends():
    step = _native.Step()
    step.__enter__()
    attend(tokens().detach(), flags(B, N))
    assert patterns.plan_cache_info().plans == 1
    del step
    assert patterns.plan_cache_info().plans == 0
