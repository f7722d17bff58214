"""Scripts that could make a replay differ from its forward, raise, race or leak."""

import gc
import importlib.util

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import extension, fill_the_device, pager_of, set_limit, sgd, update
from test_tapes import batch, everywhere, model_of, pytestmark, replays_of, train
from torch import func, nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.units.tape import prices
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.random_scripts import snapshot


__all__ = ["pytestmark"]
on_cpu = pytest.mark.only_on("cpu")


def gradients_of(model, loss_of):
    for _ in range(2):
        model.zero_grad()
        loss_of(model).backward()
    return snapshot([p.grad for p in model.parameters()])


@on_cpu
def test_a_collective_that_first_writes_in_a_late_call(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def script():
        calls = iter(range(99))

        def middle(x):
            mean = x.detach().mean(0)
            gathered = torch.zeros_like(mean)
            if next(calls) >= 6:
                dist.all_gather_into_tensor(gathered, mean)
            return x - gathered

        return train(device, model_of(device, middle))

    assert replays_of(script)


def by_inductor():
    def backend(graph, inputs):  # one that the session cannot know for Inductor
        from torch._inductor.compile_fx import compile_fx

        return compile_fx(graph, inputs)

    shift = torch.zeros(128)
    edit = torch.compile(lambda t: t.data.mul_(0.9).add_(1).sum(), backend=backend)
    return lambda: shift, lambda: edit(shift)


def in_a_sparse_tensor():
    matrix = torch.eye(128).to_sparse()
    return matrix.values, matrix.neg_


def by_apply():
    shift = torch.ones(128)
    return lambda: shift, lambda: shift.apply_(lambda value: value + 1)


def by_an_extension():
    spec = importlib.util.spec_from_file_location("careless", extension()._name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    shift = torch.ones(128)
    layer = type("Layer", (), {"doubles": module.doubles})()  # it must not get ``self``
    return lambda: shift, lambda: layer.doubles(shift)


@on_cpu
@pytest.mark.parametrize(
    "make", [by_inductor, in_a_sparse_tensor, by_apply, by_an_extension]
)
def test_an_operand_that_is_written_before_the_backward(device, make):
    def script():
        read, write = make()

        def backward(model, loss):
            write()
            loss.backward()

        return train(device, model_of(device, lambda x: x + read()), backward)

    assert replays_of(script)


def reordered_unseen(x):
    with torch._C._DisableTorchDispatch():
        x.data.copy_(x.data.flip(0))
    return x


def with_swapped_tensors(x):
    one, other = torch.ones(128) * 2, torch.ones(128) * 3
    torch.utils.swap_tensors(one, other)
    return x * one


def without_onednn(x):
    with torch.backends.mkldnn.flags(enabled=False):
        return F.gelu(x)


def with_denormals_flushed(x):
    torch.set_flush_denormal(True)
    tiny = x * 1e-30 * 1e-10
    torch.set_flush_denormal(False)
    return x + tiny * 1e30 * 1e10


def summed_in_a_fixed_order(x):
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(True)
    rows = torch.randint(4, (len(x),))
    sums = torch.zeros(4, 128).index_put((rows,), x, accumulate=True)
    torch.use_deterministic_algorithms(False)
    return x + sums.sum(0)


@on_cpu
@pytest.mark.parametrize(
    "middle",
    [
        reordered_unseen,
        with_swapped_tensors,
        without_onednn,
        with_denormals_flushed,
        summed_in_a_fixed_order,
    ],
)
def test_an_unusual_block(device, middle):
    replays = replays_of(lambda: train(device, model_of(device, middle)))
    assert bool(replays) == (middle is not reordered_unseen)


@on_cpu
def test_a_replay_leaves_a_precision_inherited(device):
    def loss_of(model):
        torch.backends.fp32_precision = "tf32"
        loss = model(batch(device)).sum()
        torch.backends.fp32_precision = "ieee"
        return loss

    set_limit("lowest", step_memory_offload=False)
    gradients_of(model_of(device), loss_of)
    torch.backends.fp32_precision = "tf32"
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"


def slopes(model, x):
    return func.grad(lambda x: model(x).sum())(x)


def tangents(model, x):
    return func.jvp(model, (x,), (x.cos(),))[1]


def after_an_edit_of_a_view(model, x):
    class Outer(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                row = self[0][0].up.weight[0]
                row.zero_()
            return self[0](x * 2)

    return Outer(model)(x)


def with_a_cycle(model, x):
    model[0].owner = model
    return model(x)


@on_cpu
@pytest.mark.parametrize(
    "run", [slopes, tangents, after_an_edit_of_a_view, with_a_cycle]
)
def test_an_unusual_call_of_the_model(device, run):
    replays_of(
        lambda: gradients_of(
            model_of(device), lambda model: run(model, batch(device)).square().mean()
        )
    )
    assert pager_of(device).dropper is not None


class Binary(nn.Sequential):
    def forward(self, x):
        x.data = x.data.sign()  # the block before has saved it
        y = self[0](x)
        self.penalty = y.square().mean()
        return y


def test_a_saved_tensor_that_gets_other_data(device):
    def script():
        torch.manual_seed(0)
        model = nn.Sequential(*(Binary(nn.Linear(32, 32)) for _ in "abc"))
        return gradients_of(
            model.to(device.name),
            lambda model: model(batch(device)).sum() + sum(b.penalty for b in model),
        )

    assert replays_of(script)


def test_hooks_that_the_script_puts_on_a_saved_tensor_later(device):
    def script():
        results = []

        def backward(model, loss):
            while results:
                raw = results.pop().grad_fn._raw_saved_result
                raw.register_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
            loss.backward()

        model = model_of(device, lambda x: results.append(x.tanh()) or results[-1])
        return train(device, model, backward)

    assert replays_of(script)


def test_a_mode_around_the_backward_sees_no_replay(device):
    def script():
        loss = model_of(device)(batch(device)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    assert replays_of(script)


def test_a_node_that_never_runs_keeps_no_more_than_it_has_saved(device):
    statistics = []  # as if they were logged with no ``detach``
    model = model_of(device, lambda x: statistics.append(x.mean(0).var()) or x.tanh())
    set_limit("lowest", step_memory_offload=False)
    optimizer, levels = sgd(model), []
    for _ in range(4):
        update(model(batch(device)).sum(), optimizer)
        gc.collect()
        levels.append(pager_of(device).level)
    assert levels[-1] - levels[1] < batch(device).nbytes


class Scaled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: x * 1.01)


@everywhere
def test_temporaries_that_no_note_makes_are_freed_as_in_eager_mode(device):
    def middle(x):
        return sum(Scaled.apply(x) for _ in range(40))

    want = train(device, model_of(device, middle))
    fill_the_device(device, int(1.2 * device.take_peak()))
    config.step_memory_offload = False
    assert train(device, model_of(device, middle)) == want


@on_cpu
def test_a_loop_over_a_sequence_is_not_searched_again_for_each_length(
    device,
):
    class Recurrent(nn.Sequential):
        def forward(self, inputs):
            state = None
            for x in inputs:
                state = self[0](x, state)
            return state

    searched, search = [], prices.prices_of
    prices.prices_of = lambda notes, *a: (
        searched.append(len(notes)) or search(notes, *a)
    )
    set_limit("64MiB", step_memory_offload=False)
    model = Recurrent(nn.GRUCell(8, 8))
    for length in (100, 101, 102):
        model(torch.ones(length, 4, 8)).sum().backward()
    assert 0 < sum(searched) < 100 * 15


def on_a_side_branch(device, side):
    """It needs no ``record_stream``, since autograd holds the branch's input."""
    main, branches = torch.accelerator.current_stream(), []

    def middle(x):
        doubled = x * 2
        side.wait_stream(main)
        with side:
            branches.append(doubled.sin())
        return x

    model = model_of(device, middle)
    for _ in range(2):  # the first call's checksums make the host wait
        loss = model(batch(device)).sum()
        main.wait_stream(side)
        (loss + sum(map(torch.sum, branches))).backward(retain_graph=True)
        torch.accelerator.synchronize()
        branches.clear()


def refilled(device, side, is_before_the_backward=True):
    """No backward reads the bias, so the script does not order the two."""
    main = torch.accelerator.current_stream()
    bias, new = (torch.randn(512, 128).to(device.name) for _ in "ab")
    loss = model_of(device, lambda x: x + bias)(batch(device)).sum()
    side.wait_event(main.record_event())
    if not is_before_the_backward:
        loss.backward()
    with side:
        bias.copy_(new)
    if is_before_the_backward:
        loss.backward()
    torch.accelerator.synchronize()


def refilled_later(device, side):
    refilled(device, side, is_before_the_backward=False)


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("script", [on_a_side_branch, refilled, refilled_later])
def test_no_race_with_a_side_stream(device, script):
    """The device's own check fails a test that has a race."""
    assert replays_of(lambda: script(device, torch.Stream(device.name)))
