import copy
import json
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import AttentionGrid as ag
from AttentionGrid.utils import load_model, model_file, save_model

IDS = torch.tensor([[1, 2, 3, 4, 0, 2]])


class Stripes(ag.SelfAttention):
    def pattern(self, key_mask):
        return ag.patterns.window(1)


def language_model(attention=None, **options):
    layers = ag.Decoder(8, 2, 2, attention=attention, **options)
    net = ag.TransformerWrapper(num_tokens=5, max_seq_len=8, attn_layers=layers, tie_embedding=True)
    return ag.AutoregressiveWrapper(net, pad_value=3).eval()


@pytest.fixture
def path(tmp_path):
    save_model(language_model(), tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, old, new):
    """Changes the config, and makes the checksum match."""
    with safe_open(path, "pt") as file:
        config = file.metadata()[model_file.CONFIG]
    assert old in config
    config, tensors = config.replace(old, new), {x: y.clone() for x, y in load_file(path).items()}
    checksum = model_file.checksum(config, tensors)
    save_file(tensors, path, {model_file.CONFIG: config, model_file.CHECKSUM: checksum})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_comes_back_whole(dtype, device, tmp_path):
    mixed = [partial(ag.LocalAttention, window_size=2), ag.HashAttention]
    model = language_model(mixed, rotary_pos_emb=ag.Rotary(2, 50.0, True), ff_glu=True)
    path = tmp_path / "new" / "model"
    save_model(copy.deepcopy(model.to(device, dtype)), path)
    state = torch.get_rng_state()
    loaded = load_model(path, device)
    assert torch.equal(torch.get_rng_state(), state)
    assert (repr(loaded), loaded.pad_value, loaded.training) == (repr(model), 3, False)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    save_model(loaded, path)
    assert load_model(path, device)(IDS.to(device)) == model(IDS.to(device))
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["attention_grid.config"])["format_version"] == 3


def test_a_class_of_ones_own_must_be_given(path):
    save_model(model := language_model(Stripes), path)
    with pytest.raises(ValueError, match=r"pass custom=\[Stripes\]"):
        load_model(path)
    assert load_model(path, custom=[Stripes])(IDS) == model(IDS)
    with pytest.raises(TypeError, match="given as into="):
        load_model(path, model)


def test_any_module_loads_into_one_like_it(path):
    def build():
        model = language_model(lambda dim, heads, causal: Stripes(dim, heads, causal))
        model.net.attn_layers.layers[1] = model.net.attn_layers.layers[0]
        return model

    save_model(model := build(), path)
    with pytest.raises(ValueError, match=r"built from a <lambda>.*into="):
        load_model(path)
    assert load_model(path, into=build())(IDS) == model(IDS)
    other = language_model(Stripes, ff_mult=2)
    before = other(IDS)
    with pytest.raises(ValueError, match=r"is \[8, 32\] in the file and \[8, 16\] in the model"):
        load_model(path, into=other)
    assert other(IDS) == before


def test_settings_that_were_changed_after_construction_come_back(path):
    mixed = [partial(ag.LocalAttention, window_size=1), partial(ag.LandmarkAttention, block_size=2)]
    model = language_model(mixed)
    local, landmark = (block.attention.layer for block in model.net.attn_layers.layers)
    local.use_alibi()
    landmark.use_rotary(ag.Rotary(base=5.0))
    local.window_size, landmark.top_k, model.pad_value, model.note = 3, 1, 4, "no setting"
    for _ in range(2):
        save_model(model, path)
        loaded = load_model(path)
        assert (repr(loaded), loaded(IDS), loaded.pad_value) == (repr(model), model(IDS), 4)
        assert loaded.net.attn_layers.layers[0].attention.layer.new_cache().window == 3
        model = loaded
    rewrite(path, '"settings": {', '"settings": {"forward": 1, "_modules": 1, ')
    assert load_model(path)(IDS) == model(IDS)


