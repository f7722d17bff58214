"""Copies run beside the compute, and a wrong guess at the future costs only time."""

import ctypes
import gc
from unittest import mock

import pytest
import torch
from loops import complaints, extension, fill_the_device, pager_of, set_limit
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory import host
from torch._functorch._activation_checkpointing.memory.copies import CopyState
from torch._functorch._activation_checkpointing.memory.errors import HostFullError
from torch._functorch._activation_checkpointing.step_limit import StepLimitError

from benchmarks.devices import sim
from benchmarks.random_scripts import snapshot, without_the_swap
from benchmarks.streamed import build, Job, Shape, Tuning


pytestmark = pytest.mark.only_on("sim")
SHAPE = Shape(layers=8, width=64, hidden=320, vocabulary=200, rows=2, length=64)
# A card on which that shape is as large as a real model.
SCALE = 64


def parameters_of(job):
    return sum(p.nbytes for p in build(job).parameters())


def train(job, steps=5, rival=""):
    """What it has learnt, and the counts of its last step."""
    tuning = Tuning(job, "sim", rival)
    for _ in range(steps):
        sim.take_counts()
        list(tuning.step())
    counts = sim.take_counts()
    return snapshot((tuning.trained, tuning.losses)), counts


@pytest.mark.parametrize(
    ("kind", "most"),
    [
        ("lora", 1.15),
        ("adamw", 1.5),
        ("lion", 1.4),
        ("mixture", 2.6),
    ],
)
def test_a_model_larger_than_the_device_is_hardly_slower(device, kind, most):
    sim.set_rates(SCALE)
    want, free = train(job := Job(kind, SHAPE))
    messages = fill_the_device(device, int(0.7 * parameters_of(job)))
    got, counts = train(job)
    assert got == want and complaints(messages) == []
    assert (slowdown := counts.seconds / free.seconds) < most
    assert counts.waits == free.waits
    said = float(messages[-1].partition(" about ")[2].split()[0])
    assert said == pytest.approx(slowdown, rel=0.1)


def test_the_link_is_measured_and_decides_between_moving_and_recomputing(device):
    job, results = Job("lora", SHAPE), []
    for link in (100, 6):
        config.step_memory_limit = None
        device.resize(None)
        gc.collect()
        sim.set_rates(SCALE, link_gbs=link)
        unit = train(job, 1, "checkpointing")[1]
        fill_the_device(device, unit.peak)
        counts = train(job)[1]
        rates = pager_of(device).clock.rates
        assert rates == pytest.approx([link * 1e9 / SCALE**2] * 2, rel=0.01)
        assert counts.seconds < 1.1 * unit.seconds, (link, counts, unit)
        results.append(counts)
    fast, slow = results
    assert fast.busy < slow.busy and fast.bytes_to_host > 2 * slow.bytes_to_host, (
        results
    )


def frozen(device):
    torch.manual_seed(0)
    layers = (nn.Linear(128, 128, bias=False) for _ in range(32))
    return nn.Sequential(*layers).to(device.name).requires_grad_(False)


FROZEN = 32 * 128 * 128 * 4


def test_weights_are_streamed_with_no_steps_and_are_not_copied_back(device):
    sim.set_rates(SCALE)
    fill_the_device(device, FROZEN // 2)
    model, x = frozen(device), torch.ones(256, 128, device=device.name)
    with torch.no_grad():
        for _ in range(4):
            sim.take_counts()
            model(x)
    counts = sim.take_counts()
    assert counts.seconds < 1.1 * counts.busy
    assert counts.bytes_to_device > FROZEN / 2 > 4 * counts.bytes_to_host, counts


def through_data(weight):
    weight.data.mul_(2)


def through_its_address(weight):
    values = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    torch.frombuffer(values, dtype=torch.float32).mul_(2)


def from_cpp(weight):
    extension().doubles_in_place(ctypes.c_void_p(weight._cdata))


@pytest.mark.parametrize("has_swap", [True, False])
@pytest.mark.parametrize("edit", [through_data, through_its_address, from_cpp])
def test_an_edit_of_a_frozen_weight_is_not_lost(device, edit, has_swap):
    """Whether its copy is on the host, on its way there, or on its way back."""
    has_swap or without_the_swap()
    sim.set_rates(SCALE)
    states, results = set(), []

    def edit_some(module, _):
        for layer in model[len(results) % 4 :: 4]:
            page = pager and pager.pages_of([layer.weight])[0]
            states.add(page and page.copy and page.copy.state)
            edit(layer.weight)

    def script():
        results.clear()
        x = torch.ones(64, 128, device=device.name)
        for call in range(8):
            with torch.no_grad(), model[4 * call].register_forward_pre_hook(edit_some):
                results.append(model(x).tolist())
        return list(results)

    model, pager = frozen(device), None
    want = script()
    del model
    fill_the_device(device, FROZEN // 2)
    model, pager = frozen(device), pager_of(device)
    assert script() == want
    assert states >= {CopyState.ON_HOST, CopyState.ARRIVING}


def test_a_step_that_departs_from_the_timeline_is_caught_up_with(device):
    sim.set_rates(SCALE)
    job = Job("lora", SHAPE)
    fill_the_device(device, int(0.7 * parameters_of(job)))
    tuning, seconds = Tuning(job, "sim"), []
    tokens = torch.ones(2, 64, dtype=torch.long, device=device.name)
    for step in range(7):
        with torch.no_grad():
            for _ in range(3 * (step == 5)):
                tuning.model(tokens)
        sim.take_counts()
        list(tuning.step())
        seconds.append(sim.take_counts().seconds)
    assert max(seconds[5:]) < 1.15 * seconds[4]


def test_a_full_host_is_no_reason_to_stop_where_recomputing_would_do(device):
    sim.set_rates(SCALE, link_gbs=1000)
    want, free = train(job := Job("lora", SHAPE), 3)
    fill_the_device(device, int(0.6 * free.peak))
    check = host.HostMemory._check_memory

    def small_host(memory, size):
        if memory.reserved:
            raise HostFullError("the host is full")
        check(memory, size)

    with mock.patch.object(host.HostMemory, "_check_memory", small_host):
        assert train(job, 3)[0] == want
    assert pager_of(device).is_host_full


def test_max_slowdown_judges_the_hidden_copies_and_not_the_first_steps(device):
    sim.set_rates(SCALE)
    job = Job("lora", SHAPE)
    set_limit(limit := int(0.7 * parameters_of(job)), step_memory_max_slowdown=1.8)
    train(job, 6)
    config.step_memory_limit = None
    gc.collect()
    sim.set_rates(SCALE, link_gbs=2)
    set_limit(limit)
    with pytest.raises(StepLimitError, match="max-slowdown"):
        train(job, 3)


def test_copies_and_replays_have_labels_in_a_profile(device):
    job = Job("lora", SHAPE)
    fill_the_device(device, int(0.7 * parameters_of(job)))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU]
    ) as run:
        train(job._replace(shape=SHAPE._replace(layers=4)), 1)
    names = {event.name.partition("step_memory_limit::")[2] for event in run.events()}
    assert names >= {"evict", "fetch", "replay"}
