"""`enable`, `disable` and `report`."""

import itertools
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from torch.nn import attention as registry
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid import reference
from swap_support import Direct, tokens


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    ag.disable()


def qkv(dtype=torch.float32, shape=(2, 2, 40, 16)):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3)]


def is_taken(run=lambda: sdpa(*qkv())):
    with ag.report() as r:
        run()
    return r.calls["attention"] == 1


def test_it_lasts_until_disabled_or_the_end_of_the_outermost_block():
    assert not is_taken()
    with ag.enable():
        with ag.enable():
            assert is_taken()
        assert is_taken()
    assert not is_taken()
    ag.enable()
    thread = threading.Thread(target=sdpa, args=qkv())
    assert is_taken(lambda: (thread.start(), thread.join()))
    with torch.inference_mode():
        assert is_taken()
    ag.disable()
    assert not is_taken()


def test_pytorch_can_activate_it_by_name():
    for stop in (registry.restore_flash_attention_impl, ag.disable):
        registry.activate_flash_attention_impl("AttentionGrid")
        assert is_taken()
        stop()
        assert not is_taken()
        assert registry.current_flash_attention_impl() is None


def test_a_learned_bias_gets_its_gradient_from_our_kernels():
    inputs = [*qkv(), torch.randn(2, 40, 40, requires_grad=True)]
    run = lambda: torch.autograd.grad(sdpa(*inputs).square().sum(), inputs)  # noqa: E731
    expected = run()
    with ag.enable(), ag.report() as r:
        assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert r.calls == {"attention": 1, "attention_backward": 1}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_second_derivatives_survive(dropout):
    def run(x, v, bias):
        torch.manual_seed(0)
        return sdpa(x, x, v, bias, dropout)

    x, _, v = qkv(torch.float64)
    inputs = (x, v, torch.randn(40, 40, dtype=torch.float64, requires_grad=True))
    with ag.enable():
        assert is_taken(partial(run, *inputs))
        first = [
            torch.autograd.grad(run(*inputs), inputs, x, create_graph=y) for y in (False, True)
        ]
        assert_close(*first)
        assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_the_result_has_the_strides_of_pytorch():
    q, k, v = (x.transpose(1, 2) for x in qkv(shape=(2, 40, 2, 16)))
    masks = [None, torch.randn(40, 40), torch.randn(2, 40, 40), torch.randn(1, 2, 40, 40)]
    masks.append(torch.randn(40, 40, requires_grad=True))
    inputs = [(q, k, v), (q, k, v[..., :8]), (q, k[:1], v[:1]), (q, k[:, :1], v[:, :1])]
    inputs += [(q, k.mT.contiguous().mT, v), (q[0], k[0], v[0])]
    for x, mask, dropout in itertools.product(inputs, masks, [0.0, 0.1]):
        if mask is None or mask.ndim <= x[0].ndim:
            expected = sdpa(*x, mask, dropout).stride()
            with ag.enable():
                assert sdpa(*x, mask, dropout).stride() == expected


