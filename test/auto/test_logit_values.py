"""Deferred logits give eager mode's values and gradients, whenever they are read."""

import os

import pytest
import torch
from logit_scripts import Script
from loops import set_limit

from torch_knapsack import auto
from torch_knapsack.auto.logits.tensor import Deferred


# For a longer search.
MORE = int(os.environ.get("MORE_SEEDS", "1"))


def length_that_eager_mode_allows(seed, device):
    script = Script(seed, device)
    for index, action in enumerate(actions := script.actions()):
        try:
            script.do(action)
        except RuntimeError:
            return index
    return len(actions)


def run(seed, device, length):
    script, deferred = Script(seed, device), 0
    for action in [*script.actions()[:length], "finish"]:
        try:
            script.do(action)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {script.log}") from error
        deferred += any(type(t) is Deferred and not t.is_read for t in script.pool)
    return script, deferred


def compare(seeds, device):
    set_limit("lowest")
    deferred = 0
    for seed in seeds:
        auto.install("none")
        length = length_that_eager_mode_allows(seed, device)
        expected = run(seed, device, length)[0]
        auto.install()
        script, count = run(seed, device, length)
        deferred += count
        assert len(script.seen) == len(expected.seen)
        for ours, theirs, time in zip(script.seen, expected.seen, script.times):
            scale = (
                1 if theirs is None or not theirs.numel() else theirs.abs().max() + 1
            )
            torch.testing.assert_close(
                ours,
                theirs,
                rtol=0,
                atol=float(scale) * (1e-5 if script.is_exact else 3e-2),
                msg=f"seed {seed}: {script.log[:time]}",
            )
    assert deferred > 5 * len(seeds)


def test_random_scripts(device):
    first = 10**6 * (device.name == "sim")
    with torch.compiler.set_stance("force_eager"):
        compare(range(first, first + 100 * MORE), device.name)


@pytest.mark.only_on("cpu")
def test_random_scripts_whose_small_results_are_compiled(device):
    compare(range(-12 * MORE, 0), device.name)
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] > 10
