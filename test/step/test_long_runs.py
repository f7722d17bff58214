"""A few runs of the benchmarks that check values, and ``make check-cuda``."""

import pytest
from torch._functorch._activation_checkpointing.units.tape.saved import IS_SUPPORTED

from benchmarks import check_cuda, long_runs, random_scripts


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("seed", [0, 1, 16, 155])
def test_a_random_loop(device, seed):
    assert long_runs.check(long_runs.random_loop(seed), device) == "finished"


@pytest.mark.only_on("cpu", "sim")
@pytest.mark.parametrize("has_swap", [True, False])
def test_random_scripts(device, has_swap):
    first = 20 * has_swap + 40 * (device.name == "sim")
    seeds = range(first, first + 10)
    outcomes = [random_scripts.check(seed, device, has_swap) for seed in seeds]
    for way in ("moved", "replayed") if IS_SUPPORTED else ("moved",):
        assert sum(way in outcome for outcome in outcomes) >= 4


@pytest.mark.only_on("sim")
@pytest.mark.slow
@pytest.mark.parametrize("name", check_cuda.CHECKS)
def test_a_check_for_a_real_card(device, name):
    measured, has_passed = check_cuda.CHECKS[name](device, "aot_eager")
    assert has_passed, measured
