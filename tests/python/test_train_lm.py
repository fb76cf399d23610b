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
    monkeypatch.syspath_prepend(SCRIPT.parent)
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
    saved = Path("runs/aft-local/checkpoint.pt").read_bytes()
    for options, message in [
        ("--steps 2", "exists; continue it with --resume"),
        ("--steps 2 --resume --window 4", "has window=3, but this run has 4"),
        ("--steps 2 --resume --prompt dog", r"the text lacks: \['d', 'g'\]"),
        ("--attention aft-full --positions rotary", "cannot use a rotary embedding"),
        ("--attention local --labml", "expected aft-local with --labml"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(options)
    assert Path("runs/aft-local/checkpoint.pt").read_bytes() == saved


def test_a_text_gives_the_same_run_however_it_was_saved(train, capsys):
    Path("text").write_text(text := "the cat\nsat on the mat.\n" * 40)
    train("--steps 2 --out plain")
    Path("text").write_text(text, "utf-8-sig", newline="\r\n")
    train("--steps 2 --out windows")
    plain, windows = (torch.load(f"{name}/checkpoint.pt") for name in ("plain", "windows"))
    assert windows["identity"] == plain["identity"]
    assert windows["train"] == pytest.approx(plain["train"])
    Path("text").write_text(text, "utf-16")
    with pytest.raises(SystemExit, match="text is not UTF-8 at byte 0"):
        train("--out wide")


def test_a_run_that_learned_a_byte_order_mark_resumes(train):
    text = Path("text").read_text()
    Path("text").write_text("\ufeff" + text, "utf-8-sig")  # As 0.1.0 read a file with one mark.
    train("--steps 2 --out whole")
    train("--steps 1 --out parts")
    Path("text").write_text(text, "utf-8-sig")
    train("--steps 2 --out parts --resume")
    whole, parts = (torch.load(f"{name}/checkpoint.pt") for name in ("whole", "parts"))
    assert parts["train"] == pytest.approx(whole["train"])


def test_bad_arguments_are_named_before_anything_is_written(train, capsys):
    with pytest.raises(SystemExit):
        train("--device tpu")
    assert "--device: cannot use tpu" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="does not exist; start the run without --resume"):
        train("--resume")
    assert not Path("runs").exists()
    Path("checkpoint.pt").write_text("half")
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is damaged"):
        train("--resume --out .")


def test_every_mechanism_learns_and_samples(train, device):
    from language_model import CHOICES, Config, build_model, train_step

    ids = torch.arange(200, device=device) % 7
    for name in CHOICES["attention"]:
        config = Config(name, "learned", 16, 4, 1, 16, 16, window=3, dropout=0, warmup=30)
        model = build_model(config, 7).to(device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        bits = [train_step(model, optimizer, ids.unfold(0, 17, 1), i, config) for i in range(1, 31)]
        assert bits[-1] < 0.1, name
        assert torch.equal(model.generate(ids[:5], 11, temperature=0), ids[5:16]), name
    train("--steps 1 --attention global --positions rotary")
    assert Path("runs/global/checkpoint.pt").exists()


def test_the_comparison_prints_a_row_for_each_mechanism(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPT.parent)
    Path("text").write_text("abcd" * 700)
    options = "text --attention aft-simple --steps 20 --long 512"
    monkeypatch.setattr(sys, "argv", ["compare_attention.py", *options.split()])
    runpy.run_module("compare_attention", run_name="__main__")
    _, _, row = capsys.readouterr().out.splitlines()
    name, bits, recalled, _, _, mebibytes = row.strip("| ").split(" | ")
    assert name == "`aft-simple`"
    assert float(bits) < 1
    assert 5 <= int(recalled.removesuffix("%")) <= 60  # Too few steps to tell the keys apart.
    assert 2 <= int(mebibytes) <= 20
