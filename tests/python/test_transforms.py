"""torch.compile, torch.export, tracing, vmap and opcheck."""

import io

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

from AttentionGrid import attention, patterns, reference, scaled_dot_product_attention
from cases import Shape

SMALL = Shape(nq=5, nk=9, width=8)


def model(q, k, v, bias, key_mask):
    pattern = patterns.window(k.shape[2] // 2) & patterns.padding(key_mask) | patterns.prefix(2)
    out, lse = attention(q, k, v, pattern, bias=bias, softcap=5.0, return_lse=True)
    return out + scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), lse


class Model(torch.nn.Module):
    forward = staticmethod(model)


def arguments(device, batch=2, nq=5, nk=9):
    q, k, v = Shape(batch, nq=nq, nk=nk, width=8, value_width=6).draw(device)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    return q, k, v, torch.randn(nq, nk, device=device), torch.rand(batch, nk, device=device) < 0.8


def assert_same_training(function, *inputs):
    *floats, key_mask = inputs

    def run(f):
        named = dict(zip(("q", "k", "v", "bias"), floats, strict=True))
        return reference.differentiate(lambda **x: tuple(f(*x.values(), key_mask)), named)

    torch.testing.assert_close(run(function), run(model))


def test_one_compiled_graph_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_same_training(compiled, *arguments(device, 3, 5, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training(compiled, *arguments(device, 5, 70, 131))
        assert_same_training(compiled, *arguments(device, 7, 30, 20))


def test_a_pattern_as_the_argument_of_a_compiled_function(device):
    inputs = SMALL.draw(device)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for left in (1, 2, 3):
        pattern = patterns.window(left) & patterns.padding(torch.rand(2, 9, device=device) < 0.8)
        torch.testing.assert_close(compiled(*inputs, pattern), attention(*inputs, pattern))


def test_the_drop_in_compiles_with_broadcasting_and_autocast():
    def function(q, k):
        with torch.autocast("cpu", torch.bfloat16):
            return scaled_dot_product_attention(q, k, k)

    inputs = torch.randn(2, 3, 4, 5, 8), torch.randn(4, 7, 8)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_loads_resizes_and_trains(device, strict):
    batch, nq, nk = torch.export.dims("batch", "nq", "nk", min=2)
    axes = [
        {0: batch, 2: nq},
        {0: batch, 2: nk},
        {0: batch, 2: nk},
        {0: nq, 1: nk},
        {0: batch, 1: nk},
    ]
    program = torch.export.export(Model(), arguments(device), dynamic_shapes=axes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    assert_same_training(torch.export.load(file).module(), *arguments(device, 3, 20, 33))


def test_make_fx_records_the_op(device):
    traced = torch.fx.experimental.proxy_tensor.make_fx(model)(*arguments(device))
    assert_same_training(traced, *arguments(device))


def test_opcheck(device):
    q, k, v, bias, key_mask = arguments(device)
    extras = torch.randn(4, 3, device=device), torch.randn(4, device=device)
    learned = [x.requires_grad_() for x in (q, k, v, bias, *extras)]
    pattern = patterns.padding(key_mask)
    rest = (None, None, None, None, [key_mask], pattern.codes, True, False, None, 3.0, 0.0, None)
    ops = torch.ops.attentiongrid
    torch.library.opcheck(ops.attention.default, (*learned, *rest, 2))

    inputs = (*(x.detach() for x in learned), *rest)
    results = ops.attention(*inputs, 3)
    upstream = torch.randn_like(results[0]), None
    torch.library.opcheck(
        ops.attention_backward.default, (*results, *upstream, [0, 1, 2, 3], *inputs)
    )


def samples(device):
    """Three values for each argument."""
    shapes = {"q": (2, 4, 5, 8), "k": (2, 2, 9, 8), "v": (2, 2, 9, 8), "bias": (5, 9)}
    shapes |= {"sinks": (4,), "alibi_slopes": (4,), "mask": (2, 1, 5, 9), "key_mask": (9,)}
    values = {name: torch.rand(3, *shape, device=device) for name, shape in shapes.items()}
    return {name: x < 0.8 if "mask" in name else x for name, x in values.items()}


def loss(learned, constant):
    inputs = learned | constant
    pattern = patterns.padding(inputs.pop("key_mask")) | patterns.prefix(1)
    out, lse = attention(**inputs, pattern=pattern, return_lse=True)
    return out.sin().sum() + lse.sum()


@pytest.mark.parametrize(
    "mapped", ["q", "k v", "q k v", "bias", "mask", "key_mask", "alibi_slopes", "q sinks"]
)
@pytest.mark.parametrize("learned", ["", "k", "q k v", "bias", "q sinks"])
def test_vmap_and_vmap_of_grad_equal_a_loop(device, mapped, learned):
    values = samples(device)

    def function(varying):
        inputs = {name: x[0] for name, x in values.items()} | varying
        parameters = {name: inputs.pop(name) for name in learned.split()}
        return (grad(loss) if learned else loss)(parameters, inputs)

    ours = vmap(function, in_dims=1)({x: values[x].movedim(0, 1) for x in mapped.split()})
    for index in range(3):
        expected = function({name: values[name][index] for name in mapped.split()})
        sample = {name: x[index] for name, x in ours.items()} if learned else ours[index]
        torch.testing.assert_close(sample, expected)


def test_vmap_is_one_call():
    q, k, v = SMALL.draw("cpu")
    mapped = vmap(vmap(lambda x: attention(x, k, v)))
    graph = torch.fx.experimental.proxy_tensor.make_fx(mapped)(q.repeat(3, 2, 1, 1, 1, 1)).graph
    assert sum("attentiongrid" in str(node.target) for node in graph.nodes) == 1


@pytest.mark.parametrize(
    "transform",
    [
        jacrev,
        lambda f: lambda q: vjp(f, q)[1](q)[0],
        lambda f: lambda q: grad(lambda x: vmap(f)(x).square().sum())(torch.stack([q, -q])),
        lambda f: lambda q: torch.autograd.functional.jacobian(f, q),
        lambda f: torch.func.functionalize(f),
        lambda f: (
            lambda q: torch.compile(
                vmap(grad(lambda x: f(x).square().sum())), fullgraph=True, backend="aot_eager"
            )(torch.stack([q, -q]))
        ),
    ],
    ids=["jacrev", "vjp", "grad of vmap", "jacobian", "functionalize", "compiled vmap of grad"],
)
def test_transforms_agree_with_the_formula(transform, device):
    q, k, v = Shape(1, 2, 1, 2, 4, 3).draw(device)
    ours, expected = (
        transform(lambda x, f=f: f(x, k, v, causal=True))(q)
        for f in (attention, reference.attention)
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap(randomness, device):
    q, k, v = SMALL.draw(device)
    mapped = vmap(lambda x: attention(x, k, v, dropout=0.5), randomness=randomness)
    assert torch.equal(*mapped(torch.stack([q, q]))) == (randomness == "same")
