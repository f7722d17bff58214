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
    complaints,
    fill_the_device,
    MIB,
    mlps,
    pager_of,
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
from torch._functorch._activation_checkpointing.memory.host import free_host_memory
from torch._functorch._activation_checkpointing.peak_limit import (
    parse_peak_limit,
    PeakLimitError,
)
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
    limit = parse_peak_limit(
        re.findall("A limit of '(.*?)' would", " ".join(messages))[-1]
    )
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


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("has_room", [True, False])
def test_with_moves_off_a_refusal_names_a_limit_that_works(device, backend, has_room):
    """An evaluation comes first, and the optimizer's state with the first update."""

    def train():
        training = Training(device, whole, backend)
        with torch.no_grad():
            training.loss(training.batch(2048))
        return training.steps(4)

    device.resize(None if has_room else MIB // 2)
    set_limit(MIB // 2, step_memory_offload=False)
    error = refusal_of(train)
    assert "nothing may move. The largest: " in str(error)
    assert has_room != bool(pager_of(device).traffic)
    config.step_memory_limit = None
    messages = fill_the_device(device, error.lowest)
    device.take_peak()
    train()
    assert_fills(device.take_peak(), error.lowest, 0.15)
    assert complaints(messages) == [] and not pager_of(device).traffic


def wide(device):
    layers = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4))
    return nn.Sequential(*layers).to(device.name)


def test_with_moves_off_a_script_that_never_trains_is_refused_too(device):
    set_limit(MIB // 2, step_memory_offload=False)
    model = wide(device)
    with torch.no_grad():
        error = refusal_of(
            lambda: [model(torch.ones(256, device=device.name)) for _ in range(99)]
        )
    assert MIB < error.lowest < 1.2 * MIB


def test_the_line_on_slowness_names_what_is_large(device):
    def penalty(y):
        return (y.detach() @ y.detach().T).max()

    messages, model = fill_the_device(device, MIB), mlps(device, 1)
    optimizer = sgd(model)
    for _ in range(5):
        y = model(torch.randn(1024, 16, device=device.name))
        update(y.sum() * penalty(y), optimizer)
    lines = [message for message in messages if "--max-slowdown" in message]
    line = penalty.__code__.co_firstlineno + 1
    assert len(lines) <= 2  # the first step also builds the model
    assert f"4.00MiB of other tensors made at test_limits.py:{line}" in lines[0]


def test_a_model_that_only_generates_gets_that_line_too(device):
    messages, model = fill_the_device(device, MIB // 2), wide(device)
    with torch.no_grad():
        for _ in range(40):
            model(torch.ones(1024, 256, device=device.name))
    assert sum("the model needs" in message for message in messages) == 1


def test_with_room_nothing_moves_and_nothing_is_said(device):
    peak = Training(device, backend=None).steps(2).peak()
    messages = fill_the_device(device, int(1.1 * peak))
    Training(device, backend=None).steps(3)
    assert [message for message in messages if "turned on" not in message] == []
    assert pager_of(device).link.host.reserved == 0


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("sizes", [(8192, 4096, 256), (128, 256, 8192, 256)])
def test_a_search_for_the_batch_size_stops_at_the_slowdown(device, sizes):
    fill_the_device(device, 8 * MIB)
    config.step_memory_max_slowdown, model = 1.2, wide(device)
    optimizer, refused = torch.optim.AdamW(model.parameters()), []
    for rows in sizes:
        try:
            optimizer.zero_grad()
            for _ in range(3):
                batch = {"size": (rows, 256), "device": device.name}
                update(model(torch.randn(**batch)).square().mean(), optimizer)
        except torch.OutOfMemoryError as error:
            (text,) = error.args  # what accelerate and Lightning look at
            assert "CUDA out of memory." in text and "can't allocate memory" in text
            assert isinstance(error, PeakLimitError) and "allows 1.2." in text
            refused.append(rows)
    assert refused == [rows for rows in sizes if rows > 256]


@pytest.mark.only_on("sim")
def test_a_run_that_has_got_going_is_not_ended_for_its_slowdown(device):
    messages = fill_the_device(device, 8 * MIB)
    config.step_memory_max_slowdown, model = 1.2, wide(device)
    optimizer = sgd(model)
    for rows in (*[128] * 12, 8192, 8192):
        update(model(torch.randn(rows, 256, device=device.name)).sum(), optimizer)
    assert "--max-slowdown" in messages[-1]


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("step_memory_limit", 0.9, "step_memory_limit must be.*'auto'"),
        ("step_memory_offload", "False", "must be True or False"),
        ("step_memory_reserve", "5%", "step_memory_reserve must be"),
        ("step_memory_reserve", 1, "step_memory_reserve must be"),
        ("step_memory_max_slowdown", "50%", "such as 1.5 for 50% slower"),
        ("step_memory_max_slowdown", 0.5, "from 1 up"),
    ],
)
def test_a_setting_that_is_refused(device, name, value, cause):
    set_limit(MIB)
    with pytest.raises(RuntimeError, match=cause):
        setattr(config, name, value)


@pytest.mark.only_on("cpu")
def test_a_share_of_an_accelerator_on_the_cpu(device):
    set_limit("90%")
    with pytest.raises(RuntimeError, match="'90%' is a share of an accelerator"):
        Training(device, backend=None).step()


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

    set_limit(8 * MIB)
    model = mlps(device, 2)
    backend = aot_autograd(fw_compiler=slow, bw_compiler=nop, partition_fn=min_cut)
    run, optimizer = torch.compile(model, backend=backend), sgd(model)
    for _ in range(3):
        update(run(torch.randn(4096, 16)).sum(), optimizer)
    assert "first plans" in seen[0] and "faster plans" in seen[-1]
    assert clock._stopped is None
