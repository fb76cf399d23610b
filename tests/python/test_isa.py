"""A backward pass runs the kernels of its forward pass, whatever `use_isa` has done since."""

import itertools

import pytest
import torch

import AttentionGrid as ag

ISAS = ag.available_isas()
OPS = {
    "attention": ag.attention,
    "dilated": lambda *x: ag.attention(*x, ag.patterns.dilated([16, 64], [1, 2])),
    "hierarchical": lambda *x: ag.hierarchical_attention(*x, block_size=8),
    "causal hierarchical": lambda *x: ag.hierarchical_attention(*x, block_size=8, causal=True),
    "landmark": lambda *x: ag.fused_landmark_attention(*x, None, block_size=8),
    "retrieval": lambda *x: ag.fused_landmark_attention(*x, None, block_size=8, top_k=2),
}


@pytest.fixture(autouse=True)
def _restore_isa():
    previous = ag.current_isa()
    yield
    ag.use_isa(previous)


def gradients(op, dtype, forward_isa, backward_isa):
    """For logits near 1e6, whose last bit changes a probability by a tenth."""
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (1000 * torch.randn(4, 2, 2, 64, 32, generator=generator)).to(dtype)
    inputs = [x.requires_grad_() for x in inputs]
    ag.use_isa(forward_isa)
    out = op(*inputs)
    ag.use_isa(backward_isa)
    result = torch.autograd.grad(out, inputs, upstream)
    assert ag.current_isa() == backward_isa
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", OPS)
def test_a_switch_before_the_backward_pass_changes_no_bit(name, dtype):
    for first, second in itertools.permutations(ISAS, 2):
        expected = gradients(OPS[name], dtype, first, first)
        torch.testing.assert_close(
            gradients(OPS[name], dtype, first, second), expected, rtol=0, atol=0
        )


def test_aft_does_not_depend_on_a_switch():
    def aft(q, k, v):
        return ag.aft(q[0] / 1000, k[0], v[0] / 1000, causal=True).expand_as(q) / 1000

    for first, second in itertools.permutations(ISAS, 2):
        expected = gradients(aft, torch.float32, first, first)
        torch.testing.assert_close(gradients(aft, torch.float32, first, second), expected)


@pytest.mark.parametrize("isa", ISAS)
def test_rows_with_nan_or_no_keys_do_not_hide_the_instruction_set(isa):
    def attend(q, k, v):
        rows = torch.arange(64)[:, None]
        return ag.attention(q + torch.where(rows == 0, torch.nan, 0), k, v, mask=rows != 1)

    expected = gradients(attend, torch.float32, isa, isa)[0]
    actual = gradients(attend, torch.float32, isa, ISAS[-1] if isa != ISAS[-1] else ISAS[0])[0]
    assert actual[:, :, 1].count_nonzero() == 0
    assert torch.equal(actual[:, :, 1:], expected[:, :, 1:])
