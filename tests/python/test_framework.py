"""The operators behave as PyTorch's own do under autograd, autocast, modes and subclasses."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from AttentionGrid import attention, reference, scaled_dot_product_attention
from cases import Shape

SMALL = Shape(nq=5, nk=9, width=8)


def leaves(device, shape=SMALL):
    return [x.requires_grad_() for x in shape.draw(device)]


@pytest.mark.parametrize("name", ["q", "v", "bias", "relative_bias", "sinks"])
def test_only_one_input_needs_a_gradient(device, name):
    inputs = dict(zip("qkv", SMALL.draw(device), strict=True))
    for option, shape in {"bias": (5, 9), "relative_bias": (4, 3), "sinks": (4,)}.items():
        inputs[option] = torch.randn(shape, device=device)
    reference.assert_matches(
        lambda **x: attention(**inputs | x),
        lambda **x: reference.attention(**{k: v.to(x[name]) for k, v in inputs.items()} | x),
        **{name: inputs[name]},
    )


def test_parameters_of_the_models_dtype_get_gradients_in_it(device):
    inputs = SMALL.draw(device, torch.bfloat16)
    shapes = {"bias": (5, 9), "relative_bias": (4, 3), "sinks": (4,)}
    learned = {k: torch.nn.Parameter(torch.randn(x).to(inputs[0])) for k, x in shapes.items()}
    attention(*inputs, **learned).square().sum().backward()
    assert all(x.grad.dtype is torch.bfloat16 and x.grad.any() for x in learned.values())


def test_changing_a_saved_tensor_is_noticed():
    mask = torch.ones(9, dtype=torch.bool)
    out = attention(*leaves("cpu"), mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("function", [attention, scaled_dot_product_attention])
def test_autocast(device, function):
    q, k, v = leaves(device, Shape(kv_heads=4))
    with torch.autocast(device.type, torch.bfloat16):
        out = function(q, k, v.bfloat16())
        assert function(*(x.double().cpu() for x in (q, k, v))).dtype is torch.float64
    assert torch.equal(out, function(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    out.sum().backward()
    assert q.grad.dtype is torch.float32


@pytest.mark.parametrize("value_width", [8, 16])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)], ids=["BNHD", "NBHD"])
def test_results_keep_the_memory_order_of_the_inputs(device, order, value_width):
    packed = torch.randn([(2, 4, 5, 16 + value_width)[axis] for axis in order], device=device)
    packed = packed.movedim((0, 1, 2, 3), order).requires_grad_()
    inputs = packed.split([8, 8, value_width], dim=-1)
    out = attention(*inputs)
    gradients = torch.autograd.grad(out, inputs, torch.randn_like(out))
    assert all(x.permute(order).is_contiguous() for x in (out, *gradients))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
        lambda f: lambda *x: checkpoint(f, *x, use_reentrant=True),
        lambda f: torch.compile(f, fullgraph=True),
        lambda f: torch.compile(lambda *x: checkpoint(f, *x, use_reentrant=False), fullgraph=True),
    ],
    ids=["eager", "checkpoint", "reentrant checkpoint", "compile", "compiled checkpoint"],
)
def test_the_backward_pass_drops_what_the_forward_pass_did(device, wrap):
    q, k, _ = leaves(device, Shape(1, 2, 2, 40, 40))
    v = torch.eye(40, device=device).repeat(1, 2, 1, 1).requires_grad_()
    out = wrap(lambda q, k, v: attention(q, k, v, causal=True, dropout=0.2))(q, k, v)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    assert 0.7 < out.count_nonzero() / (2 * 40 * 41 / 2) < 0.9
    torch.testing.assert_close(v.grad, out.mT @ upstream)


def test_a_dispatch_mode_sees_both_passes():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    inputs = leaves("cpu")
    with Recorder():
        attention(*inputs).sum().backward()
    assert {"attentiongrid::attention", "attentiongrid::attention_backward"} <= set(seen)


def test_the_profiler_sees_the_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attention(*SMALL.draw("cpu"))
    assert "attentiongrid::attention" in {event.name for event in profile.events()}


def test_a_wrapper_subclass_gets_the_call():
    first, second = SMALL.draw("cpu"), SMALL.draw("cpu")
    out = attention(*map(TwoTensor, first, second))
    torch.testing.assert_close((out.a, out.b), (attention(*first), attention(*second)))


def test_tensors_whose_memory_is_not_their_value():
    q, k, v = SMALL.draw("cpu")
    negated = torch.complex(v, v).conj().imag
    torch.testing.assert_close(attention(q, k, negated), attention(q, k, -v))
    zero = torch._efficientzerotensor(q.shape)
    torch.testing.assert_close(attention(zero, k, v), attention(q * 0, k, v))


def test_meta_tensors_and_inference_mode():
    assert attention(*Shape(value_width=3).draw("meta")).shape == (2, 4, 70, 3)
    inputs = SMALL.draw("cpu")
    expected = attention(*inputs)
    with torch.inference_mode():
        assert torch.equal(attention(*inputs), expected)


def test_results_repeat_bit_for_bit(backend):
    inputs = dict(
        zip("qkv", Shape(1, 2, 1, 600, 600, 64).draw(backend, torch.bfloat16), strict=True)
    )
    inputs["relative_bias"] = torch.randn(2, 9, device=backend)
    threads = torch.get_num_threads()

    def run(count):
        torch.set_num_threads(count)
        with torch.no_grad():
            decoded = attention(inputs["q"][:, :, :1], inputs["k"], inputs["v"])
        return decoded, reference.differentiate(lambda **x: attention(**x, causal=True), inputs)

    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close([run(1), run(2)], [run(3)] * 2, atol=0, rtol=0)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)


def test_a_side_stream_and_a_cuda_graph(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    q, k, v = Shape(width=64).draw(device, torch.bfloat16)
    mask = torch.rand(2, 1, 1, 101, device=device) < 0.8
    expected = [attention(x, k, v, mask=mask) for x in (2 * q, -q)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        on_stream = attention(2 * q, k, v, mask=mask)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = attention(q, k, v, mask=mask)
    q.neg_()
    graph.replay()
    torch.testing.assert_close([on_stream, replayed], expected, atol=0, rtol=0)
