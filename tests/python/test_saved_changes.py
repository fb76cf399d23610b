"""Whatever was done to a model after it was built comes back from its file, or is refused."""

import copy
import dataclasses
import enum
import tempfile
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import load_model, save_model
from mechanisms import MECHANISMS, WIDTH

IDS = torch.arange(24).view(2, 12) * 7 // 3 % 5
LOCAL = partial(ag.LocalAttention, window_size=2)
LONGNET = partial(ag.LongNet, dilation_rates=[1, 2], segment_lengths=[2, 4])


def build(attention=(LOCAL, LONGNET), **options):
    layers = ag.Decoder(8, 2, 2, attention=attention, ff_mult=1, **options)
    net = ag.TransformerWrapper(num_tokens=5, max_seq_len=12, attn_layers=layers, logits_bias=True)
    return ag.AutoregressiveWrapper(net)


def layer(model, index=0):
    return model.net.attn_layers.layers[index].attention.layer


def train(model):
    """The losses of a few steps and the weights after them."""
    torch.manual_seed(1)
    optimiser, losses = torch.optim.SGD(model.train().parameters(), 0.1), []
    for _ in range(2):
        optimiser.zero_grad()
        losses.append(model(IDS))
        losses[-1].backward()
        optimiser.step()
    return losses, list(model.parameters())


def assert_trains_alike(loaded, model):
    assert_close(train(loaded), train(model), rtol=0, atol=0)


def flip(x, positions):
    return x.flip(3).cumsum(3)


def tie(model):
    model.net.to_logits.weight = model.net.token_emb.weight


def share_a_block(model):
    model.net.attn_layers.layers[1] = model.net.attn_layers.layers[0]


def share_memory(model):
    model.net.to_logits.weight = nn.Parameter(model.net.token_emb.weight.detach())


def override(model):
    head = model.net.to_logits
    head.forward = lambda x: nn.Linear.forward(head, x).sin()


SAVED = {
    "numpy": lambda x: setattr(layer(x), "window_size", numpy.int64(5)),
    "tuple": lambda x: setattr(layer(x, 1), "segment_lengths", (4, 8)),
    "tensor": lambda x: setattr(x.net, "emb_scale", torch.tensor(3.0)),
    "alibi": lambda x: layer(x).use_alibi(),
    "rotary": lambda x: layer(x).use_rotary(ag.Rotary(2, 5.0)),
    "function": lambda x: layer(x, 1).use_rotary(flip),
    "dropout": lambda x: setattr(x.net.emb_dropout, "p", 0.3),
    "epsilon": lambda x: setattr(x.net.attn_layers.final_norm, "eps", 0.5),
    "tie": tie,
    "shared block": share_a_block,
}
CODE = {
    "lambda": lambda x: layer(x).use_rotary(lambda y, positions: y.flip(3).cumsum(3)),
    "hook": lambda x: layer(x).register_forward_hook(lambda module, inputs, out: 2 * out),
    "tensor hook": lambda x: x.net.logits_bias.register_hook(torch.neg),
    "override": override,
    "activation": lambda x: setattr(x.net, "emb_dropout", nn.Tanh()),
    "head": lambda x: setattr(x.net, "to_logits", nn.Linear(8, 5)),
    "pruned": lambda x: prune.l1_unstructured(layer(x).q_proj, "weight", 0.5),
    "parametrised": lambda x: parametrizations.weight_norm(layer(x).k_proj),
    "shared memory": share_memory,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("name", SAVED | CODE)
def test_a_change_comes_back_or_needs_a_model_that_has_it(path, name):
    change = (SAVED | CODE)[name]
    change(model := build())
    save_model(model, path)
    with pytest.raises(ValueError, match=r"in the file and .* in the model"):
        load_model(path, into=build())
    if name in SAVED:
        assert_trains_alike(load_model(path, custom=[flip]), copy.deepcopy(model))
    else:
        with pytest.raises(ValueError, match="into="):
            load_model(path)
    change(other := build())
    assert_trains_alike(load_model(path, into=other), model)


def test_a_model_to_fill_may_differ_only_on_request(path):
    save_model(model := build(), path)
    layer(other := build()).use_alibi()
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=r"alibi is false in the file and true in .*strict=False"):
        load_model(path, into=other)
    assert_close(other.state_dict(), before, rtol=0, atol=0)
    assert layer(load_model(path, into=other, strict=False)).alibi
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_hook_may_be_left_behind_on_request(path):
    (model := build()).net.register_forward_pre_hook(lambda module, inputs: None)
    layer(model).use_alibi()
    save_model(model, path)
    assert_close(load_model(path, strict=False)(IDS), model(IDS))


