"""The check that holds the direction of the C++ layers."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(root):
    script = ROOT / "scripts" / "check_includes.py"
    return subprocess.run(
        [sys.executable, script, root], capture_output=True, text=True, check=False
    )


def test_no_include_of_the_library_points_upward():
    result = check(ROOT)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "line", "header", "allowed"),
    [
        ("src/ops/a.cpp", '"core/b.h"', "src/core/b.h", True),
        ("src/backend/portable/a.cpp", '"backend/cpu/b.h"', "src/backend/cpu/b.h", True),
        ("src/core/a.cpp", '"ops/b.h"', "src/ops/b.h", False),
        ("src/core/a.cpp", "<plan/b.h>", "src/plan/b.h", False),
        ("src/plan/a.h", '"../problem/b.h"', "src/problem/b.h", False),
        ("include/attention_grid/a.h", '"core/b.h"', "src/core/b.h", False),
        ("src/backend/a.h", '"backend/cpu/b.h"', "src/backend/cpu/b.h", False),
        ("src/backend/cuda/x/a.cu", '"backend/cpu/b.h"', "src/backend/cpu/b.h", False),
        ("src/ops/a.cpp", '"backend/cuda/b.h"', "src/backend/cuda/b.h", False),
        ("src/unlisted/a.cpp", '"core/b.h"', "src/core/b.h", False),
    ],
)
def test_only_an_include_from_below_passes(tmp_path, source, line, header, allowed):
    for name, text in {source: f"#include {line}\n", header: ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = check(tmp_path)
    assert result.returncode == (0 if allowed else 1)
    assert (f"{source}:" in result.stderr) != allowed
