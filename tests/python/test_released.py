"""What each release saved still opens whole, and computes what it did."""

import json
from pathlib import Path

import pytest
import torch

from AttentionGrid.utils import load_model, save_model
from released.freeze import logits, shapes

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/shapes.json"))
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda x: x.name)


def test_the_first_release_is_on_record():
    assert RELEASES[0].name == "0.1.0"


@each_release
def test_state_dicts_keep_their_names_shapes_and_order(folder):
    """An optimiser's checkpoint finds its parameters by their order."""
    for call, expected in json.loads((folder / "shapes.json").read_text()).items():
        assert list(shapes(call).items()) == list(expected.items()), call


@each_release
def test_saved_models_give_the_logits_that_they_gave(folder, tmp_path):
    for name, expected in json.loads((folder / "logits.json").read_text()).items():
        path = folder / f"{name}.safetensors"
        save_model(model := load_model(path), tmp_path / name)
        for loaded in (model, load_model(tmp_path / name), load_model(path, into=load_model(path))):
            got = logits(loaded)
            torch.testing.assert_close(got, got.new_tensor(expected), rtol=0, atol=1e-9)
