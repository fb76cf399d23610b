"""Imports, threads and forks."""

import os
import pydoc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jedi
import pytest
import torch

import AttentionGrid
from AttentionGrid import reference
from cases import Shape


def run(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, timeout=300
    )
    assert result.returncode == 0, result.stderr.decode()


def test_importing_the_package_imports_no_framework():
    code = """
import sys, AttentionGrid
assert AttentionGrid.current_isa() == "baseline"
assert not {"torch", "numpy", "transformers"} & set(sys.modules)
"""
    run(code, ATTENTIONGRID_ISA="baseline")


def test_every_listed_name_exists():
    assert all(hasattr(AttentionGrid, name) for name in dir(AttentionGrid))
    assert not hasattr(AttentionGrid, "missing")


def test_help_shows_the_functions_and_the_layers():
    text = pydoc.plain(pydoc.render_doc(AttentionGrid))
    names = [x for x in AttentionGrid.__all__ if callable(getattr(AttentionGrid, x))]
    assert {"soft_top_k", "FlashMHA", "use_isa"} < set(names)
    assert [x for x in names if not re.search(rf"^    (class )?{x}\b", text, re.M)] == []


@pytest.mark.parametrize("module", ["AttentionGrid", "AttentionGrid.jax"])
def test_an_editor_completes_every_name(module, tmp_path):
    environment = jedi.create_environment(sys.executable, safe=False)
    code = f"import {module}\n{module}."
    script = jedi.Script(code, environment=environment, project=jedi.Project(tmp_path))
    names = pytest.importorskip(module).__all__
    assert set(names) <= {completion.name for completion in script.complete()}


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("order", ["AttentionGrid, numpy, torch", "torch, numpy, AttentionGrid"])
def test_one_thread_pool_and_a_forked_child(order):
    # PyTorch's pool does not survive a fork, so its own data loaders set one thread in the child.
    code = f"""
import os, {order}
torch.set_num_threads(2)
x = torch.randn(2, 4, 512, 64).sin()
threads = os.listdir("/proc/self/task")
expected = AttentionGrid.attention(x, x, x)
assert os.listdir("/proc/self/task") == threads
if os.fork() == 0:
    torch.set_num_threads(1)
    os._exit(0 if torch.equal(AttentionGrid.attention(x, x, x), expected) else 1)
assert os.wait()[1] == 0
"""
    run(code)


def test_several_python_threads_at_once(device):
    cases = [dict(zip("qkv", Shape(nq=90 + n).draw(device), strict=True)) for n in range(12)]

    def train(inputs):
        return reference.differentiate(AttentionGrid.attention, inputs)

    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(train, cases)), list(map(train, cases)))


def test_a_process_may_end_within_a_step_that_holds_plans():
    code = """
import torch, AttentionGrid as ag
from AttentionGrid import _native
step = _native.Step()
q = torch.randn(1, 1, 4096, 8)
ag.attention(q, q, q, ag.patterns.documents(torch.arange(4096)[None] // 64))
assert _native.plan_cache_info()[2] == 1
"""
    run(code)
