"""`swap_attention` on modules of one's own."""

import copy
import gc
import inspect
import pickle
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import AttentionGrid as ag
from AttentionGrid.ops import deferral
from AttentionGrid.utils import load_model, save_model
from swap_support import (
    WIDTH,
    Direct,
    assert_swap_changes_only_kernels,
    outcome,
    split,
    stack,
    tokens,
)

IDLE = "ignore:swap_attention"


def helper(*qkv):
    return renamed(*qkv)


class Processor:
    def __call__(self, *qkv):
        return TABLE["sdpa"](*qkv)


TABLE = {"sdpa": helper}


class Indirect(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.qkv, self.function = nn.Linear(WIDTH, 3 * WIDTH), function

    def forward(self, x):
        return self.function(*split(self.qkv(x))).transpose(1, 2).flatten(2)


class Subclass(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, 2, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


def mixed():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)
    return nn.Sequential(Direct(), Subclass(), nn.TransformerEncoder(layer, 1))


def calls_of(model):
    with ag.report() as r:
        model(tokens())
    return r.calls["attention"]


@pytest.mark.parametrize(
    "function",
    [renamed, helper, partial(renamed, is_causal=True), Processor(), lambda *x: helper(*x)],
    ids=["renamed", "helper", "partial", "object and table", "lambda"],
)
def test_a_call_is_found_however_it_is_reached(function):
    x = tokens()
    assert_swap_changes_only_kernels(stack(Indirect, function=function), lambda m: m(x), 2)


def test_a_model_of_every_kind_of_part_keeps_its_results():
    x = tokens()
    assert_swap_changes_only_kernels(mixed(), lambda m: m(x), 3)


def test_nn_transformer_keeps_its_results():
    model, x = nn.Transformer(WIDTH, 2, 1, 1, 32, 0.0, batch_first=True), tokens()
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
    assert_swap_changes_only_kernels(model, lambda m: m(x, x, tgt_mask=mask), 3)


def test_only_the_callers_change_class_and_they_keep_their_looks():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Direct()

        def forward(self, x):
            return self.inner(x)

    model = ag.swap_attention(ag.swap_attention(Outer()))
    assert type(model) is Outer
    assert type(model.inner).__bases__ == (Direct,)
    assert repr(model) == repr(Outer())
    assert list(inspect.signature(model.inner.forward).parameters) == ["x"]
    assert calls_of(model) == 1
    assert not model._forward_hooks | model._forward_pre_hooks


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_swapped_and_has_weights_of_its_own(clone):
    model, x = ag.swap_attention(mixed()), tokens()
    other = clone(model)
    expected = model(x)
    for weight in model.parameters():
        weight.detach().zero_()
    assert_close(other(x), expected)
    assert calls_of(other) == 3


def test_a_model_is_freed_without_the_garbage_collector():
    model = ag.swap_attention(stack())
    model(tokens())
    alive = weakref.ref(model[0])
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_module_whose_forward_was_wrapped_is_swapped_too():
    model = Direct()
    model._old_forward = model.forward
    model.forward = lambda x: model._old_forward(x)
    assert calls_of(ag.swap_attention(model)) == 1


def test_a_parametrisation_can_still_be_removed():
    model = Subclass()
    parametrize.register_parametrization(model, "in_proj_weight", nn.Identity())
    assert calls_of(ag.swap_attention(model)) == 1
    parametrize.remove_parametrizations(model, "in_proj_weight")
    assert calls_of(model) == 1


def test_files_do_not_depend_on_the_swap(tmp_path):
    path, x = tmp_path / "model", tokens()
    for first, second in [(ag.swap_attention, lambda m: m), (lambda m: m, ag.swap_attention)]:
        save_model(model := first(mixed()), path)
        assert_close(load_model(path, into=second(mixed()))(x), model(x))
    save_model(model := ag.swap_attention(ag.Encoder(WIDTH, 1, heads=2)), path)
    assert_close(load_model(path)(x), model.eval()(x))


class Rerun(torch.autograd.Function):
    """The checkpoint that many diffusion models carry."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.random = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(ctx.random)
            ctx.function(x).backward(gradient)
        return None, x.grad


each_checkpoint = pytest.mark.parametrize(
    "rerun",
    [
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        Rerun.apply,
    ],
    ids=["saved tensors", "reentrant", "custom"],
)


@each_checkpoint
def test_a_checkpointed_module_repeats_its_dropout(rerun):
    model, x = ag.swap_attention(stack(dropout=0.5)), tokens()
    expected = outcome(model, lambda m: m(x))
    with ag.report() as r:
        found = outcome(model, lambda m: rerun(m[2].forward, m[1](rerun(m[0], x))))
    assert_close(found, expected)
    assert r.calls == {"attention": 4, "attention_backward": 2}


@each_checkpoint
@pytest.mark.filterwarnings(IDLE)
def test_a_checkpoint_inside_a_module_runs_one_kernel_both_times(rerun):
    class Inside(Direct):
        def forward(self, x):
            return rerun(self.attend, x)

    model, x = Inside(dropout=0.5), tokens()
    expected = outcome(model, lambda m: m(x))
    with ag.report() as r:
        assert_close(outcome(ag.swap_attention(model), lambda m: m(x)), expected)
    assert "checkpointed" in repr(r)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_compiled_model_is_one_graph_on_our_kernels(checkpointed):
    def run(model):
        return checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)

    torch.compiler.reset()
    model, x = mixed(), tokens()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    with ag.report() as before:
        expected = outcome(model, compiled)
    with ag.report() as after:
        assert_close(outcome(ag.swap_attention(model), compiled), expected, atol=1e-4, rtol=1e-4)
    assert not before.calls
    assert after.calls["attention_backward"] == 3


def test_a_graph_break_in_a_module_changes_nothing():
    class Broken(Direct):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    torch.compiler.reset()
    model, x = stack(Broken), tokens()
    expected = model(x)
    compiled = torch.compile(ag.swap_attention(model), backend="aot_eager")
    assert_close(compiled(x), expected)
    assert (calls_of(compiled), calls_of(Direct())) == (2, 0)


def test_an_exported_model_holds_only_pytorch_operators():
    model, x = ag.swap_attention(mixed()), tokens()
    program = torch.export.export(model, (x,))
    assert "attentiongrid" not in str(program.graph)
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_switched_on(error):
    def fail(*_):
        raise error

    model = ag.swap_attention(Direct())
    hook = model.qkv.register_forward_hook(fail)
    with pytest.raises(error):
        model(tokens())
    assert calls_of(Direct()) == 0
    hook.remove()
    assert calls_of(model) == 1
    assert not ag.ops.reporting.OPEN


def test_another_thread_is_untouched_while_the_model_runs():
    def run_other(*_):
        thread = threading.Thread(target=Direct(), args=(tokens(),))
        thread.start()
        thread.join()

    model = ag.swap_attention(Direct())
    model.qkv.register_forward_hook(run_other)
    assert calls_of(model) == 1


@pytest.mark.parametrize(
    ("model", "length", "reason"),
    [(nn.Linear(WIDTH, 2), 40, "its own formula"), (Direct(), 2, "too few queries")],
)
def test_a_model_that_reaches_no_kernel_warns_once(model, length, reason):
    ag.swap_attention(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(torch.randn(32, length, WIDTH))
    assert [reason in str(x.message) for x in caught] == [True]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings(IDLE)
def test_what_we_are_not_known_to_do_faster_stays_with_pytorch(monkeypatch):
    original, x = mixed(), tokens()
    model = ag.swap_attention(copy.deepcopy(original))
    with sdpa_kernel(SDPBackend.MATH), ag.report() as r:
        assert_close(model(x), original(x))
    monkeypatch.setattr(deferral, "_ON_AMX", (torch.bfloat16,))
    with torch.autocast("cpu"), r:
        model(x)
    with r:
        model.to("meta")(x.to("meta"))
    assert not r.calls
    assert list(r.passed_over.values()) == [3, 3, 3]


@pytest.mark.filterwarnings(IDLE)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_deferring_multihead_module_computes_the_same(need_weights, is_causal):
    model, x = ag.swap_attention(nn.MultiheadAttention(WIDTH, 2, batch_first=True)), tokens()
    padding = torch.arange(x.shape[1]) >= torch.tensor([[30], [0]])
    bias = None if is_causal else torch.randn(x.shape[1], x.shape[1])
    run = partial(model, x, x, x, padding, need_weights, bias, is_causal=is_causal)
    with sdpa_kernel(SDPBackend.MATH):
        deferred = run()
    assert_close(deferred, run())


@pytest.mark.parametrize("option", [{"pattern": ag.patterns.window(4)}, {"kv_dtype": torch.int8}])
def test_an_option_that_nothing_can_apply_is_refused(option):
    model = mixed()
    with pytest.raises(ValueError, match=next(iter(option))):
        ag.swap_attention(model, **option)
    assert calls_of(model) == 0
    with pytest.raises(TypeError, match=next(iter(option))):
        ag.swap_attention(model, **dict.fromkeys(option, "window"))
