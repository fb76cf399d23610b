"""The shell commands of the manual.

Installs, builds, benchmarks and GPU commands are checked against what they name. Others are run.
"""

import contextlib
import io
import os
import re
import shlex
import sys
import tomllib
from functools import cache
from pathlib import Path

from AttentionGrid import cli
from AttentionGrid.bench import scaling
from manual import ROOT
from manual_programs import run, run_python


@cache
def _sources():
    """The text of everything that can read an option or a variable."""
    folders = ("bindings", "cmake", "examples", "python", "scripts", "src")
    paths = [ROOT / "Makefile", ROOT / "CMakeLists.txt"]
    paths += [path for folder in folders for path in (ROOT / folder).rglob("*")]
    kinds = ("", ".cmake", ".cpp", ".cu", ".h", ".py", ".sh", ".txt")
    return "".join(x.read_text("utf-8") for x in paths if x.is_file() and x.suffix in kinds)


def _check_setting(assignment):
    name = assignment.partition("=")[0]
    if name.startswith("ATTENTION"):
        assert re.search(rf"\b{name}\b", _sources()), f"nothing reads {name}"


def _attentiongrid(*arguments):
    if arguments[0] in ("check", "demo"):  # They take long, and have tests of their own.
        cli._parser().parse_args(arguments)
        return
    if "--plot" in arguments:  # It takes no other option, so there are no rows to list.
        scaling.check_destination(cli._parser().parse_args(arguments).plot)
        assert len(arguments) == 3, f"attentiongrid refuses {arguments}"
        return
    with contextlib.redirect_stdout(io.StringIO()):
        status = cli.main([*arguments, "--list"] if arguments[0] == "bench" else arguments)
    assert status == 0, f"attentiongrid refuses {arguments}"


def _make(*arguments):
    run("make", "--dry-run", *arguments, cwd=ROOT, env={"PATH": os.environ["PATH"]})
    for name, is_setting, value in (x.partition("=") for x in arguments):
        assert not is_setting or f"$({name})" in _sources(), f"the Makefile has no {name}"
        if name == "ARGS" and value != "...":
            _attentiongrid("bench", *shlex.split(value))


def _pip(verb, *arguments):
    assert verb == "install"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for argument in arguments:
        assert not re.fullmatch(r"attention.?grid(\[.*\])?", argument, re.I), "not ours on PyPI"
        for extras in re.findall(r"\[(.*)\]", argument):
            assert set(extras.split(",")) <= project["optional-dependencies"].keys(), argument


def _cmake(*arguments):
    known = run("cmake", "--help") + run("sh", "-c", "cmake --build 2>&1; cmake --install 2>&1; :")
    for flag, value in zip(arguments, [*arguments[1:], None], strict=True):
        if flag.startswith("-D"):
            _check_setting(flag[2:])
        elif flag.startswith("-"):
            assert re.search(rf"\s{flag}\b", known), f"cmake has no {flag}"
        if flag == "-S":
            assert (ROOT / value / "CMakeLists.txt").exists(), value


def _script(path, *arguments):
    assert os.access(ROOT / path, os.X_OK), f"{path} is not an executable"
    for word in filter(str.isalpha, arguments):
        assert word in (ROOT / path).read_text(), f"{path} does not know {word}"


def _pytest(*arguments):
    assert "--device" not in arguments, "pytest takes the next word for a path; use --device="
    for path in (x for x in arguments if x.startswith("tests/")):
        assert (ROOT / path.partition("::")[0]).exists(), path


_CHECKS = {
    "attentiongrid": _attentiongrid,
    "cmake": _cmake,
    "make": _make,
    "pip": _pip,
    "pytest": _pytest,
}


def commands(text):
    """The words of each command, without the settings in front of it, which are checked."""
    for line in re.split(r"\n|&&", text.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            _check_setting(words.pop(0))
        if words:
            yield words


def is_command(span):
    """Whether code within a sentence is a whole command, with no word left to the reader."""
    start = rf"([A-Z_]+=\S+ )*(({'|'.join(_CHECKS)}|(python )?examples/\S+) |scripts/\S+\.sh)"
    return bool(re.match(start, span)) and not re.search(r" [A-Z]{3,}\b(?!=)|\.\.\.$", span)


def check(words):
    """Holds a command to what it names, and runs nothing that takes long."""
    name, *arguments = words[1:] if words[0] == "python" else words
    if name.endswith(".py"):
        run_python(ROOT / name, arguments, only_parse=True)
    elif name.startswith(("scripts/", ".ci/")):
        _script(name, *arguments)
    else:
        _CHECKS[name](*arguments)


def run_or_check(words):
    """What a command of a block prints, in a folder that has the examples."""
    if words[0] in _CHECKS or words[0].startswith(("scripts/", ".ci/")):
        check(words)
        return ""
    if "cuda" in words:
        script = next(i for i, word in enumerate(words) if word.endswith(".py"))
        check(words[script:])
        return ""
    if not Path("examples").exists():
        Path("examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(*words, env=os.environ | {"PATH": path})
