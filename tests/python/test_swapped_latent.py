"""The latent families of transformers under `swap_attention`."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import AttentionGrid as ag
from AttentionGrid.integrations.transformers.layers import families
from swapped_families import (
    assert_near,
    assert_same_generation,
    assert_same_pieces,
    assert_same_training,
    each_family,
    padded_batch,
    pair,
)
from transformers_support import CACHE


def expansions(model):
    """A list that gets the number of tokens whenever a layer expands its latents."""
    counts = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is nn.functional.linear and any(args[1] is x for x in weights):
                counts.append(args[0].shape[-2])
            return function(*args, **(kwargs or {}))

    weights = [x.kv_b_proj.weight for x in model.modules() if hasattr(x, "kv_b_proj")]
    return counts, Watch()


def assert_steps_are_absorbed(ours, eager):
    counts, watch = expansions(ours)
    with watch:
        assert_same_generation(ours, eager)
    assert set(counts) <= {14}, "only the prompt is expanded"


@each_family(families.LATENT, "youtu")
def test_a_family_equals_eager(family):
    ours, eager = pair(family)
    assert assert_same_training(ours, eager).calls["attention_backward"]
    assert_same_generation(ours, eager)
    assert_steps_are_absorbed(ours, eager)
    assert_same_pieces(ours, eager)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=str,
)
def test_other_ways_to_generate(options):
    assert_same_generation(*pair("youtu"), **options)


def test_a_step_has_the_gradients_and_the_weights_of_eager():
    ids, results = torch.randint(10, 90, (2, 30)), []
    for model in pair("youtu"):
        past = getattr(model(ids[:, :-2], use_cache=True), CACHE)
        out = model(ids[:, -2:], output_attentions=True, **{CACHE: past})
        grads = torch.autograd.grad(out.logits.sin().sum(), list(model.parameters()))
        results.append([*out.attentions, *grads])
    for ours, expected in zip(*results, strict=True):
        assert_near(ours, expected)


def test_a_pattern_holds_in_both_forms_and_int8_is_refused():
    ours, eager = pair("youtu")
    with pytest.raises(ValueError, match="cannot take kv_dtype"):
        ag.swap_attention(ours, kv_dtype=torch.int8)
    pattern = ag.patterns.window(4) | ag.patterns.prefix(2)
    ag.swap_attention(ours, pattern=pattern)
    ids = torch.randint(10, 90, (1, 50))
    hidden = ~(pattern & ag.patterns.causal()).to_dense(50, 50).expand(1, 1, 50, 50)
    with torch.no_grad():
        expected = eager(ids, torch.zeros(1, 1, 50, 50).masked_fill(hidden, -1e9)).logits
        out = ours(ids[:, :-1], use_cache=True)
        step = ours(ids[:, -1:], **{CACHE: getattr(out, CACHE)})
    assert_near(torch.cat([out.logits, step.logits], 1), expected)


def with_adapter(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_lora_on_the_up_projection_is_absorbed():
    ours, eager = map(with_adapter, pair("youtu"))
    assert_steps_are_absorbed(ours, eager)
    with ours.disable_adapter(), eager.disable_adapter():
        assert_steps_are_absorbed(ours, eager)
    ours.merge_adapter()
    assert_steps_are_absorbed(ours, eager)


class Int8Linear(nn.Linear):
    """As quantised layers are: an `nn.Linear` whose `weight` is not its matrix."""

    def __init__(self, plain):
        super().__init__(plain.in_features, plain.out_features, bias=False)
        self.step = plain.weight.detach().abs().max() / 127
        self.weight = nn.Parameter((plain.weight / self.step).round().char(), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.step)


def quantised(model):
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = Int8Linear(layer.self_attn.kv_b_proj)
    return model


@pytest.mark.parametrize("wrap", [quantised, lambda x: with_adapter(x, use_dora=True)])
def test_any_other_up_projection_is_called(wrap):
    report = assert_same_generation(*map(wrap, pair("youtu")))
    assert any("kv_b_proj" in reason for reason in report.passed_over)


def test_only_the_swapped_model_changes_and_its_copies_follow():
    ours, eager = pair("youtu")
    assert ours.state_dict().keys() == eager.state_dict().keys()
    assert repr(ours) == repr(eager)
    with ag.report() as report:
        eager(**padded_batch())
    assert not report.calls
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ag.swap_attention(ours)):
        assert_steps_are_absorbed(twin, eager)
    ours.set_attn_implementation("sdpa")
    assert not assert_same_generation(ours, eager).calls


def test_an_unknown_latent_layer_keeps_its_code():
    _, eager = pair("youtu")
    ours = copy.deepcopy(eager)

    class Doubled(type(eager.model.layers[0].self_attn)):
        def expand_kv(self, latent, shared):
            return super().expand_kv(2 * latent, shared)

    for model in (ours, eager):
        model.model.layers[0].self_attn.__class__ = Doubled
    report = assert_same_generation(ag.swap_attention(ours), eager)
    assert any(reason.startswith("Doubled keeps its own code") for reason in report.passed_over)
