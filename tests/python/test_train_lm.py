import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train_lm.py"
SMALL = "--seq-len 16 --layers 1 --d-model 16 --d-ff 16 --window 3 --warmup 100 --sample 40"


@pytest.fixture
def train(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("the cat sat on the mat. " * 40)

    def run(options):
        arguments = f"text {SMALL} --device {device} {options}".split()
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


def test_a_resumed_run_learns_what_an_unbroken_one_does(train, capsys):
    train("--steps 60 --out whole --prompt cat")
    assert len(capsys.readouterr().out.splitlines()[-1].removeprefix("cat")) == 40
    train("--steps 25 --out parts")
    train("--steps 60 --out parts --resume")
    whole, parts = (torch.load(f"{name}/checkpoint.pt") for name in ("whole", "parts"))
    assert parts["train"] == pytest.approx(whole["train"], abs=1e-3)
    assert whole["validation"][60] < whole["train"][0] - 1
    assert Path("whole/loss.png").exists()


def test_a_checkpoint_is_never_overwritten_by_another_run(train):
    train("--steps 1")
    saved = Path("runs/aft/checkpoint.pt").read_bytes()
    for options, message in [
        ("--steps 2", "exists; continue it with --resume"),
        ("--steps 2 --resume --window 4", "has window=3, but this run has 4"),
        ("--steps 2 --resume --prompt dog", r"the text lacks: \['d', 'g'\]"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(options)
    assert Path("runs/aft/checkpoint.pt").read_bytes() == saved
