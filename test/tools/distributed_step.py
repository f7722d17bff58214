"""One rank of test_distributed.py: train under a budget, compare with one process."""

import copy
import datetime
import gc
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch._functorch import config
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


sys.path.insert(0, str(Path(__file__).parents[1] / "functorch"))
sys.path.insert(0, str(Path(__file__).parents[2]))
from ac_budget_utils import record_graphs  # noqa: E402

from benchmarks.devices import meter  # noqa: E402
from torch_knapsack import auto  # noqa: E402


LIMIT = int(3.8 * 2**20)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(6))
        self.group = None

    def forward(self, x):
        scale = x.square().mean(0)
        if self.group:
            ops = torch.ops._c10d_functional
            scale = ops.wait_tensor(ops.all_reduce(scale, "sum", self.group)) / 2
        x = x / scale
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def check(wrapper, solver, budget):
    torch._dynamo.reset()
    torch.manual_seed(0)
    single, batch = Net(), torch.randn(512, 32)
    model = copy.deepcopy(single)
    model.group = dist.group.WORLD.group_name
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (single, model)]
    with (
        config.patch(
            activation_memory_budget=budget, activation_memory_budget_solver=solver
        ),
        record_graphs() as graphs,
    ):
        for _ in range(2):
            single(batch).backward()
            model(batch.chunk(2)[dist.get_rank()]).backward()
            for got, want in zip(model.parameters(), single.parameters(), strict=True):
                grad = got.grad
                grad = grad.full_tensor() if isinstance(grad, DTensor) else grad
                torch.testing.assert_close(grad, want.grad)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    forward, backward = map(str, graphs)
    assert "all_reduce.default" in forward and "all_reduce.default" not in backward
    # A layer is either redone, or run once for each slice.
    runs = (forward + backward).count("aten.addmm")
    assert runs > len(single.layers), "the budget had no effect"
    plans = [None, None]
    dist.all_gather_object(plans, backward)
    assert plans[0] == plans[1]


def outside_the_python_dispatcher(collective):
    """Fail every time where gloo would deadlock only now and then.

    A trace turns the Python dispatcher on, and a collective that goes through it holds
    the GIL as it locks gloo's queue. A gloo thread holds that lock as it frees the
    tensors of the collective before, for which it needs the GIL.
    """

    def run(*args, **kwargs):
        key = torch._C.DispatchKey.PythonDispatcher
        assert not torch._C._dispatch_tls_is_dispatch_key_included(key)
        return collective(*args, **kwargs)

    return run


def check_sync():
    """Ranks with other batch sizes choose other plans, unless they exchange them."""
    model, agree = Net(), {}
    model.group = dist.group.WORLD.group_name
    batch = torch.randn(2048 if dist.get_rank() else 256, 32)
    for sync in (False, True):
        torch._dynamo.reset()
        with (
            config.patch(
                activation_memory_peak_limit="2.2MiB", _sync_decision_cross_ranks=sync
            ),
            record_graphs() as graphs,
        ):
            torch.compile(model, backend="aot_eager")(batch).backward()
        plans = [None, None]
        saved = [node.name for node in graphs[1].find_nodes(op="placeholder")]
        dist.all_gather_object(plans, saved)
        agree[sync] = plans[0] == plans[1]
    assert agree == {False: False, True: True}, agree


def check_refusal():
    """One rank cannot meet the limit. The other must not wait for its plan."""
    model = Net()
    model.group = dist.group.WORLD.group_name
    batch = torch.randn(8192 if dist.get_rank() else 16, 32)
    torch._dynamo.reset()
    try:
        with config.patch(
            activation_memory_peak_limit="1MiB", _sync_decision_cross_ranks=True
        ):
            torch.compile(model, backend="aot_eager")(batch)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        assert "[8192, 32]" in str(error)
        assert ("on rank 1" in str(error)) == (dist.get_rank() == 0)
    else:
        raise AssertionError("the limit was not refused")


