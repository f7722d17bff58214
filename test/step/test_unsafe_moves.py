"""A tensor that has moved is the same tensor, and none moves while that is unsafe."""

import contextlib
import ctypes
import errno
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from loops import (
    complaints,
    crowd_out,
    extension,
    fill_the_device,
    is_evicted,
    KIB,
    MIB,
    mlps,
    pager_of,
    set_limit,
    the_same_under_a_limit,
    update,
)
from test_optimizers import SIZE, Tuning
from torch import nn
from torch._functorch._activation_checkpointing.memory import calls, host, pager
from torch._functorch._activation_checkpointing.step_limit import StepLimitError
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.random_scripts import without_the_swap


everywhere = pytest.mark.only_on("cpu", "sim")


def counting(device, count=2**14):
    return torch.arange(float(count), device=device.name)


@everywhere
@pytest.mark.parametrize("has_swap", [True, False])
def test_it_is_the_same_tensor(device, has_swap):
    has_swap or without_the_swap()
    fill_the_device(device, MIB)
    weight, seen = nn.Parameter(counting(device)), []
    weight.register_hook(lambda gradient: seen.append(gradient[3].item()))
    view, storage, loss = (
        weight.detach()[2:],
        weight.untyped_storage(),
        weight.square().sum(),
    )
    crowd_out(device, MIB)
    assert is_evicted(weight) and weight.untyped_storage() is storage
    assert (type(weight), weight.device.type, weight._version) == (
        nn.Parameter,
        device.name,
        0,
    )
    assert storage.resizable() and storage.new().nbytes() == 0
    loss.backward()
    crowd_out(device, MIB)
    view[0] = -1
    assert (seen, weight[:4].tolist(), weight._version) == ([6], [0, 1, -1, 3], 1)


@everywhere
def test_an_edit_that_leaves_no_sign_is_kept(device):
    fill_the_device(device, MIB)
    weight = counting(device).view(128, 128)
    for value in (5.0, 6.0):
        weight @ weight
        ctypes.c_float.from_address(weight.data_ptr()).value = value
        nn.Identity()(0)
        crowd_out(device, MIB)
        assert is_evicted(weight) and weight[0, 0] == value


@everywhere
def test_python_takes_an_address_and_then_allocates(device):
    class Kernel(nn.Module):
        def forward(self, x):
            pointer = ctypes.c_void_p(x.data_ptr())
            nn.Identity()(x)
            crowd_out(device, MIB)
            return pointer.value == x.data_ptr()

    fill_the_device(device, MIB)
    x = counting(device)
    assert Kernel()(x)
    address = x.data_ptr()
    nn.Identity()(0)
    crowd_out(device, MIB)
    assert address == x.data_ptr() and not is_evicted(x)
    del address
    nn.Identity()(0)
    crowd_out(device, MIB)
    assert is_evicted(x)


@everywhere
def test_an_extension_takes_an_address_and_then_allocates(device):
    library = extension()
    fill_the_device(device, MIB)
    x = counting(device)
    assert library.keeps_its_address(ctypes.c_void_p(x._cdata), 16) == 1
    assert pager_of(device).traffic


