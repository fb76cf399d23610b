import contextlib

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

import AttentionGrid
from AttentionGrid.ops import internals

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of all imported local modules, so its cases would depend on
# which test files are collected. It has no setting for this.
providers._get_local_constants = Constants


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="run only the tests on this device (default: the CPU, and CUDA when it is present)",
    )


def devices(config):
    if chosen := config.getoption("device"):
        return [chosen]
    has_cuda = AttentionGrid.built_with_cuda() and torch.cuda.is_available()
    return ["cpu", "cuda"] if has_cuda else ["cpu"]


def pytest_generate_tests(metafunc):
    names = devices(metafunc.config)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", names, indirect=True)
    if "backend" in metafunc.fixturenames:
        isas = AttentionGrid.available_isas() if "cpu" in names else []
        metafunc.parametrize("backend", isas + [x for x in names if x != "cpu"], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda":
        on_cuda = {item for item in items if {"device", "backend"} & set(item.fixturenames)}
        config.hook.pytest_deselected(items=[item for item in items if item not in on_cuda])
        items[:] = [item for item in items if item in on_cuda]


@pytest.fixture
def device(request):
    """Each device, with its fastest kernels."""
    return torch.device(request.param)


@pytest.fixture
def on_device(device):
    """Runs a test that names no device once on each, as PyTorch's default."""
    with device if device.type != "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def jax_device(device):
    """Each device as JAX's default, with products at the full accuracy of their dtype."""
    import jax

    with jax.default_device(jax.devices(device.type)[0]), jax.default_matmul_precision("highest"):
        yield device


@pytest.fixture
def backend(request):
    """The device, once for each CPU instruction set and once for CUDA."""
    previous = AttentionGrid.current_isa()
    if request.param != "cuda":
        AttentionGrid.use_isa(request.param)
    yield torch.device("cuda" if request.param == "cuda" else "cpu")
    AttentionGrid.use_isa(previous)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned(monkeypatch):
    """Fills what operators allocate with NaN, so that an element that is left unwritten shows."""

    def poison(allocate):
        def poisoning(*args, **kwargs):
            x = allocate(*args, **kwargs)
            return x.fill_(torch.nan) if x.is_floating_point() else x

        return poisoning

    monkeypatch.setattr(torch, "empty_like", poison(torch.empty_like))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poison(getattr(torch.Tensor, name)))
    internals.allocate_with(poison(lambda *x: torch.empty_strided(*x[:2], dtype=x[2])))
    yield
    internals.allocate_with()
