"""Whole jobs, which evaluate, save and resume, on 0.4 times their parameters."""

import pytest
from loops import the_same_under_a_limit

from benchmarks import full_tunes
from benchmarks.random_scripts import without_the_swap
from benchmarks.tutorials import Options


pytest.importorskip("peft")


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("has_swap", [True, False])
@pytest.mark.parametrize(
    "job",
    ["llama_lora", "llama_adamw", "llama_lion"],
)
def test_it_has_the_bits_of_a_large_device(device, job, has_swap):
    has_swap or without_the_swap()
    full_tunes.DEPTH = 4
    size = sum(parameter.nbytes for parameter in full_tunes.small_llama().parameters())
    options = Options(device.name, 2, checkpoints=False)
    the_same_under_a_limit(
        device, lambda: full_tunes.JOBS[job](options), int(0.4 * size)
    )
