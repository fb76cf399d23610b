"""Wherever weights are fused, a module that is more than its weights gives what its call gives."""

import warnings
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu
from torch.nn.modules import module as registry
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.layers.fusing import is_plain
from mechanisms import MECHANISMS, WIDTH


class LoRA(nn.Module):
    """Like PEFT's layers, it shows the weight of its base."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2)
        self.up = nn.Linear(2, base.out_features)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Halved(torch.Tensor):
    """Stands for a quantised weight, which only `linear` knows how to read."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
        if function is torch.Tensor.detach:
            return result.as_subclass(cls)
        return result / 2 if function is nn.functional.linear else result


def quantised(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(module))[0]


def with_method(layer):
    layer.forward = lambda x: nn.Linear.forward(layer, x).sin()


def with_subclassed_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Halved))


def only(layer, hook):
    return lambda module, *rest: hook(module, *rest) if module is layer else None


def doubled(module, tensors, *rest):
    return tuple(2 * x for x in tensors)


# Each returns a replacement, a hook's handle or nothing.
CHANGES = {
    "bias": lambda x: nn.Linear(x.in_features, x.out_features),
    "lora": LoRA,
    "subclass": lambda x: Squashed(x.in_features, x.out_features),
    "sequential": lambda x: nn.Sequential(x, nn.Tanh()),
    "method": with_method,
    "tensor subclass": with_subclassed_weight,
    "pruned": lambda x: prune.l1_unstructured(x, "weight", 0.5),
    "parametrised": parametrizations.weight_norm,
    "hook": lambda x: x.register_forward_hook(lambda module, inputs, out: out.sin()),
    "pre hook": lambda x: x.register_forward_pre_hook(doubled),
    "backward hook": lambda x: x.register_full_backward_hook(doubled),
    "backward pre hook": lambda x: x.register_full_backward_pre_hook(doubled),
    "global hook": lambda x: registry.register_module_forward_hook(only(x, lambda m, i, y: -y)),
    "global pre hook": lambda x: registry.register_module_forward_pre_hook(only(x, doubled)),
}


@pytest.fixture
def change():
    with ExitStack() as handles:

        def apply(owner, name, how):
            result = how(getattr(owner, name))
            if isinstance(result, nn.Module):
                setattr(owner, name, result)
            elif result is not None:
                handles.enter_context(result)

        yield apply


def language_model(kind=ag.TransformerWrapper, **options):
    layers = ag.Decoder(16, 1, 2, attn_dim_head=8)
    net = kind(num_tokens=30, max_seq_len=12, attn_layers=layers, logits_bias=True, **options)
    nn.init.normal_(net.logits_bias, std=0.1)
    return ag.AutoregressiveWrapper(net)


def assert_same_with_gradients(got, expected, leaves):
    assert_close(got, expected)
    upstream = torch.randn_like(got)
    gradients = (torch.autograd.grad(y, leaves, upstream) for y in (got, expected))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def assert_follows(model, logits, trains=True):
    ids = torch.randint(30, (2, 7))
    assert_close(model.net(ids), logits(ids))
    expected = cross_entropy(logits(ids[:, :-1]).mT, ids[:, 1:])
    if trains:
        assert_same_with_gradients(model(ids), expected, list(model.parameters()))
    assert_close(model(ids), expected)
    assert model(ids, torch.zeros_like(ids).bool()) == 0
    whole = torch.cat([ids, model.generate(ids, 4, temperature=0)], 1)
    assert torch.equal(logits(whole[:, :-1]).argmax(2)[:, 6:], whole[:, 7:])


@pytest.mark.parametrize("name", [*CHANGES, "quantised"])
def test_the_head_is_called(change, name):
    model = language_model()
    net = model.net
    change(net, "to_logits", CHANGES.get(name, quantised))
    assert is_plain(net.to_logits, nn.Linear) == (name == "bias")

    def logits(ids):
        return net.to_logits(net.hidden_states(ids)) + net.logits_bias

    assert_follows(model, logits, trains=name != "quantised")


