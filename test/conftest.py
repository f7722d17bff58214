import functools
import gc
import os
import sys
from pathlib import Path

import pytest

import make_patches
import torch_knapsack


# The tests run what the mail patches hold, which must be what the sources say.
if make_patches.main(["--check"]):
    pytest.exit("the mail patches are stale: run `make patches`", returncode=1)

# Every test imports the patched torch, whatever is installed.
torch_knapsack.activate()

# Many tests start a process, which would otherwise compile the patched files again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Each core has a worker, whose time a spinning OpenMP thread would take.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Nor is there a core for Inductor's compile workers, which each import torch.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Scalar kernels need no probes for vector instructions, and compile sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

_LINES = Path(__file__).with_name("slow_tests.txt").read_text().splitlines()
SLOW = [line for line in _LINES if line and not line.startswith("#")]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_runtest_setup(item):
    if any(part in item.nodeid for part in SLOW) and not item.config.getoption("--all"):
        pytest.skip("slow: runs with --all")


def pytest_collection():
    """Runs in each process that runs tests, before it imports any."""
    # The preload freezes torch's objects, or the collector would go through them again
    # and again. Nothing of the tests may be frozen: a census would miss it.
    gc.disable()
    import quick_kernels  # noqa: F401

    import benchmarks.devices.preload  # noqa: F401

    # A test would otherwise find the plans and the compiles of an earlier one. The
    # variable is for child processes: here, it would override a test's own setting.
    sys.modules["torch._functorch.config"].enable_autograd_cache = False
    os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")

    gc.set_threshold(20_000, 10, 100)
    gc.enable()


def pytest_generate_tests(metafunc):
    """A test that takes ``device`` runs in a new process, on the CPU and on "sim"."""
    if "device" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("device", only.args if only else ("cpu", "sim"))


def pytest_pyfunc_call(pyfuncitem):
    arguments = dict(getattr(getattr(pyfuncitem, "callspec", None), "params", {}))
    if (device := arguments.pop("device", None)) is None:
        return None
    from benchmarks.devices.isolated import run_isolated, why_unavailable

    if reason := why_unavailable(device):
        pytest.skip(reason)
    runs_once = pyfuncitem.get_closest_marker("only_on") or why_unavailable("sim")
    if device == "cpu" and not runs_once and not pyfuncitem.config.getoption("--all"):
        pytest.skip('runs on "sim", and with --all on the CPU too')
    test = functools.partial(pyfuncitem.obj, **arguments)
    run_isolated(test, device, ["warm_start"])
    return True
