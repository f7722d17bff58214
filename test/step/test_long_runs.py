"""A few runs of the benchmarks that check values, and ``make check-cuda``."""

import os
import signal
import time

import pytest
from torch._functorch._activation_checkpointing.units.tape.saved import IS_SUPPORTED

from benchmarks import check_cuda, long_runs, random_scripts
from benchmarks.devices.isolated import run_isolated


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("seed", [0, 1, 16, 155])
def test_a_random_loop(device, seed):
    assert long_runs.check(long_runs.random_loop(seed), device) == "finished"


@pytest.mark.parametrize("has_swap", [True, False])
def test_random_scripts(device, has_swap):
    first = 20 * has_swap + 40 * (device.name == "sim")
    seeds = range(first, first + 10)
    outcomes = [random_scripts.check(seed, device, has_swap) for seed in seeds]
    for way in ("moved", "replayed") if IS_SUPPORTED else ("moved",):
        assert sum(way in outcome for outcome in outcomes) >= 4


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("name", check_cuda.checks_for("sim"))
def test_a_check_for_a_real_card(device, name):
    measured, has_passed = check_cuda.checks_for("sim")[name](device)
    assert has_passed, measured


def test_each_row_is_printed_whatever_becomes_of_its_process(monkeypatch, capsys):
    def run(function, device, timeout=None):
        if timeout is None:
            return "a card"
        printed.append(capsys.readouterr().out)
        dies = len(printed) == 1
        return run_isolated(
            die if dies else sleep, "cpu", ["warm_start"], timeout=0.1 + 60 * dies
        )

    printed = []
    monkeypatch.setattr(check_cuda, "run_isolated", run)
    assert check_cuda.main(["--device", "sim", "--only", "on the host"])
    assert "| a matmul on the host | it did not finish" in printed[1]
    assert "had not ended" in capsys.readouterr().out


def sleep(device):
    time.sleep(600)


def die(device):
    os.kill(os.getpid(), signal.SIGKILL)
