"""The top-k families of transformers under `swap_attention`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import AttentionGrid as ag
from AttentionGrid.integrations.transformers.layers import families
from swapped_families import (
    assert_near,
    assert_same_generation,
    assert_same_pieces,
    assert_same_training,
    each_family,
    pair,
)


@each_family(families.SELECTING, "deepseek_v32", "qwen4")
def test_a_family_equals_eager(family):
    ours, eager = pair(family)
    # Kolibri's own indexer takes any padding to be on the left, and so scores it if it is not.
    sides = ["left"] if family == "kolibri1_1" else ["left", "right"]
    for report in (assert_same_training(ours, eager, sides), assert_same_generation(ours, eager)):
        is_ours = family in families.DEEPSEEK_INDEXER
        assert bool(report.calls["top_keys"]) == is_ours
        assert any("its indexer" in reason for reason in report.passed_over) != is_ours
    assert_same_pieces(ours, eager)
    assert_same_generation(ours, eager, cache_implementation="static", disable_compile=True)


def test_few_of_many_keys_with_padding_between_them():
    """So few that the layer trains in the absorbed form."""
    ids, mask, results = torch.randint(10, 90, (3, 120)), torch.rand(3, 120) < 0.7, []
    for model in pair("deepseek_v32"):
        logits, layer = model(ids, mask).logits[mask], model.model.layers[0].self_attn
        weights = [layer.q_b_proj.weight, layer.kv_a_proj_with_mqa.weight, layer.kv_b_proj.weight]
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), weights)])
    for ours, expected in zip(*results, strict=True):
        assert_near(ours, expected)


class Largest(TorchDispatchMode):
    """The most elements in any result of an operator."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return results


@pytest.mark.parametrize("length", [2000, pytest.param(32000, marks=pytest.mark.slow)])
def test_no_tensor_grows_as_queries_times_keys(length):
    model, ids = pair("deepseek_v32")[0].model, torch.randint(10, 90, (1, length))
    with Largest() as largest:
        model(ids).last_hidden_state.sum().backward()
    assert largest.size <= 300 * length


@each_family(["deepseek_v32", "glm5_next", "deepseek_v4"], "deepseek_v32")
def test_a_pattern_is_refused_since_the_indexer_would_not_follow_it(family):
    with pytest.raises(ValueError, match="cannot take a pattern, since the indexer of"):
        ag.swap_attention(pair(family)[0], pattern=ag.patterns.window(4))