# Small buckets make Dynamo split the graph. The first may be no larger than the rest.
@mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 8192)
def check_step_limit():
    """The ranks have other limits, and so other plans. Neither waits."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    single, batch = Net(), torch.randn(4096, 32)
    model = copy.deepcopy(single)
    model.group = dist.group.WORLD.group_name
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    compiled = torch.compile(model, backend="aot_eager")

    def gradients(net, rows):
        optimizer, found = torch.optim.SGD(net.parameters(), 0.01), []
        for _ in range(4):
            peaks.append(meter.take_peak())
            net(rows).backward()
            found.append([parameter.grad.clone() for parameter in net.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        return found

    peaks = []
    want = gradients(single, batch)  # first, or its activations would count too
    limit = 2**30 if dist.get_rank() else LIMIT
    with config.patch(step_memory_limit=limit), record_graphs() as graphs:
        got = gradients(compiled, batch.chunk(2)[dist.get_rank()])
    peaks.append(meter.take_peak())
    # Rank 1 shows that the step takes more if it may.
    assert (max(peaks[-4:]) <= LIMIT) == (dist.get_rank() == 0), peaks
    assert peaks[-1] > 0.8 * LIMIT, peaks
    torch.testing.assert_close(got, want)
    assert len(graphs) > 4 and not any(
        "all_reduce.default" in str(g) for g in graphs[1::2]
    )


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 128), torch.nn.Linear(128, 16)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def wrapped_training(wrapper):
    """The losses and the peak of a script that compiles nothing."""
    torch.manual_seed(0)
    blocks = [Block() for _ in range(4)]
    model = torch.nn.Sequential(
        torch.nn.Embedding(1024, 16), *blocks, torch.nn.Linear(16, 1024)
    )
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh("cpu", (2,))
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    ids = torch.randint(1024, (2, 1024))[dist.get_rank()]
    gc.collect()
    meter.take_peak()
    for _ in range(4):
        (loss := torch.nn.functional.cross_entropy(model(ids), ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, meter.take_peak()


def tuning(wrapper):
    """The weights and the peak of steps that AdamW's state dominates."""
    torch.manual_seed(0)
    layers = (torch.nn.Linear(255, 255) for _ in range(12))
    model = torch.nn.Sequential(
        *(torch.nn.Sequential(m, torch.nn.Tanh()) for m in layers)
    )
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    gc.collect()
    meter.take_peak()
    for step in range(4):
        model(torch.randn(2, 4, 255)[dist.get_rank()]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            optimizer.load_state_dict(optimizer.state_dict())
    peak = meter.take_peak()
    parts = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
    return [part.tolist() for part in parts], peak


def check_scripts_that_do_not_compile():
    """The logits alone take more than the limit. This must come last."""
    eager = {wrapper: wrapped_training(wrapper) for wrapper in ("ddp", "fsdp2")}
    tuned = {wrapper: tuning(wrapper) for wrapper in eager}
    auto.install()
    for wrapper, (want, eager_peak) in tuned.items():
        torch._dynamo.reset()
        with config.patch(step_memory_limit=(limit := int(0.75 * eager_peak))):
            got, peak = tuning(wrapper)
        assert got == want and peak <= limit, (wrapper, got == want, peak, limit)
    for wrapper, (want, eager_peak) in eager.items():
        torch._dynamo.reset()
        with config.patch(step_memory_limit=LIMIT):
            got, peak = wrapped_training(wrapper)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
        assert peak <= LIMIT < eager_peak / 3, (wrapper, peak, eager_peak)


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
all_gather_object = outside_the_python_dispatcher(dist.all_gather_object)
with mock.patch.object(dist, "all_gather_object", all_gather_object):
    check_sync()
    check_refusal()
check_step_limit()
for wrapper in ("ddp", "fsdp2"):
    for setting in sys.argv[1:]:
        solver, budget = setting.split("=")
        check(wrapper, solver, float(budget))
        if dist.get_rank() == 0:
            print("ok", wrapper, setting, flush=True)
check_scripts_that_do_not_compile()
dist.barrier()
os._exit(0)  # gloo's threads can abort the interpreter as it shuts down
