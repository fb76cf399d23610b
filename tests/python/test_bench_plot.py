"""`attentiongrid bench --plot`."""

import sys

import pytest

from AttentionGrid.bench import scaling
from AttentionGrid.bench.scaling import Point
from AttentionGrid.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_picture_has_every_curve(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(scaling, "measure", lambda _: [Point(1024, 0.002, 3 << 20)])
    assert main(["bench", "--plot", str(tmp_path / "a.svg")]) == 0
    picture, out = (tmp_path / "a.svg").read_text(), capsys.readouterr().out
    assert all(f"<!-- {name} -->" in picture for name in scaling.STEPS)
    assert out.splitlines() == [f"{name}: N1024 2 ms 3 MiB" for name in scaling.STEPS]


@pytest.mark.parametrize("name", scaling.STEPS)
def test_each_curve_trains(name):
    out, *gradients = scaling.STEPS[name](300)()
    assert out.numel() == 300 * scaling.HEADS * scaling.HEAD_DIM
    assert [x.shape for x in gradients[:3]] == [out.shape] * 3


def test_the_peak_counts_inputs_and_results(monkeypatch):
    monkeypatch.setattr(scaling, "LENGTHS", (16384,))
    (point,) = scaling.measure("window")
    tensor = 4 * point.length * scaling.HEADS * scaling.HEAD_DIM
    assert 7.5 < point.peak_bytes / tensor < 11  # q, k, v, the output and their gradients.


def test_a_curve_ends_with_its_first_slow_step(monkeypatch):
    seconds = iter([0.5, 0.9])
    monkeypatch.setattr(scaling, "cpu_clock", lambda *_: next(seconds))
    assert [point.length for point in scaling._curve("causal", (8, 16, 32))] == [8, 16]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["notes.txt"], "ends in .png"),
        (["absent/a.png"], "a folder that exists"),
        (["a.png", "--sweep"], "no other option"),
    ],
)
def test_bad_requests_are_refused_before_measuring(
    monkeypatch, tmp_path, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(scaling, "measure")
    assert main(["bench", "--plot", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
