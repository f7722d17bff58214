"""The step limit leaves the script's own tools and settings as they are."""

import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from loops import (
    compiled,
    compiles,
    complaints,
    crowd_out,
    fill_the_device,
    MIB,
    mlps,
    pager_of,
    set_limit,
    sgd,
    Training,
    update,
)
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory import ledger
from torch.optim import optimizer as optimizers


@pytest.mark.only_on("sim")
def test_the_scripts_own_peak_statistics(device):
    set_limit(4 * MIB)
    training, highest = Training(device), 0
    for step in range(5):
        highest = max(highest, training.peak())
        assert torch.accelerator.max_memory_allocated() == highest
        if step == 2:
            torch.accelerator.reset_peak_memory_stats()
            highest = torch.accelerator.memory_allocated()
            assert torch.accelerator.max_memory_allocated() == highest


@pytest.mark.only_on("sim")
def test_a_peak_that_the_script_resets_is_still_reported(device):
    messages, training = set_limit(4 * MIB), Training(device).steps(4)
    with torch._C._DisableTorchDispatch():  # as a library's own allocation is unseen
        torch.empty(5 * MIB, dtype=torch.uint8, device="sim")
    torch.accelerator.reset_peak_memory_stats()
    training.step()
    assert "over the step_memory_limit" in complaints(messages)[0]


@pytest.mark.only_on("cpu")
def test_the_scripts_own_profiler_and_nothing_on_stderr(device):
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        messages, training = set_limit(4 * MIB), Training(device).steps(4)
        with torch.profiler.profile() as profiler:
            training.step()
        assert "aten::mm" in [event.name for event in profiler.events()]
        assert training.steps(2).peak() <= 4 * MIB
        file.seek(0)
        assert b"unknown size" not in file.read()
    assert len(messages) == 1


@pytest.mark.only_on("cpu")
def test_the_scripts_recompile_limit_counts_only_its_own_recompiles(device):
    messages, model = fill_the_device(device, MIB), mlps(device, 4)
    torch._dynamo.config.recompile_limit = 1
    run, optimizer = compiled(model, dynamic=False), sgd(model)
    for rows in (512, 512, 512, 512, 8, 9, 512):
        update(run(torch.randn(rows, 16)).square().mean(), optimizer)
    assert (compiles(), torch._dynamo.config.recompile_limit) == (2, 1)
    (complaint,) = complaints(messages)
    assert "recompile limit" in complaint


