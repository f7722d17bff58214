"""A test that takes ``device`` runs in a new process, on the CPU and on "sim"."""

import functools

import pytest

from benchmarks.devices.isolated import run_isolated, why_unavailable


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("device", only.args if only else ("cpu", "sim"))


def pytest_pyfunc_call(pyfuncitem):
    arguments = dict(getattr(getattr(pyfuncitem, "callspec", None), "params", {}))
    if (device := arguments.pop("device", None)) is None:
        return None
    if reason := why_unavailable(device):
        pytest.skip(reason)
    run_isolated(functools.partial(pyfuncitem.obj, **arguments), device)
    return True