def test_a_constructors_list_may_change_later(path):
    kinds, lengths = [LOCAL, None], [2, 4]
    kinds[1] = partial(LONGNET, segment_lengths=lengths)
    model = build(kinds)
    kinds.reverse()
    lengths.append(8)
    save_model(model, path)
    assert_trains_alike(load_model(path), model)


class Scaled(ag.SelfAttention):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.register_buffer("shift", torch.randn(8), persistent=False)
        self.options, self.gains, self._offset = SimpleNamespace(gain=1), {"out": (1, 1)}, 0
        self.q_proj.requires_grad_(False)

    offset = property(lambda self: self._offset, lambda self, x: setattr(self, "_offset", x))

    def output(self, heads, mask):
        gain = self.options.gain * self.gains["out"][1]
        return gain * super().output(heads, mask) + self.shift * self.offset


def test_the_state_of_a_class_of_ones_own(path):
    model = build(Scaled).double()
    layer(model).offset, layer(model).gains["out"] = 2, (1, 3)
    layer(model).requires_grad_()
    save_model(model, path)
    assert_trains_alike(load_model(path, custom=[Scaled]), model)
    layer(model).options.gain = 2
    save_model(model, path)
    with pytest.raises(ValueError, match=r"layer.options is .*into="):
        load_model(path, custom=[Scaled])


class Sign(enum.IntEnum):
    PLUS, MINUS = 1, -1


@dataclasses.dataclass
class Options:
    sign: Sign
    gains: numpy.ndarray


class Configured(ag.SelfAttention):
    def __init__(self, dim, heads, causal, options):
        super().__init__(dim, heads, causal)
        self._gain = float(options.gains.sum()) * (-1 if options.sign is Sign.MINUS else 1)

    def output(self, heads, mask):
        return self._gain * super().output(heads, mask)


def test_records_of_ones_own_come_back_as_the_constructor_saw_them(path):
    model = build(Configured, attn_options=(options := Options(Sign.MINUS, numpy.ones(3))))
    options.sign = Sign.PLUS
    save_model(model, path)
    assert_trains_alike(load_model(path, custom=[Configured, Options, Sign]), model)


def test_a_file_opens_after_a_class_has_gained_settings_and_parts(path, monkeypatch):
    save_model(model := build(), path)
    earlier = ag.LocalAttention.__init__

    def later(self, *arguments, **options):
        earlier(self, *arguments, **options)
        self.gained, self.gained_part, self._memo = 1, nn.Identity(), object()

    monkeypatch.setattr(ag.LocalAttention, "__init__", later)
    for into in (None, build()):
        loaded = load_model(path, into=into)
        assert (loaded(IDS), layer(loaded).gained) == (model(IDS), 1)


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=lambda x: x.name)
def test_use_changes_no_setting(path, mechanism):
    used, x = mechanism.build(True), torch.randn(2, 9, WIDTH)
    used(x).sum().backward()
    with torch.no_grad():
        expected = used.eval()(x, cache=used.new_cache())
    save_model(used, path)
    assert_close(load_model(path, into=mechanism.build(True))(x), expected)


def test_a_part_that_was_added_to_another_librarys_module_is_noticed(path):
    save_model(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), path)
    with pytest.raises(ValueError, match="1 is torch's ReLU in the file and not there in the"):
        load_model(path, into=nn.Sequential(nn.Linear(2, 2)))


def test_a_block_is_saved_without_its_cache(path):
    block, x = ag.BlockwiseParallel(4, 4, 8, 2, 2, 12), torch.randn(1, 3, 8)
    expected = block(x, init_cache=True)
    save_model(block, path)
    assert_close(load_model(path)(x), expected)