@everywhere
def test_another_thread_is_inside_a_kernel(device):
    @torch.library.custom_op("unsafe_moves::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        address = torch._C.TensorBase.data_ptr(x)
        inside.wait(), inside.wait()
        seen.append(address == torch._C.TensorBase.data_ptr(x))
        return x[:1].clone()

    fill_the_device(device, MIB)
    x, inside, seen = counting(device), threading.Barrier(2), []
    (thread := threading.Thread(target=slow, args=(x,))).start()
    inside.wait()
    crowd_out(device, MIB)
    inside.wait()
    thread.join()
    crowd_out(device, MIB)
    assert seen == [True] and is_evicted(x)


@pytest.mark.only_on("sim")
def test_tensors_that_another_stream_uses(device):
    """The device's race detector is what can fail here."""
    fill_the_device(device, MIB)
    main, side = torch.accelerator.current_stream(), torch.Stream(device.name)
    x = counting(device).view(128, 128)
    for _ in range(3):
        side.wait_stream(main)
        with side:
            y = x @ x
        crowd_out(device, MIB)
        assert is_evicted(x) and is_evicted(y)
        with side:
            x @ y
        del y


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("is_away", [False, True])
@pytest.mark.parametrize("export", [torch.Tensor.numpy, torch.from_dlpack, "shared"])
def test_memory_that_something_else_has_the_address_of(device, export, is_away):
    fill_the_device(device, MIB)
    x = counting(device)
    is_away and crowd_out(device, MIB)
    other = x.share_memory_() if export == "shared" else export(x)
    address = int(x.data_ptr())
    nn.Identity()(0)
    crowd_out(device, 2 * MIB)
    x[0] = 7
    assert other[0] == 7 and x.data_ptr() == address and x[1:4].tolist() == [1, 2, 3]


@pytest.mark.only_on("sim")
def test_what_a_collective_or_a_cuda_graph_has_touched_stays(device):
    dist.init_process_group("sim:fake", rank=0, world_size=2, store=FakeStore())
    fill_the_device(device, MIB)
    reduced, captured = counting(device), counting(device)
    crowd_out(device, MIB)
    dist.all_reduce(reduced)
    captured.view(128, 128) @ captured.view(128, 128)
    torch.sim.is_current_stream_capturing = lambda: True
    torch.accelerator.current_stream().synchronize()
    with torch.Stream(device.name) as stream:
        result = captured + 1
    stream.synchronize()
    del torch.sim.is_current_stream_capturing
    crowd_out(device, 2 * MIB)
    assert not any(map(is_evicted, (reduced, captured, result)))


@pytest.mark.only_on("cpu")
def test_a_fork_sees_no_later_write_and_its_parent_none_of_its(device):
    fill_the_device(device, MIB)
    x = counting(device)
    crowd_out(device, MIB)
    assert is_evicted(x)
    read, write = os.pipe()
    if not (child := os.fork()):
        os.read(read, 1)
        x[1] = 9
        os._exit(int(x[0]))
    x[0] = 5
    nn.Identity()(0)  # at which the parent gets new files
    x[0] += 1
    os.write(write, b".")
    assert os.waitpid(child, 0)[1] == 0 and x[:2].tolist() == [6, 1]
    assert not pager_of(device).link.host.has_forked


@pytest.mark.only_on("cpu")
def test_sparse_gradients(device):
    def script():
        model = nn.Sequential(nn.Embedding(512, 64, sparse=True), mlps(device, 2, 64))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randint(512, (64,))).sum().backward()
        update(model(torch.randint(512, (64,))).sum(), optimizer)
        return model.state_dict()

    the_same_under_a_limit(device, script, 400 * KIB)


@pytest.mark.only_on("sim")
def test_an_op_that_fails_half_way_has_no_effect(device):
    """This device draws its numbers and updates its statistics before it allocates."""

    def script():
        norm = nn.BatchNorm1d(64).to(device.name)
        return [
            nn.functional.dropout(norm(counting(device).view(-1, 64))) for _ in range(8)
        ], norm.state_dict()

    with (
        mock.patch.object(calls.OpCall, "_make_room", lambda *_: True),
        mock.patch.object(calls.Pager, "_check"),  # it counts on that room
    ):
        the_same_under_a_limit(device, script, 512 * KIB)


@pytest.mark.only_on("sim")
def test_a_device_that_cannot_work_in_place(device):
    def script():
        model = mlps(device, 6, 32)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            update(model(torch.randn(256, 32).to(device.name)).sum(), optimizer)
        return model.state_dict()

    def checked(call):
        assert not call._evicted(), call.op
        return on_device(call)

    on_device, torch.version.hip = calls.OpCall._on_device, "7"
    with (
        mock.patch.object(calls.OpCall, "_on_device", checked),
        mock.patch("loops.complaints", lambda _: []),
    ):
        messages = the_same_under_a_limit(device, script, 0.4)
    assert "moves only activations and optimizer state" in complaints(messages)[0]
    device.resize(None)
    weight = nn.Parameter(torch.ones(2**12).to("sim"))
    assert crowd_out(device, 2 * MIB) and not is_evicted(weight)