class Capped(ag.TransformerWrapper):
    def forward(self, *arguments, **options):
        return -super().forward(*arguments, **options).tanh()


@pytest.mark.parametrize("hooked", [False, True])
def test_the_net_is_called(hooked):
    model = language_model(ag.TransformerWrapper if hooked else Capped)
    if hooked:
        model.net.register_forward_hook(lambda m, i, out: -out)
    assert_follows(model, model.net)


def test_a_tied_head_follows_a_wrapped_embedding():
    model = language_model(tie_embedding=True)
    net, table = model.net, model.net.token_emb
    net.token_emb = nn.Sequential(table, nn.Tanh())
    assert_follows(
        model, lambda ids: net.hidden_states(ids) @ table.weight.tanh().T + net.logits_bias
    )


def test_no_weight_describes_a_wrapped_head():
    net = language_model().net
    net.to_logits = LoRA(net.to_logits)
    with pytest.raises(TypeError, match=r"to_logits is a .*LoRA"):
        net.projection()


def long_block(policy="nothing_saveable"):
    """Its input has two chunks."""
    return ag.BlockwiseParallel(8, 8, 8, 2, 0, 8, policy=policy), torch.randn(40, 30, 8)


def unchunked(block, x):
    normed = block.attn_norm(x)
    projections = block.q_proj, block.k_proj, block.v_proj
    q, k, v = (p(normed).unflatten(2, (2, 4)).transpose(1, 2) for p in projections)
    h = x + block.out_proj(ag.attention(q, k, v, causal=True).transpose(1, 2).flatten(2))
    return h + block.fc_out(gelu(block.fc_in(block.ffn_norm(h))))


@pytest.mark.parametrize("part", ["k_proj", "fc_in"])
@pytest.mark.parametrize("name", CHANGES)
def test_the_blocks_linear_maps_are_called(change, name, part):
    block, x = long_block()
    change(block, part, CHANGES[name])
    assert_same_with_gradients(block(x), unchunked(block, x), list(block.parameters()))


@pytest.mark.parametrize("policy", ["nothing_saveable", "dots_saveable"])
@pytest.mark.parametrize("part", [name for name, _ in long_block()[0].named_children()])
def test_a_hook_in_the_block_runs_once_on_everything_and_may_learn(part, policy):
    block, x = long_block(policy)
    gain, shapes = torch.ones(8, requires_grad=True), []

    def hook(module, inputs, out):
        shapes.append(out.shape)
        return out + gain * out.mean(1, keepdim=True)

    block.get_submodule(part).register_forward_hook(hook)
    assert_same_with_gradients(block(x), unchunked(block, x), [gain, *block.parameters()])
    assert shapes == [x.shape] * 2


def test_a_quantised_block_with_a_wrapped_norm():
    block, x = long_block()
    block.attn_norm = nn.Sequential(block.attn_norm)
    block = quantised(block)
    with torch.no_grad():
        assert_close(block(x), unchunked(block, x))


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda x: x.name)
def test_a_layer_calls_each_of_its_submodules(mechanism):
    for causal in mechanism.forms:
        layer, called = mechanism.build(causal), set()
        for part in layer.modules():
            part.register_forward_pre_hook(lambda module, inputs, seen=called: seen.add(module))
        for cached in {False, causal}:
            called.clear()
            with torch.no_grad():
                layer(torch.randn(2, 9, WIDTH), cache=layer.new_cache() if cached else None)
            assert not [name for name, part in layer.named_modules() if part not in called]


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda x: x.name)
def test_a_pruned_layer_reads_its_present_weights(mechanism):
    """Pruning computes a weight in a hook, before each call."""
    layer, x = mechanism.build(True), torch.randn(2, 20, WIDTH)
    expected = layer(x)
    for part in layer.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            prune.identity(part, name)
            setattr(part, name, torch.full_like(weight, torch.nan))
    assert_close(layer(x), expected)
