"""Each of PyTorch's ways to ask for a derivative, and the errors for those that do not exist."""

import copy
from functools import partial

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, functional, grad
from torch.utils.checkpoint import checkpoint

import AttentionGrid as ag
from AttentionGrid import reference
from AttentionGrid.models.blockwise import block as blockwise
from derivatives import draw_like
from op_table import each_op

F64 = torch.float64


def loss_by(library):
    def loss(x):
        q = library.rotary_embedding(x)
        parts = [
            library.attention(q, k, x.cos(), causal=True, softcap=2.0, return_lse=True)
            for k in (x, x.sin())
        ]
        out, lse = library.merge_attention(*zip(*parts, strict=True))
        return (out * x).sin().sum() + lse.square().sum()

    return loss


def with_duals(f, x, u):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), u)
        return [forward_ad.unpack_dual(y).tangent for y in (f(dual), *grad(f(dual), dual))]


def penalty(f, x, u):
    x = x.clone().requires_grad_()
    grad(f(x), x, create_graph=True)[0].square().sum().backward()
    return x.grad


def batched_twice(f, x, u):
    x = x.clone().requires_grad_()
    (rows,) = grad(f(x), x, torch.arange(3.0).to(x), create_graph=True, is_grads_batched=True)
    return grad(rows, x, torch.stack([rows.cos(), rows + u]).detach(), is_grads_batched=True)


WAYS = {
    "dual tensors": with_duals,
    "create_graph": penalty,
    "checkpoint": lambda f, x, u: penalty(partial(checkpoint, f, use_reentrant=False), x, u),
    "is_grads_batched": batched_twice,
    "func.hessian": lambda f, x, u: func.hessian(f)(x),
    "func.linearize": lambda f, x, u: func.linearize(f, x)[1](u),
    "jacrev of jacrev": lambda f, x, u: func.jacrev(func.jacrev(f))(x),
    "jacrev of jacfwd": lambda f, x, u: func.jacrev(func.jacfwd(f))(x),
    "jacfwd of jacfwd": lambda f, x, u: func.jacfwd(func.jacfwd(f))(x),
    "hessian of vmap": lambda f, x, u: func.hessian(lambda x: func.vmap(f)(x).sum())(x[None]),
    "vmap of jvp": lambda f, x, u: func.vmap(lambda x: func.jvp(f, (x,), (u,)))(
        torch.stack([x, u])
    ),
    "functional.jvp": functional.jvp,
    "functional.vhp": functional.vhp,
    "functional.hvp": functional.hvp,
    "functional.hessian": lambda f, x, u: functional.hessian(f, x, vectorize=True),
    "forward jacobian": lambda f, x, u: functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "forward hessian": lambda f, x, u: functional.hessian(
        f, x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
    "compiled jvp": lambda f, x, u: torch.compile(
        lambda x, u: func.jvp(f, (x,), (u,)), backend="aot_eager", fullgraph=True
    )(x, u),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way(way):
    x, u = torch.randn(2, 1, 2, 3, 4, dtype=F64)
    formula = loss_by(reference)
    expected = func.jvp(formula, (x,), (u,)) if "compiled" in way else WAYS[way](formula, x, u)
    torch.testing.assert_close(WAYS[way](loss_by(ag), x, u), expected)


def test_a_gradient_penalty_through_a_swapped_transformer():
    original = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True, dtype=F64)
    swapped = ag.swap_attention(copy.deepcopy(original))
    source, target = torch.randn(2, 2, 7, 16, dtype=F64)
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(7, dtype=F64)}
    masks["src_key_padding_mask"] = torch.arange(7) >= torch.tensor([[7], [4]])

    def gradients(model):
        x = source.clone().requires_grad_()
        (slope,) = grad(model(x, target, **masks).sin().sum(), x, create_graph=True)
        return grad((slope.norm(dim=(1, 2)) - 1).square().mean(), [*model.parameters()])

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = gradients(original)
    with torch.profiler.profile() as profile:
        found = gradients(swapped)
    assert "attentiongrid::attention_tangent" in {x.name for x in profile.events()}
    torch.testing.assert_close(found, expected)