UNUSUAL = {
    "vmap": lambda *x: torch.vmap(sdpa)(*x),
    "jvp": lambda q, k, v: torch.func.jvp(lambda q: sdpa(q, k, v[..., :8]), (q,), (k,))[1],
    "autocast": torch.autocast("cpu")(lambda *x: sdpa(*x).dtype.itemsize),
    "lower right": lambda q, k, v: sdpa(q[:, :, 8:], k, v, causal_lower_right(32, 40)),
    "wide": lambda *x: sdpa(*(y.detach().repeat(1, 1, 1, 70) for y in x), scale=0.01),
    "empty": lambda q, k, v: sdpa(q, k[:, :, :0], v[:, :, :0], dropout_p=0.5),
    "nested": lambda *x: sdpa(*(torch.nested.as_nested_tensor(y.detach()) for y in x))[0],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_call_still_works(name):
    inputs = qkv()
    expected = UNUSUAL[name](*inputs)
    with ag.enable():
        assert_close(UNUSUAL[name](*inputs), expected)


def test_a_wrong_call_gets_the_error_of_pytorch():
    q, k, v = qkv()
    for arguments in [(q, k[..., :8], v), (q, k.double(), v), (q, k, v, torch.ones(40, 40).int())]:
        with pytest.raises(RuntimeError) as expected:
            sdpa(*arguments)
        with ag.enable(), pytest.raises(RuntimeError) as found:
            sdpa(*arguments)
        assert str(found.value) == str(expected.value)


def test_a_swapped_model_is_counted_once():
    model = ag.swap_attention(Direct())
    with ag.enable(), ag.report() as r:
        model(tokens())
        model(tokens()[:, :2].repeat(16, 1, 1))
    assert (r.calls, r.passed_over.total()) == ({"attention": 1}, 1)


@pytest.mark.parametrize(
    ("q", "k", "trains", "expected"),
    [
        ((1, 2, 1, 16), (1, 2, 9, 16), True, True),
        ((4, 8, 1, 32), (4, 8, 200, 32), False, False),
        ((4, 8, 1, 32), (4, 4, 200, 32), False, True),
        ((4, 8, 1, 32), (4, 4, 200, 32), True, False),
        ((1, 2, 1, 256), (1, 2, 200, 256), False, False),
        ((1, 2, 1, 256), (1, 2, 2048, 256), False, True),
    ],
    ids=["tiny", "narrow", "grouped", "grouped in training", "wide", "wide and long"],
)
def test_which_calls_of_one_query_are_taken(q, k, trains, expected):
    inputs = [torch.randn(x, requires_grad=trains) for x in (q, k, k)]
    with ag.enable():
        assert is_taken(partial(sdpa, *inputs, enable_gqa=True)) == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_reaches_our_kernels(dynamic):
    torch.compiler.reset()
    inputs, compile_ = qkv(), partial(torch.compile, fullgraph=True, backend="aot_eager")
    expected = torch.autograd.grad(sdpa(*inputs).sum(), inputs)
    with ag.enable(), ag.report() as r:
        out = compile_(lambda *x: sdpa(*x), dynamic=dynamic)(*inputs)
        assert_close(torch.autograd.grad(out.sum(), inputs), expected)
    assert r.calls == {"attention": 1, "attention_backward": 1}, r


def test_a_tiny_call_in_a_graph_stays_with_pytorch():
    torch.compiler.reset()
    inputs, compiled = (
        qkv(shape=(1, 2, 8, 16)),
        torch.compile(lambda *x: sdpa(*x), backend="aot_eager"),
    )
    with ag.enable():
        assert is_taken(partial(sdpa, *inputs))
        assert not is_taken(partial(compiled, *inputs))


def test_the_samples_of_pytorch_pass():
    """In a process of its own, since importing them freezes the flags of PyTorch's back ends."""
    script = __file__.replace("test_enable", "opinfo_samples")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def each_alone(queries, keys, values, window):
    outs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        left, right = (x if x >= 0 else len(k) + len(q) for x in window)
        inputs = (x.double().transpose(0, 1)[None] for x in (q, k, v))
        outs.append(reference.attention(*inputs, mask=(-left <= ahead) & (ahead <= right))[0])
    return torch.cat(outs, 1).transpose(0, 1).float()


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_varlen_attn(window):
    nq, nk = [5, 0, 20, 1], [9, 2, 20, 4]
    q = torch.randn(sum(nq), 2, 8, requires_grad=True)
    k, v = (torch.randn(sum(nk), 2, 8, requires_grad=True) for _ in range(2))
    expected = each_alone(q.split(nq), k.split(nk), v.split(nk), window)
    with ag.enable():
        out = varlen.varlen_attn(q, k, v, offsets(nq), offsets(nk), 20, 20, window_size=window)
        gradients = torch.autograd.grad(out, (q, k, v), q)
    assert_close(out, expected)
    assert_close(gradients, torch.autograd.grad(expected, (q, k, v), q))


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="PyTorch has no KV cache there")
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn_on_a_cache(paged):
    nq, used = [1, 3], [6, 3]
    q, (k, v) = torch.randn(4, 4, 8), torch.randn(2, 16, 2, 8)
    expected = each_alone(q.split(nq), [k[:6], k[8:11]], [v[:6], v[8:11]], (-1, 0))
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": torch.tensor(used).int()}
    if paged:
        k, v = (x.view(4, 4, 2, 8).flip(0) for x in (k, v))
        options["block_table"] = torch.tensor([[3, 2], [1, 0]], dtype=torch.int32)
    arguments = (q, k, v, offsets(nq), None if paged else offsets([8, 8]), 3, 8)
    with ag.enable():
        assert_close(varlen.varlen_attn(*arguments, **options), expected)
        assert_close(varlen.varlen_attn_out(torch.empty_like(q), *arguments, **options), expected)


def test_a_report_counts_every_op_while_it_is_open():
    q, k, v = qkv()
    with ag.report() as outer:
        ag.aft(q[0], k[0], v[0])
        with ag.report() as inner:
            ag.attention(q, k, v).sum().backward()
    ag.attention(q, k, v)
    assert inner.calls == {"attention": 1, "attention_backward": 1}
    assert outer.calls == {"aft": 1, **inner.calls}
    assert "1 on AttentionGrid: aft" in str(outer)