@pytest.mark.only_on("sim")
def test_a_device_that_shares_its_memory_with_the_host_moves_nothing(device):
    torch.sim.get_device_properties = lambda _: types.SimpleNamespace(is_integrated=1)
    messages = fill_the_device(device, 2 * SIZE)
    with pytest.raises(StepLimitError, match="has no room"):
        Tuning(device, None).steps(1)
    assert "moves nothing" in messages[-1] and not pager_of(device).link.host.reserved


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@everywhere
def test_a_full_host_or_disk_is_a_clear_error_that_loses_nothing(device):
    want = Tuning(device, None).steps(2).weights()
    fill_the_device(device, 3 * SIZE)
    tuning = Tuning(device, None).steps(1)
    cause = "No space left.*TMPDIR" if device.name == "cpu" else "left for data loaders"
    with (
        mock.patch.object(host, "free_host_memory", lambda: 200 * MIB),
        mock.patch.object(os, "posix_fallocate", no_space),
        pytest.raises(StepLimitError, match=cause),
    ):
        [torch.ones(SIZE // 4, device=device.name) for _ in range(9)]
    assert tuning.steps(1).weights() == want


@everywhere
def test_ctrl_c_at_any_line_of_a_move_loses_nothing(device):
    def interrupt(frame, event, _):
        if frame.f_code.co_filename != pager.__file__:
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    set_limit(MIB)
    weights = [torch.full((256, 256), float(n), device=device.name) for n in range(6)]
    for stop in range(0, 600, 3):  # noqa: B007
        lines = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            for weight in weights:
                weight[:1] @ weight
                weight.clone()
        sys.settrace(None)
        assert [(w.min().item(), w.max().item()) for w in weights] == [
            (n, n) for n in range(6)
        ]


@pytest.mark.only_on("cpu")
def test_a_temporary_folder_that_is_held_in_memory_is_reported(device):
    kind = subprocess.getoutput("stat -f -c %T /dev/shm")
    tempfile.tempdir = "/dev/shm"
    messages = fill_the_device(device, MIB)
    crowd_out(device, 2 * MIB)
    assert any("held in memory" in message for message in messages) == (kind == "tmpfs")


@pytest.mark.only_on("sim")
def test_what_is_on_the_host_stays_there_while_its_address_is_kept(device):
    fill_the_device(device, MIB)
    x = torch.ones(128, 128).to("sim")
    crowd_out(device, MIB)
    address = x.data_ptr()
    assert is_evicted(x) and (x @ x)[0, 0] == 128 and x.data_ptr() == address


@pytest.mark.only_on("sim")
def test_fetched_memory_is_not_reused_while_another_stream_reads_it(device):
    """The script's ``record_stream`` was for the memory that the tensor had before."""
    fill_the_device(device, MIB)
    x, side = torch.ones(128, 128).to("sim"), torch.Stream("sim")
    x.record_stream(side)
    crowd_out(device, MIB)
    assert is_evicted(x) and (x @ x).numel() and not is_evicted(x)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        total = x.sum()
    del x
    side.synchronize()
    assert total == 128 * 128


@pytest.mark.only_on("sim")
def test_a_block_that_a_collective_has_used_is_not_reused_at_once(device):
    """Its stream is not one that the pager knows, so the host has to wait."""
    dist.init_process_group("sim:fake", rank=0, world_size=2, store=FakeStore())
    fill_the_device(device, MIB)
    tensors = [torch.ones(2**16).to("sim") for _ in range(6)]
    for tensor in tensors:
        dist.all_reduce(tensor)
    assert any(map(is_evicted, tensors))
    with mock.patch.object(torch.accelerator, "synchronize") as synchronize:
        del tensors, tensor
        assert pager_of(device).demand < KIB and synchronize.called
