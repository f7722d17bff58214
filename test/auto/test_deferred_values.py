"""Deferred tensors give eager mode's values and gradients, whenever they are read."""

import os
import tempfile

import pytest
import torch
from deferring_scripts import Script
from loops import Block, set_limit
from torch import nn
from torch._functorch._activation_checkpointing.units.tape.saved import IS_SUPPORTED
from torch.utils import cpp_extension

from torch_knapsack import auto
from torch_knapsack.auto.deferred import origins, running
from torch_knapsack.auto.deferred.tensor import Deferred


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
        deferred += any(
            type(t) is Deferred and t.recipe is not None for t in script.pool
        )
    return script, deferred


def compare(seeds, device):
    set_limit("lowest")
    # These tensors are far too small to be worth it.
    origins.has_no_room, deferred, sliced = lambda *_: True, 0, []
    run_routes = running._run_routes
    running._run_routes = lambda *given: sliced.append(given[1]) or run_routes(*given)
    for seed in seeds:
        auto.install("none")
        length = length_that_eager_mode_allows(seed, device)
        expected = run(seed, device, length)[0]
        auto.install()
        running._LEAST_BYTES, running._LOWEST_SHARE = 2 ** (8 + seed % 4), 0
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
                msg=f"seed {seed}: {script.log[:time]}\n{{}}".format,
            )
    assert deferred > 5 * len(seeds) and sum(n > 1 for n in sliced) > 2 * len(seeds)


def test_random_scripts(device):
    first = 10**6 * (device.name == "sim")
    compare(range(first, first + 40 * MORE), device.name)


@pytest.mark.only_on("cpu")
def test_native_code_gets_their_values(device):
    source = """
        double first(std::vector<at::Tensor> x) { return *(float*)x[0].data_ptr(); }"""
    set_limit("1MiB")
    auto.install()
    with tempfile.TemporaryDirectory() as folder:
        native = cpp_extension.load_inline(
            "native", source, functions="first", build_directory=folder
        )
    head, x = torch.nn.Linear(4, 1024), torch.randn(512, 4)
    assert (logits := head(x)).recipe is not None
    assert native.first([logits]) == pytest.approx(head(x[:1])[0, 0].item())


@pytest.mark.only_on("cpu")
@pytest.mark.skipif(not IS_SUPPORTED, reason="torch 2.9 has no tapes")
def test_a_tape_rebuilds_what_a_recipe_reads(device):
    def gradients():
        torch.manual_seed(0)
        model, x = nn.Sequential(*(Block() for _ in range(8))), torch.randn(2048, 32)
        device.take_peak()
        loss = model(x).square().mean()
        held = (device.take_peak(), device.take_peak())[1]
        loss.backward()
        return held, [p.grad for p in model.parameters()]

    expected = gradients()[1]
    torch._functorch.config.step_memory_offload = False
    set_limit("lowest")
    auto.install()
    held, got = gradients()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    # Each block keeps its input, but not the normed one that its hidden layer is made
    # from.
    assert held < 14 * 2048 * 32 * 4
