"""A compiled backward returns all of its gradients at once, and they are paged."""

from functools import reduce

import pytest
import torch
import torch.distributed as dist
from loops import compiled, complaints, fill_the_device, pager_of, set_limit
from test_optimizers import SIZE, Tuning
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.mark.only_on("cpu")
def test_accumulation_with_no_room_for_two_sets_of_gradients(device):
    options = {"kind": torch.optim.SGD, "lr": 10}
    want = Tuning(device, None, **options).steps(4, micro_batches=3).weights()
    messages = fill_the_device(device, int(2.5 * SIZE))
    tuning = Tuning(device, "all", **options).steps(4, micro_batches=3)
    assert tuning.weights() == want
    assert complaints(messages) == [] and pager_of(device).traffic


def late_and_uneven(tuning):
    for step in range(9):
        for rows in (8,) if step < 4 else (8, 7) if step == 8 else (8, 8):
            tuning.backward(rows)
        tuning.optimizer.step()
        tuning.optimizer.zero_grad()
    return tuning.weights()


def zeroed_in_place(tuning):
    for _ in range(4):
        tuning.backward()
        tuning.optimizer.step()
        tuning.optimizer.zero_grad(set_to_none=False)
    return tuning.weights()


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("loop", [late_and_uneven, zeroed_in_place])
def test_other_loops_that_add_to_their_gradients(device, loop):
    want = loop(Tuning(device, None, torch.optim.SGD))
    messages = fill_the_device(device, int(2.6 * SIZE))
    assert loop(Tuning(device, "all", torch.optim.SGD)) == want
    assert complaints(messages) == []


def stepping_in_backward(tuning):
    """As in PyTorch's tutorial. The hook draws, so the order of its calls matters."""
    optimizers = {p: torch.optim.AdamW([p]) for p in tuning.model.parameters()}
    calls = []

    def step(param):
        calls.append(param.grad.norm().item())
        param.grad += torch.randn(()).item()
        optimizers[param].step()
        optimizers[param].zero_grad()

    handles = [param.register_post_accumulate_grad_hook(step) for param in optimizers]
    for _ in range(6):
        tuning.backward()
    for handle in handles:
        handle.remove()
    return tuning.weights(), calls


def test_an_optimizer_that_steps_inside_the_backward(device):
    want = stepping_in_backward(Tuning(device, "all"))
    messages = fill_the_device(device, int(1.9 * SIZE))
    assert stepping_in_backward(Tuning(device, "all")) == want
    assert complaints(messages) == []


@pytest.mark.only_on("sim")
def test_ddp_that_was_built_on_a_side_stream(device):
    """Lightning builds it so. The device's race detector is what can fail here."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    set_limit("lowest")
    tuning = Tuning(device, None)
    layers = list(tuning.model)
    tuning.model.forward = compiled(lambda x: reduce(lambda x, m: m(x), layers, x))
    torch.accelerator.synchronize()
    with torch.Stream(device.name):
        tuning.run = ddp = DistributedDataParallel(tuning.model, init_sync=False)

    def read(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer().mul_(1))
        return future

    ddp.register_comm_hook(None, read)
    type(ddp.reducer)._rebuild_buckets = lambda _: False
    torch._dynamo.config.optimize_ddp = False
    torch.accelerator.synchronize()
    for _ in range(4):
        with ddp.no_sync():
            tuning.backward()
        tuning.steps(1)
    assert pager_of(device).traffic