def test_a_replaced_part_is_never_loaded_as_the_one_that_was_built(path):
    def build():
        model = language_model(ag.SelfAttention)
        model.net.attn_layers.layers[1].attention.layer = ag.LocalAttention(8, 2, 1, causal=True)
        return model

    save_model(model := build(), path)
    with pytest.raises(ValueError, match=r"1.attention.layer is .*LocalAttention in the .* into="):
        load_model(path)
    assert load_model(path, into=build())(IDS) == model(IDS)


def test_compiling_a_part_changes_no_file(path):
    model, compiled = load_model(path), language_model()
    compiled.net.attn_layers.layers[0] = torch.compile(compiled.net.attn_layers.layers[0])
    save_model(torch.compile(load_model(path, into=compiled)), path)
    assert load_model(path)(IDS) == model(IDS)


def test_numpys_numbers_and_a_path_from_home_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    dim, depth, heads = numpy.array([8, 1, 2])
    options = {"alibi_pos_bias": True, "attn_dropout": numpy.float32(0.5), "attn_dim_head": heads}
    layers = ag.Decoder(dim, depth, heads, **options)
    net = ag.TransformerWrapper(num_tokens=dim, max_seq_len=dim, attn_layers=layers).eval()
    save_model(net, "~/net")
    assert (tmp_path / "net").exists()
    assert torch.equal(load_model("~/net")(IDS), net(IDS))


def test_a_file_gets_the_usual_permissions_and_keeps_its_own(path):
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode
    path.chmod(0o640)
    save_model(language_model(), path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_earlier_file(path):
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"save_model: cannot write .*model"):
            save_model(language_model(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], earlier)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:100],
        lambda x: x[:-1],
        lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:],
        lambda x: x.replace(b'value\\": 3', b'value\\": 4'),
        lambda x: x.replace(b"format_version", b"format_versiom"),
        lambda x: x.replace(b'"F32"', b'"I32"', 1),
    ],
)
def test_a_damaged_file_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"load_model: cannot load .*model: it is damaged"):
        load_model(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 4', "version 4; expected at most 3"),
        ('"Decoder"', '"pathlib.Path"', "names 'pathlib.Path', which this version does not have"),
        ('"library": "Decoder"', '"custom": "print"', "your own print"),
        ("[8, 2, 2]", "[8, 1000000000, 2]", "more than its weights fill"),
        ("[8, 2, 2]", "[8000000, 2, 2]", "in the file and"),
        ('"pad_value"', '"colour"', "builds no model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(path, old, new, message):
    rewrite(path, old, new)
    with pytest.raises(ValueError, match=message):
        load_model(path)


def test_other_files_are_refused(path):
    save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="has no config"):
        load_model(path)
    torch.save({}, path)
    with pytest.raises(ValueError, match="not from save_model"):
        load_model(path)
    with pytest.raises(FileNotFoundError, match="is not a file"):
        load_model(path.parent)


def test_a_read_only_file_or_a_pipe_is_not_replaced(path):
    earlier = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"cannot write .*model: it is read-only"):
        save_model(language_model(), path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(FileExistsError, match="pipe"):
        save_model(language_model(), pipe)
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        save_model(language_model(), path.parent)
    assert (path.read_bytes(), pipe.is_fifo()) == (earlier, True)


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from AttentionGrid.utils import save_model
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
save_model(torch.nn.Linear(9, 9), sys.argv[1])
"""


def test_the_next_save_removes_what_a_killed_one_left(path):
    earlier = path.read_bytes()
    child = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, path], check=False)
    assert (child.returncode, path.read_bytes()) == (-signal.SIGTERM, earlier)
    assert len(list(path.parent.iterdir())) == 2
    save_model(language_model(), path.with_name("next"))
    assert sorted(x.name for x in path.parent.iterdir()) == ["model", "next"]


def test_saves_at_the_same_time_leave_each_other_alone(path):
    layers = [torch.nn.Linear(64, 64) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_model, layers * 10, [path] * 40))
    loaded = load_model(path, into=torch.nn.Linear(64, 64))
    assert any(torch.equal(loaded.weight, x.weight) for x in layers)
    assert list(path.parent.iterdir()) == [path]
