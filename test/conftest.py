import functools
import gc
import os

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
# Scalar kernels need no probes for vector instructions, and compile sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def compile_kernels_without_optimizing():
    """The tests check which buffers Inductor makes, and never time its kernels.

    A test file that is run by itself, as check_patches.py does, gets the usual flags.
    """
    from torch._inductor import cpp_builder

    usual = cpp_builder._get_optimization_cflags

    def flags(*args, **kwargs):
        compiler, linker = usual(*args, **kwargs)
        return [*compiler, "O0", "g0"], linker

    cpp_builder._get_optimization_cflags = flags


def pytest_collection():
    """Runs in each process that runs tests, before it imports any."""
    # The collector would go through all of torch's objects again and again. Nothing
    # of the tests may be frozen, or a search for live tensors would miss it.
    gc.disable()
    import torch._inductor.compile_fx  # noqa: F401

    gc.freeze()
    gc.set_threshold(20_000, 10, 100)
    gc.enable()
    compile_kernels_without_optimizing()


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
    run_isolated(functools.partial(pyfuncitem.obj, **arguments), device, ["pytest"])
    return True
