"""Runs the programs of the manual, each in a process of its own and in the current folder."""

import argparse
import contextlib
import io
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from manual import ROOT

# A fork of a process that has only imported these starts in a hundredth of the time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch", "torch._dynamo"])


def _main(script, arguments, only_parse):
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.parent))
    if only_parse:
        parse = argparse.ArgumentParser.parse_args
        argparse.ArgumentParser.parse_args = lambda *x: (parse(*x), sys.exit(0))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise AssertionError(f"{sys.argv} ended with {end.code!r}") from end
    return output.getvalue()


def run_python(script, arguments=(), only_parse=False):
    """What the script prints. With `only_parse` it stops once it has accepted its arguments."""
    with ProcessPoolExecutor(1, _FORKS) as pool:
        return pool.submit(_main, script, arguments, only_parse).result()


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def _build_folder():
    """The newest one that has built the Python extension, and with it the library."""
    builds = ROOT / os.environ.get("BUILD", "build")
    libraries = [
        x for x in builds.glob("*/libattention_grid.a") if (x.parent / "bindings").exists()
    ]
    assert libraries, f"{builds} has no build of the extension; `make test-python` makes one"
    return max(libraries, key=os.path.getmtime).parent


def run_cpp(programs, cmake_blocks):
    """What the programs print. The CMake blocks link each, as `my_program`, to the package."""
    cmake, here = partial(run, "cmake"), Path.cwd()
    linking = "".join(cmake_blocks) or (
        "find_package(attention_grid REQUIRED)\n"
        "target_link_libraries(my_program PRIVATE attention_grid::attention_grid)\n"
    )
    project = "cmake_minimum_required(VERSION 3.25)\nproject(manual CXX)\n"
    project += "add_compile_options(-Wall -Wextra -Werror)\n"
    names = [f"program_{number}" for number in range(len(programs))]
    for name, text in zip(names, programs, strict=True):
        (here / f"{name}.cpp").write_text(text)
        project += f"add_executable({name} {name}.cpp)\n{linking.replace('my_program', name)}"
    (here / "CMakeLists.txt").write_text(project)
    cmake("--install", _build_folder(), "--prefix", here / "installed")
    cmake("-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={here / 'installed'}")
    cmake("--build", "build")
    return "".join(run(here / "build" / name) for name in names)
