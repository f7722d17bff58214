"""What only CUDA does, with that one habit imitated on the simulated device."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch
from loops import (
    crowd_out,
    fill_the_device,
    is_evicted,
    KIB,
    MIB,
    mlps,
    pager_of,
    set_limit,
    sgd,
    update,
)
from torch import nn
from torch._functorch._activation_checkpointing.memory import allocator, link
from torch._functorch._activation_checkpointing.session import session, unseen, upkeep
from torch._inductor import config as inductor


pytestmark = pytest.mark.only_on("sim")
address_of = torch._C.TensorBase.data_ptr


def train(device, steps, model=None):
    optimizer = sgd(model := model or mlps(device))
    for _ in range(steps):
        update(model(torch.randn(512, 16).to("sim")).sum(), optimizer)


def test_a_forked_worker_does_not_call_the_device(device):
    class Transformed(list):
        def __getitem__(self, index):
            return nn.Identity()(super().__getitem__(index))

    def only_in_the_parent(index):
        assert os.getpid() == parent
        return get_stream(index)

    parent, get_stream = os.getpid(), torch._C._accelerator_getStream
    torch._C._accelerator_getStream = only_in_the_parent
    set_limit(MIB)
    model, rows = mlps(device), Transformed([torch.ones(16)] * 40)
    with mock.patch.dict(torch.multiprocessing.current_process()._config, daemon=False):
        loader = torch.utils.data.DataLoader(
            rows, 20, num_workers=1, multiprocessing_context="fork"
        )
        with torch.no_grad():
            assert [len(model(x.to("sim"))) for x in loader] == [20, 20]


def test_nothing_is_timed_while_a_step_is_captured(device):
    set_limit(16 * MIB)
    train(device, 1, model := mlps(device))
    pager_of(device).link.note_stream = lambda *_: True
    with mock.patch.object(link._AcceleratorLink, "mark") as mark:
        train(device, 1, model)
    assert not mark.called


@pytest.mark.parametrize("name", ["data_ptr", "const_data_ptr"])
def test_a_launchers_addresses_hold_until_its_next_op(device, name):
    if not hasattr(torch.Tensor, name):
        return
    fill_the_device(device, MIB)
    scope = {"__name__": "triton.launcher", "x": (x := torch.ones(2**15).to("sim"))}
    address = eval(f"x.{name}()", scope)
    thread = threading.Thread(target=crowd_out, args=(device, MIB))
    thread.start(), thread.join()
    assert address_of(x) == address
    crowd_out(device, MIB)
    assert is_evicted(x)


def test_a_kernel_meets_no_sealed_operand(device):
    """PyTorch takes some kernels only for operands that are not copy-on-write."""
    set_limit(MIB)
    x, pager, seen = torch.ones(2**15).to("sim"), pager_of(device), []
    with pager.lock, torch._C._DisableTorchDispatch():
        pager.copies.send(page := pager.pages_of([x])[0], x.untyped_storage())
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "sinc",
        lambda t: seen.append(torch._C._is_cow_tensor(t)) or t + 0,
        "PrivateUse1",
    )
    x.sinc()
    assert seen == [False] and pager.copies.is_valid(page)


def test_the_reserve_grows_while_the_allocator_stalls(device):
    set_limit(4 * MIB)
    train(device, 3)
    targets = [pager_of(device).target]
    for retries in (1, 2, 2):
        upkeep.retries_of = lambda _, retries=retries: retries
        train(device, 1)
        targets.append(pager_of(device).target)
    assert targets[0] > targets[1] > targets[2] == targets[3]


def test_what_only_the_first_steps_have_pinned_is_given_back(device):
    fill_the_device(device, 2 * MIB)
    kept = [torch.ones(2**16).to("sim") for _ in range(32)]
    host = pager_of(device).link.host
    assert host.reserved > 6 * MIB
    del kept[1:]
    train(device, 5)
    assert host.reserved < 2 * MIB and kept[0].sum() == 2**16


def test_a_setting_that_takes_no_effect_is_not_counted_on(device):
    torch.sim.memory_snapshot = lambda: [{"is_expandable": False}]
    messages = fill_the_device(device, 10 * MIB)
    assert pager_of(device).target <= 8 * MIB and messages == []


def test_pools_and_other_processes_get_ordinary_segments(device):
    @contextlib.contextmanager
    def pool():
        yield settings[-1]

    set_limit(MIB)
    x, settings = torch.arange(4.0 * KIB).to("sim"), []
    allocator._set_expandable, before = settings.append, address_of(x)
    with unseen._in_a_pool(pool) as is_expandable:
        assert not is_expandable
    hooks = unseen.Unseen(session.current().pagers, None)
    shared = hooks._share_with_a_process(lambda _: address_of(x), x.untyped_storage())
    crowd_out(device, MIB)
    assert settings == [False, True] * 2 and before != shared == address_of(x)
    assert x[-1] == 4 * KIB - 1


def test_another_process_takes_half_of_the_card(device):
    device.resize(2 * MIB)
    messages, model = set_limit("auto"), mlps(device)
    train(device, 10, model)
    device.resize(MIB), device.take_peak()
    train(device, 3, model)
    assert pager_of(device).limit.size == MIB and "peaked" not in "".join(messages)


def test_inductor_uses_no_cuda_graphs(device):
    messages = set_limit(MIB)
    with mock.patch("torch._inductor.compile_fx.compile_fx") as compile_fx:
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None)(None, [])
    assert not compile_fx.call_args.kwargs["config_patches"]["triton.cudagraphs"]
    assert "CUDA graphs off" in messages[-1]


@pytest.mark.skipif(not getattr(inductor, "use_fast_triton_launcher", 0), reason="none")
@pytest.mark.only_on("cpu")
def test_inductors_fast_launcher_is_off_whatever_the_backend(device):
    set_limit(MIB)
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))
    assert not inductor.use_fast_triton_launcher


@pytest.mark.only_on("cpu")
def test_dlpacks_table_of_c_functions_is_hidden_under_a_limit(device):
    """With it, a library would take addresses with no call that the pager sees."""
    name = "__dlpack_c_exchange_api__"
    table = getattr(torch.Tensor, name, None)
    set_limit("1GiB")
    assert not hasattr(torch.Tensor, name)
    set_limit(None)
    assert getattr(torch.Tensor, name, None) is table
