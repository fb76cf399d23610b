"""Small modules that call PyTorch's attention function, each in its own way."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import AttentionGrid as ag

WIDTH, LENGTH = 32, 40


def split(x):
    return x.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)


class Direct(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(WIDTH, 3 * WIDTH), dropout

    def attend(self, x):
        q, k, v = split(self.qkv(x))
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)

    def forward(self, x):
        return self.attend(x).transpose(1, 2).flatten(2)


def stack(kind=Direct, **options):
    return nn.Sequential(kind(**options), nn.LayerNorm(WIDTH), kind(**options))


def tokens():
    return torch.randn(2, LENGTH, WIDTH, requires_grad=True)


def outcome(model, run):
    """The result of `run(model)`, and the gradients of the parameters."""
    model.zero_grad()
    torch.manual_seed(1)
    out = run(model)
    out.backward(torch.linspace(-1, 1, out.numel()).view(out.shape))
    return out.detach(), {name: x.grad for name, x in model.named_parameters()}


def assert_swap_changes_only_kernels(model, run, calls, backward_calls=None):
    swapped = copy.deepcopy(model)
    parameters = list(swapped.parameters())
    assert ag.swap_attention(swapped) is swapped
    assert all(a is b for a, b in zip(parameters, swapped.parameters(), strict=True))
    assert list(swapped.state_dict()) == list(model.state_dict())
    with ag.report() as ours:
        found = outcome(swapped, run)
    with ag.report() as theirs:
        expected = outcome(model, run)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert ours.calls == {"attention": calls, "attention_backward": backward_calls or calls}
    assert not ours.passed_over + theirs.calls + theirs.passed_over
    return swapped
