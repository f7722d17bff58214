"""What a limit comes to on a device, and what its refusal says."""

import logging
import os
import pickle
import queue
import re

import pytest
import torch
from loops import (
    assert_fills,
    compiled,
    complaints,
    fill_the_device,
    MIB,
    mlps,
    set_limit,
    sgd,
    Training,
    update,
    whole,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._activation_checkpointing.hooks import step as step_hooks, waiting
from torch._functorch._activation_checkpointing.peak_limit import (
    parse_peak_limit,
    PeakLimitError,
)
from torch._functorch._activation_checkpointing.step.allocator import free_host_memory
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.compilers import nop
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("limit", ["auto", "6MiB", "100%"])
def test_the_limit_is_what_the_device_has(device, limit):
    device.resize(size := 7 * MIB // 2)
    messages = set_limit(limit)
    assert_fills(Training(device).steps(4).peak(), size)
    assert "expandable_segments" in messages[0]
    assert ("lowered from 6.00MiB to 3.50MiB" in messages[1]) == (limit == "6MiB")
    assert len(messages) == 2 + (limit == "6MiB")


@pytest.mark.only_on("sim")
def test_an_allocator_that_the_user_has_set_up_is_left_to_fragment(device):
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:False"
    messages = fill_the_device(device, 5 * MIB)
    assert_fills(Training(device).steps(6).peak(), 5 * MIB, 0.4)
    assert complaints(messages) == [] and "expandable" not in "".join(messages)


def test_the_lowest_plans_and_the_limit_that_they_take(device):
    messages = set_limit("lowest")
    peak = Training(device).steps(3).peak()
    limit = parse_peak_limit(re.search("A limit of '(.*)' would", messages[-1])[1])
    assert peak <= limit < 1.25 * peak and limit < 2 * MIB
    messages = fill_the_device(device, limit)
    Training(device).steps(4)
    assert complaints(messages) == []


def test_free_host_memory_is_within_every_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n",
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/task/memory.current": "100\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.current": "3000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2500\ninactive_file 400\n",
    }
    found = [free_host_memory(tmp_path)]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        found.append(free_host_memory(tmp_path))
    assert found == [None, *[8000 * 1024] * 6, 2400]


def refusal_of(train):
    with pytest.raises(PeakLimitError) as caught:
        train()
    return pickle.loads(pickle.dumps(caught.value))


def test_a_limit_that_cannot_be_met_names_one_that_can(device):
    messages = set_limit(MIB // 2)
    error = refusal_of(lambda: Training(device).steps(3))
    assert "over the step_memory_limit" in complaints(messages)[0]
    for part in [
        "parameters",
        "gradients",
        "optimizer.state",
        "other.tensors",
        "activations",
    ]:
        assert re.search(rf"\n  {part} +[\d.]+\w*B", str(error))
    messages = fill_the_device(device, error.lowest)
    assert_fills(Training(device).steps(4).peak(), error.lowest, 0.3)
    assert complaints(messages) == []


def wide(device):
    layers = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4))
    return nn.Sequential(*layers).to(device.name)


@pytest.mark.parametrize(
    ("size", "offloads"), [(1.5, True), (2.5, False), (3.5, False)]
)
def test_a_device_too_small_to_measure_a_step_on(device, size, offloads):
    """It runs out in the first backward, or has no room for the optimizer's state."""
    config.step_memory_offload = offloads

    def train():
        torch._dynamo.reset()
        model = wide(device)
        run, optimizer = compiled(model), torch.optim.AdamW(model.parameters())
        for _ in range(4):
            update(run(torch.randn(64, 256, device=device.name)).sum(), optimizer)

    fill_the_device(device, int(size * MIB))
    error = refusal_of(train)
    assert "Shard them" in str(error) and "hrink the batch" not in str(error)
    messages = fill_the_device(device, error.lowest)
    device.take_peak()
    train()
    assert_fills(device.take_peak(), error.lowest, 0.35)
    assert complaints(messages) == []


def test_a_refusal_names_the_line_that_allocates(device):
    def penalty(y):
        return torch.cdist(y.detach(), y.detach()).max()

    def train():
        for _ in range(3):
            y = run(torch.randn(1024, 16, device=device.name))
            update(y.sum() * penalty(y), optimizer)

    set_limit(MIB)
    model = mlps(device, 1)
    run, optimizer = compiled(model), sgd(model)
    assert re.search(r"MiB at .*test_limits.py:\d+, in penalty", str(refusal_of(train)))


@pytest.mark.parametrize("has_room", [True, False])
def test_the_lowest_limit_covers_an_evaluation_before_the_first_step(device, has_room):
    def train():
        training = Training(device, lambda compile, blocks: whole(compile, blocks[:1]))
        with torch.no_grad():
            training.loss(training.batch(4096))
        training.steps(3)

    set_limit(MIB // 2) if has_room else fill_the_device(device, 2 * MIB)
    messages = fill_the_device(device, refusal_of(train).lowest)
    train()
    assert complaints(messages) == []


def test_a_search_for_the_batch_size_starts_clean(device):
    messages, model = fill_the_device(device, 8 * MIB), wide(device)
    run = compiled(lambda x: model(x).square().mean())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    refused = []
    for rows in (6500, 5000, 3000):
        try:
            optimizer.zero_grad()
            for _ in range(4):
                device.take_peak()
                update(run(torch.randn(rows, 256, device=device.name)), optimizer)
        except torch.OutOfMemoryError as error:
            (text,) = error.args  # what accelerate and Lightning look at
            assert "CUDA out of memory." in text and "can't allocate memory" in text
            assert isinstance(error, PeakLimitError)
            refused.append(rows)
    assert refused == [6500, 5000]
    assert_fills(device.take_peak(), 8 * MIB, 0.2)
    assert "planned a peak" in messages[-1]


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_limit_that_cannot_act_says_so_after_the_first_step(device, is_compiled):
    model = mlps(device, 1)
    optimizer = None if is_compiled else sgd(model)
    messages = set_limit("auto")
    if is_compiled:
        run = compiled(model)
        run(torch.randn(8, 16)).sum().backward()
        run(torch.randn(8, 16))
    else:
        update(model(torch.randn(8, 16)).sum(), optimizer)
    (message,) = messages
    assert ("end_step()" if is_compiled else "torch.compile") in message


@pytest.mark.only_on("cpu")
def test_a_long_compile_says_what_it_is_for(device):
    lines, handler = queue.Queue(), logging.Handler()
    handler.emit = lambda record: lines.put(record.getMessage())
    waiting.log.addHandler(handler)
    clock, seen = step_hooks.clock, []

    def slow(module, _):
        """As if the time for the next line had just run out."""
        assert clock._stopped is not None
        clock.stop()
        clock._due = clock._seconds
        clock.start()
        seen.append(lines.get(timeout=60))
        clock.stop()
        clock._due = 10**6
        return make_boxed_func(module)

    set_limit(64 * MIB)
    model = mlps(device, 2)
    backend = aot_autograd(fw_compiler=slow, bw_compiler=nop, partition_fn=min_cut)
    run, optimizer = torch.compile(model, backend=backend), sgd(model)
    for _ in range(3):
        update(run(torch.randn(4096, 16)).sum(), optimizer)
    assert "first two steps" in seen[0] and "faster plans" in seen[-1]
    assert clock._stopped is None
