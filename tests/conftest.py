"""Backends and devices for the whole suite.

POSENC_TEST_DEVICE=cuda runs the tests that take `device` or `backend` on a GPU. POSENC_TEST_BACKENDS names the backends
that must be there: one that is missing fails its tests, and is never skipped.
"""

import os
import sys
from importlib.util import find_spec

import pytest
import torch

import posenc
from tests.schemes import SAMPLE, SCHEMES

DEVICE = os.environ.get("POSENC_TEST_DEVICE", "cpu")
USUAL = ["reference", *(["cpu"] if DEVICE == "cpu" else []), *(["triton"] if sys.platform == "linux" else [])]
BACKENDS = os.environ.get("POSENC_TEST_BACKENDS", ",".join(USUAL)).split(",")

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

if find_spec("hypothesis"):  # the tests that run on a GPU do not need it
    from hypothesis import HealthCheck, settings

    settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        is_costly = item.get_closest_marker("graphs") or item.get_closest_marker("sampled") or "triton" in item.name
        if is_costly and isinstance(name, str) and name in SCHEMES and name not in SAMPLE:
            item.add_marker(pytest.mark.sweep)
    if DEVICE != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames or "triton" in item.path.name]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Tensors are made on the device under test; on a GPU, with TF32 allowed."""
    if DEVICE == "cpu":
        yield torch.device("cpu")
        return
    torch.set_float32_matmul_precision("high")
    with torch.device(DEVICE):
        yield torch.empty(0).device
    torch.set_float32_matmul_precision("highest")


#: Without a GPU, Triton runs in its interpreter.
MARKS = {"triton": [pytest.mark.slow]} if DEVICE == "cpu" else {}


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, [])) for name in BACKENDS])
def backend(request, device):
    with posenc.use_backend(request.param):
        yield request.param


@pytest.fixture
def cli(capsys):
    """Run `posenc ...` in this process; gives (exit status, standard output, standard error)."""
    from posenc.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def registry(monkeypatch):
    """Whatever the test registers is forgotten afterwards."""
    module = sys.modules[posenc.register.__module__]
    monkeypatch.setattr(module, "_FACTORIES", dict(module._FACTORIES))