def test_third_derivatives_raise():
    x = torch.randn(1, 2, 3, 4, requires_grad=True)

    def total(x):
        return ag.attention(x, x, x).sum()

    def backward(f):
        return lambda x: func.grad(f)(x).sum()

    def forward(f):
        return lambda x: func.jvp(f, (x,), (torch.ones_like(x),))[1]

    def recorded(f):
        return lambda x: grad(f(x), x, create_graph=True)[0].sum()

    ways = [(a, b, c) for a in (backward, forward) for b in (a, backward) for c in (b, forward)]
    for a, b, c in [*ways, (recorded,) * 3]:
        with pytest.raises(NotImplementedError, match=r"^attention: third derivatives"):
            a(b(c(total)))(x)


def test_a_constant_must_have_no_tangent():
    x, slopes = torch.randn(1, 2, 3, 4), torch.rand(2)
    with pytest.raises(ValueError, match="alibi_slopes must be constant"):
        func.jvp(lambda s: ag.attention(x, x, x, alibi_slopes=s), (slopes,), (slopes,))


def test_cuda_raises():
    with FakeTensorMode(), forward_ad.dual_level():
        x = torch.empty(1, 2, 3, 8, device="cuda")
        with pytest.raises(NotImplementedError, match=r"^attention: .* only on the CPU"):
            ag.attention(forward_ad.make_dual(x, x), x, x)


def test_the_blockwise_block_has_them_until_it_works_in_chunks(monkeypatch):
    sizes = {"hidden_size": 8, "num_heads": 2, "rotary_dim": 2, "intermediate_size": 8}
    block = ag.BlockwiseParallel(q_chunk_size=2, k_chunk_size=2, **sizes).double()
    x = torch.randn(1, 6, 8, dtype=F64, requires_grad=True)
    assert torch.autograd.gradgradcheck(block, x, fast_mode=True)
    monkeypatch.setitem(blockwise._LEAST_TOKENS, "cpu", 2)
    (slope,) = grad(block(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="blockwise block: second derivatives"):
        grad(slope.square().sum(), x)


HAVE_THEM = ("attention", "patterns.", "scaled_dot_product", "merge_attention", "rotary_embedding")


def floats_of(op):
    """The op as a function of its floating-point tensors, and their values."""
    arguments = op.draw(dtype=F64)
    names = [k for k, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]
    names = [name for name in names if name not in op.constant + op.written]

    def call(*tensors):
        results = op(**arguments | dict(zip(names, tensors, strict=True)))
        floats = [x for x in results if torch.is_tensor(x) and x.is_floating_point()]
        return tuple(x.masked_fill(x == -torch.inf, 0) for x in floats)

    return call, tuple(arguments[name] for name in names)


def assert_right_or_refused(op, function, point, derivative):
    along, step = draw_like(point, 1), 1e-6
    try:
        found = derivative(along)
    except NotImplementedError as error:
        if op.name.startswith(HAVE_THEM) or "forward-mode derivatives" not in str(error):
            raise
        return
    ends = [
        function(*(x + s * u for x, u in zip(point, along, strict=True))) for s in (step, -step)
    ]
    expected = tuple((a - b) / (2 * step) for a, b in zip(*ends, strict=True))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@each_op(lambda op: "quantize" not in op.name)
def test_every_op_has_a_tangent_or_says_that_it_has_none(op):
    call, point = floats_of(op)
    if point and call(*point):
        assert_right_or_refused(op, call, point, lambda along: func.jvp(call, point, along)[1])


@each_op(lambda op: op.trains and op.learned(op.draw()))
def test_every_op_has_a_second_derivative_or_says_that_it_has_none(op):
    call, point = floats_of(op)
    leaves = tuple(x.clone().requires_grad_() for x in point)

    def gradients(*tensors):
        tensors = [x.requires_grad_() for x in tensors]
        total = sum(x.sin().sum() for x in call(*tensors)) + sum(x.sin().sum() for x in tensors)
        return grad(total, tensors, create_graph=True)

    assert_right_or_refused(op, gradients, point, lambda u: grad(gradients(*leaves), leaves, u))


@each_op(lambda op: op.trains and op.maps and op.learned(op.draw()))
def test_every_op_has_batched_gradients(op):
    call, point = floats_of(op)
    leaves = [x.requires_grad_() for x in point]
    total, scales = sum(x.sin().sum() for x in call(*leaves)), torch.tensor([1, -2], dtype=F64)
    found = grad(total, leaves, scales, retain_graph=True, is_grads_batched=True)
    expected = [torch.stack([x, -2 * x]) for x in grad(total, leaves)]
    torch.testing.assert_close(found, tuple(expected))
