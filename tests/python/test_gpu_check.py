"""scripts/gpu_check.sh without a GPU: its tools are replaced by one that records its arguments,
and those then go to the real parsers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from AttentionGrid import _native, cli

ROOT = Path(__file__).parents[2]

RECORDER = """#!/bin/bash
[[ $1 != -c ]] || exec "$REAL_PYTHON" "$@"
(IFS=$'\\t' && echo "${0##*/}"$'\\t'"$*") >> "$RECORD"
[[ " $* " != *" --json "* ]] || echo '{}'
echo "ran ${0##*/}" >&2
[[ " $* " != *" ${HANG:-?} "* ]] || exec sleep 60
[[ " $* " != *" ${FAIL:-?} "* ]]
"""


@pytest.fixture
def script(tmp_path):
    """Returns the finished process and the commands that it ran."""
    tools, record = tmp_path / "tools", tmp_path / "record"
    tools.mkdir()
    for name in ("cmake", "compute-sanitizer", "python3"):
        (tools / name).write_text(RECORDER)
        (tools / name).chmod(0o755)

    def run(*stages, **settings):
        record.write_text("")
        environment = {
            "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
            "REAL_PYTHON": sys.executable,
            "RECORD": record,
            "BUILD": tmp_path / "build",
            "OUT": "my results",
        }
        command = [ROOT / "scripts/gpu_check.sh", *stages]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | settings, capture_output=True, text=True
        )
        return done, [line.split("\t") for line in record.read_text().splitlines()]

    return run


def arguments_of(module, commands):
    return [words[words.index(module) + 1 :] for words in commands if module in words]


def outcomes(folder):
    lines = (folder / "my results/summary.txt").read_text().splitlines()
    return [line.partition(" after")[0] for line in lines]


def test_everything_goes_into_the_named_folder(script, tmp_path):
    done, commands = script()
    stages = ["build", "check", "python", "sanitize", "bench"]
    assert done.returncode == 0, done.stderr
    assert outcomes(tmp_path) == [f"{stage}: ok" for stage in stages]
    out = tmp_path / "my results"
    assert all("ran " in (out / f"{stage}.log").read_text() for stage in stages)
    assert all(
        json.loads((out / f"{x}.json").read_text()) == {} for x in ("info", "check", "bench")
    )
    assert f"--junitxml={out}/python.xml" in arguments_of("pytest", commands)[0]
    assert not (tmp_path / "build").exists()


def test_attentiongrid_takes_its_arguments(script):
    _, commands = script("check", "bench", BENCH_ARGS="--mechanism dense causal")
    info, check, bench = map(cli._parser().parse_args, arguments_of("AttentionGrid", commands))
    assert (info.command, check.command, bench.command) == ("info", "check", "bench")
    assert check.device == bench.device == "cuda"
    assert bench.mechanism == ["dense", "causal"]


@pytest.mark.parametrize("stage", ["python", "sanitize"])
def test_pytest_finds_the_tests_on_cuda(script, stage):
    (arguments,) = set(map(tuple, arguments_of("pytest", script(stage)[1])))
    one_file = ["--collect-only", "-o", "python_files=test_devices.py"]
    command = [sys.executable, "-m", "pytest", *arguments, *one_file]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_trains_as_on_the_cpu[cuda" in done.stdout
    assert "[cpu" not in done.stdout


def test_only_a_failed_build_stops_the_later_stages(script, tmp_path):
    assert script("check", "bench", FAIL="check")[0].returncode == 1
    assert outcomes(tmp_path) == ["check: FAILED", "bench: ok"]
    assert script(FAIL="--build")[0].returncode == 1
    assert outcomes(tmp_path) == ["build: FAILED"]


def test_a_stage_is_interrupted_when_its_time_is_over(script, tmp_path):
    assert script("check", "bench", HANG="check", MINUTES="0")[0].returncode == 1
    assert outcomes(tmp_path) == ["check: FAILED", "bench: ok"]


@pytest.fixture
def plain_python(tmp_path):
    """An interpreter in which nothing is installed."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return tmp_path / "venv/bin/python"


def test_a_module_from_elsewhere_replaces_the_build(script, tmp_path, plain_python):
    shutil.copy(_native.__file__, tmp_path / "carried.so")
    done, commands = script(MODULE="carried.so", REAL_PYTHON=plain_python)
    assert done.returncode == 0, done.stderr
    assert outcomes(tmp_path) == ["check: ok", "python: ok", "sanitize: ok", "bench: ok"]
    assert all(words[0] != "cmake" for words in commands)


def test_a_module_that_another_install_hides_is_refused(script, tmp_path, plain_python):
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    other = packages / "other/AttentionGrid"
    other.mkdir(parents=True)
    (other / "_native.py").touch()
    (other / "__init__.py").touch()
    (packages / "other.pth").write_text(f"import sys; sys.path.insert(0, {str(other.parent)!r})")
    done, commands = script(MODULE=_native.__file__, REAL_PYTHON=plain_python)
    assert (done.returncode, commands) == (2, [])
    assert "an editable install hides MODULE" in done.stderr


@pytest.mark.parametrize(
    ("stages", "settings", "message"),
    [
        (["check", "nothing"], {}, "no stage 'nothing'"),
        ([], {"MODULE": "absent.so"}, "MODULE must name a file"),
        ([], {"MODULE": __file__}, "cannot load MODULE"),
        (["build"], {"MODULE": _native.__file__}, "takes the place of the build"),
        ([], {"PYTHON": "no-python"}, "no program 'no-python'"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(
    script, tmp_path, plain_python, stages, settings, message
):
    done, commands = script(*stages, REAL_PYTHON=plain_python, **settings)
    assert (done.returncode, commands) == (2, [])
    assert message in done.stderr
    assert not (tmp_path / "my results").exists()