class ToBeTraced(torch.nn.Module):
    """It has the ops that the tracer looks into, or records in ways of their own."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(8, 8, 3, padding=1)
        self.transposed = torch.nn.ConvTranspose1d(8, 8, 1)
        self.cell = torch.nn.GRUCell(8, 8)

    def forward(self, x):
        x = (x + self.transposed(self.conv(x * 2 + 0.1))) / 3
        half = x[..., : x.size(2) // 2]
        copy = torch.empty_like(half).copy_(half.detach())
        torch._foreach_mul_([copy], 3)
        return self.cell((half + copy).mean(2)) + x.data.mean()


@pytest.mark.only_on("cpu")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript")
@pytest.mark.parametrize("limit", ["1GiB", "lowest"])
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_a_trace_has_the_same_ops(device, mode, limit):
    def trace():
        with getattr(torch, mode)():
            traced = torch.jit.trace(model, example)
            return [n.kind() for n in traced.inlined_graph.nodes()], traced(x).tolist()

    model, (example, x) = ToBeTraced(), torch.randn(2, 4, 8, 1024)
    expected = trace()
    set_limit(limit)
    assert trace() == expected


@pytest.mark.only_on("cpu")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript")
def test_the_graph_for_onnx_has_the_same_name_for_its_input(device):
    def name():
        model, x = torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4)
        return next(torch.jit._get_trace_graph(model, x)[0].inputs()).debugName()

    expected = name()
    set_limit("1GiB")
    assert name() == expected


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiling_a_function_of_a_jagged_tensor(device, requires_grad):
    set_limit("1GiB")
    x = torch.randn(20, 4, requires_grad=requires_grad)
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 8, 20]))
    run = torch.compile(lambda rows: rows.tanh().values(), backend="aot_eager")
    assert torch.equal(run(jagged), x.tanh())


@pytest.mark.only_on("cpu")
def test_compiled_autograd(device):
    def losses(limit):
        torch._dynamo.reset()
        torch.manual_seed(0)
        set_limit(limit)
        model = mlps(device, 1)
        step, optimizer = (
            compiled(lambda x: model(x).square().mean().backward()),
            sgd(model),
        )
        for rows in (16, 16, 16, 24):
            step(torch.randn(rows, 16))
            optimizer.step()
            optimizer.zero_grad()
        return list(model.parameters())

    torch._dynamo.config.compiled_autograd = True
    torch.testing.assert_close(losses(MIB), losses(None))


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "sizes",
    [range(65, 365, 3), [300] * 4 + list(range(299, 1, -9)), [16, 9, 20, 700, 12, 900]],
)
def test_a_generous_limit_costs_one_compile_whatever_the_lengths_do(device, sizes):
    set_limit(1024 * MIB)
    head = nn.Linear(8, 256)
    run = compiled(lambda x, y: F.cross_entropy(head(x), y), dynamic=True)
    optimizer = sgd(head)
    for size in sizes:
        update(run(torch.randn(size, 8), torch.randint(256, (size,))), optimizer)
    assert compiles() <= 2


@pytest.mark.only_on("sim")
def test_measuring_kernels_stays_within_a_graphs_limit(device):
    config.activation_memory_peak_limit = 6 * MIB
    head, x = nn.Linear(32, 4096, bias=False).to("sim"), torch.randn(1024, 32).to("sim")
    labels = torch.randint(4096, (1024,)).to("sim")
    compiled(lambda: F.cross_entropy(head(x), labels))().backward()
    assert device.take_peak() <= 7 * MIB  # the inputs are not part of that limit


@pytest.mark.only_on("cpu")
def test_a_report_with_no_limit_only_watches(device):
    config.activation_memory_report_step = True
    model = mlps(device, 1)
    compiled(model)(torch.randn(8, 16)).sum().backward(retain_graph=True)
    loss = compiled(lambda x: model(x).sin().sum())(torch.randn(8, 16))
    assert loss.grad_fn._forward_cls.metadata.bw_donated_idxs
    assert sys.gettrace() is None


@pytest.mark.only_on("cpu")
def test_a_script_that_forbids_recompiles_keeps_its_first_plans(device):
    messages, training = set_limit(4 * MIB), Training(device).steps(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        training.steps(3)
    (complaint,) = complaints(messages)
    assert "not to recompile" in complaint
    assert training.steps(1).peak() > 3 * MIB


@pytest.mark.only_on("cpu")
def test_counting_what_exists_disturbs_no_other_thread(device):
    def load():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(50))

    done, tensor = threading.Event(), torch.ones(256)
    with ThreadPoolExecutor(1) as thread:
        loader = thread.submit(load)
        try:
            found = (ledger.existing(torch.Tensor) for _ in range(3))
            counts = {sum(t is tensor for t in tensors) for tensors in found}
        finally:
            done.set()
        loader.result()
    assert counts == {1}


def test_a_session_removes_all_that_it_has_added(device):
    def hooks():
        owners = torch, torch._C, torch.Tensor, torch.UntypedStorage, threading.Thread
        return (
            [
                {k: v for k, v in vars(o).items() if callable(v) or "cuda_array" in k}
                for o in owners
            ],
            list(nn.modules.module._call_wrappers),
            list(optimizers._step_wrappers),
            list(torch._dynamo.eval_frame.before_guards_hooks),
            torch._C._len_torch_dispatch_stack(),
            torch._C._only_lift_cpu_tensors(),
            sys.getrecursionlimit(),
            list(torch._inductor_write_hooks),
        )

    Training(device).step()
    before = hooks()
    with config.patch(step_memory_limit=MIB // 2):
        training, pager = Training(device).steps(1), pager_of(device)
        crowd_out(device, MIB)
        assert hooks() != before and pager.ledger.evicted
    assert hooks() == before and not pager.ledger.evicted
    training.blocks[0].up.weight.untyped_storage().resize_(MIB)
