"""A few of the random loops of ``make bench-long-runs``, and ``make check-cuda``."""

import pytest
from loops import needs_offloading

from benchmarks import check_cuda, long_runs


@needs_offloading
@pytest.mark.only_on("sim")
@pytest.mark.parametrize("seed", [0, 1, 16, 155])
def test_a_random_loop(device, seed):
    assert "finished" in long_runs.check(long_runs.random_loop(seed), device)


@needs_offloading
@pytest.mark.only_on("sim")
@pytest.mark.slow
@pytest.mark.parametrize("name", check_cuda.CHECKS)
def test_a_check_for_a_real_card(device, name):
    measured, has_passed = check_cuda.CHECKS[name](device, "aot_eager")
    assert has_passed, measured