def test_weights_that_a_file_cannot_hold_are_refused_before_it_is_written(path):
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(build())
    for model in (quantised, build().to("meta")):
        with pytest.raises(TypeError, match=r"save_model: net\..* expected a plain, dense tensor"):
            save_model(model, path)
    assert not list(path.parent.iterdir())


KINDS = [
    LOCAL,
    LONGNET,
    partial(ag.Attention, dim_head=4),
    partial(ag.HashAttention, num_buckets=2),
    partial(ag.LatentAttention, kv_rank=6, rotary_dim=2, q_rank=4),
    partial(ag.LandmarkAttention, block_size=4),
    partial(ag.HierarchicalAttention, block_size=2),
    partial(ag.AFTLocal, seq_len=12, local_window_size=3),
]
VALUES = {
    "window_size": [0, numpy.int32(3), 7],
    "segment_lengths": [(4, 8), [6, 12]],
    "top_k": [None, 1],
    "dropout": [0.0, numpy.float32(0.25)],
    "p": [0.0, 0.2],
    "eps": [1e-3, numpy.float64(0.1)],
    "base": [7, 300.0],
    "alibi": [False, True],
    "qk_norm": [False, True],
    "pre_norm": [False, True],
    "emb_scale": [0.5, torch.tensor(2.0)],
    "ignore_index": [-100, 2],
}


class ChangingModel(RuleBasedStateMachine):
    """One model is never saved. Its twin gets the same changes, and is saved and loaded."""

    @initialize(
        kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=2), rotary=st.booleans()
    )
    def start(self, kinds, rotary):
        torch.manual_seed(0)
        self.model = build(kinds, rotary_pos_emb=rotary and KINDS[-1] not in kinds and ag.Rotary())
        self.twin = copy.deepcopy(self.model)

    def on_both(self, change):
        change(self.model)
        change(self.twin)

    def weight_names(self):
        return [name for name, _ in self.model.named_parameters(remove_duplicate=False)]

    @rule(data=st.data())
    def change_a_setting(self, data):
        places = [
            (path, name)
            for path, part in self.model.named_modules()
            for name in VALUES
            if hasattr(part, name) and not isinstance(getattr(part, name), nn.Module)
        ]
        name = data.draw(st.sampled_from(sorted({name for _, name in places})))
        path = data.draw(st.sampled_from([path for path, other in places if other == name]))
        value = data.draw(st.sampled_from(VALUES[name]))
        self.on_both(lambda x: setattr(x.get_submodule(path), name, value))

    @rule(index=st.integers(0, 1), base=st.sampled_from([3.0, 10000.0]))
    def use_rotary(self, index, base):
        if isinstance(layer(self.model, index), ag.ProjectedAttention):
            self.on_both(lambda x: layer(x, index).use_rotary(ag.Rotary(base=base)))

    @rule(data=st.data(), learns=st.booleans())
    def freeze_or_thaw(self, data, learns):
        name = data.draw(st.sampled_from(self.weight_names()))
        self.on_both(lambda x: x.get_parameter(name).requires_grad_(learns))

    @rule(data=st.data(), untie=st.booleans())
    def tie_or_untie(self, data, untie):
        shapes = {name: self.model.get_parameter(name).shape for name in self.weight_names()}
        target = data.draw(st.sampled_from(list(shapes)))
        source = data.draw(st.sampled_from([x for x in shapes if shapes[x] == shapes[target]]))
        path, _, name = target.rpartition(".")
        for model in (self.model, self.twin):
            weight = model.get_parameter(source)
            setattr(model.get_submodule(path), name, copy.deepcopy(weight) if untie else weight)

    @rule()
    def share_a_block(self):
        self.on_both(share_a_block)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, dtype):
        self.on_both(lambda x: x.to(dtype))

    @rule()
    def save_load_and_train(self):
        with tempfile.TemporaryDirectory() as folder:
            save_model(self.twin, Path(folder, "model"))
            self.twin = load_model(Path(folder, "model"))
        assert_trains_alike(self.twin, self.model)

    def teardown(self):
        if hasattr(self, "twin"):
            self.save_load_and_train()


TestChangingModel = ChangingModel.TestCase
TestChangingModel.settings = settings(max_examples=25, stateful_step_count=10)
