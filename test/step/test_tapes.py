"""Eager code recomputes, with its own bits, whatever its blocks do."""

import ctypes
import functools
import re
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from loops import (
    complaints,
    extension,
    fill_the_device,
    MIB,
    pager_of,
    set_limit,
    sgd,
    update,
)
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory.pager import this_thread
from torch._functorch._activation_checkpointing.units.tape import saved

from benchmarks.random_scripts import counting_replays, snapshot, Square


pytestmark = pytest.mark.skipif(not saved.IS_SUPPORTED, reason="torch 2.9")
everywhere = pytest.mark.only_on("cpu", "sim")
aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(32, 128), nn.Linear(128, 32), middle

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).sin().cos())


def model_of(device, middle=torch.tanh, count=6):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(middle) for _ in range(count))).to(device.name)


def batch(device, rows=512):
    return torch.randn(rows, 32).to(device.name)


def train(device, model, backward=lambda model, loss: loss.backward(), steps=3):
    optimizer, gradients = sgd(model), []
    for _ in range(steps):
        backward(model, model(batch(device)).square().mean())
        gradients.append(snapshot([p.grad for p in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return gradients


def replays_of(script):
    """It has to give the same bits when all that can be is dropped."""
    want = script(), torch.rand(1).item()
    set_limit("lowest", step_memory_offload=False)
    with counting_replays() as replays:
        assert (script(), torch.rand(1).item()) == want
    return replays


@everywhere
def test_the_room_is_used_and_matmuls_are_redone_last(device):
    want, shares = train(device, model_of(device)), []
    peak = device.take_peak()
    for part in (0.8, 0.55, 0.45):
        messages = fill_the_device(device, limit := int(part * peak))
        config.step_memory_offload = False
        with counting_replays() as replays:
            assert train(device, model_of(device)) == want
        assert 0.85 * limit < device.take_peak() <= limit
        assert replays and not pager_of(device).traffic and complaints(messages) == []
        shares.append(replays.count(aten.addmm.default))
        assert re.search(
            r"peaks at .* Recomputing frees .*% of the eager", messages[-1]
        )
    assert shares[0] == 0 < shares[-1]


@everywhere
def test_a_model_with_no_blocks(device):
    def script():
        torch.manual_seed(0)
        layers = (kind for _ in range(24) for kind in (nn.Linear(32, 32), nn.GELU()))
        return train(device, nn.Sequential(*layers).to(device.name))

    want = script()
    messages = set_limit(limit := device.take_peak() // 2, step_memory_offload=False)
    assert script() == want
    assert device.take_peak() <= limit and complaints(messages) == []


@everywhere
def test_one_block_in_a_loop(device):
    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(torch.tanh)

        def forward(self, x):
            for _ in range(12):
                x = self.block(x)
            return x

    train(device, model := Looped().to(device.name))
    peak = device.take_peak()
    set_limit("lowest", step_memory_offload=False)
    train(device, model)
    assert device.take_peak() < peak / 3


def test_a_step_that_fits_is_not_taped_until_one_does_not(device):
    taped = []
    model = model_of(device, lambda x: taped.append(bool(this_thread.tape)) or x.tanh())
    messages, optimizer = fill_the_device(device, 8 * MIB), sgd(model)

    def step(rows):
        taped.clear()
        update(model(batch(device, rows)).sum(), optimizer)
        return sum(taped)

    assert [step(rows) for rows in (256, 256, 256, 256)][2:] == [0, 0]
    assert 0 < step(1536) < 6  # a spike inside the model is paged, and then taped
    traffic = pager_of(device).traffic
    step(1536), step(1536)
    assert traffic and step(1536) == 6 and complaints(messages) == []


def edits_through_data(model, loss):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
    loss.backward()


def twice(model, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def with_a_penalty(model, loss):
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()


def under_other_settings(model, loss):
    torch.set_default_dtype(torch.float64)
    with torch.autocast(loss.device.type, torch.bfloat16), torch.no_grad():
        loss.backward()
    torch.set_default_dtype(torch.float32)


def batched(model, loss):
    rows = torch.ones(2, device=loss.device)
    weight = model[0].up.weight
    weight.grad = torch.autograd.grad(loss, weight, rows, is_grads_batched=True)[0][0]


def scaled_noise(x):
    return F.dropout(x, 0.2) * (torch.arange(128, device=x.device) / 128)


@everywhere
@pytest.mark.parametrize(
    "backward",
    [edits_through_data, twice, with_a_penalty, under_other_settings, batched],
)
def test_any_backward(device, backward):
    if backward is with_a_penalty and device.name == "sim":
        # Two threads number the nodes, so eager mode's order of sums varies by itself.
        torch.autograd.set_multithreading_enabled(False)
    assert replays_of(lambda: train(device, model_of(device, scaled_noise), backward))


def with_its_own_generator(x):
    generator = torch.Generator().manual_seed(int(torch.randint(99, ())))
    return x * torch.rand(x.shape, generator=generator).to(x.device)


def in_parts(x):
    for part in x.unsafe_chunk(4, 1):
        part.sigmoid_()
    return x


def a_function(x):
    return Square.apply(x).tanh()


def a_saved_tensor_that_is_edited(x):
    y = x.sin()
    x.data.zero_()
    return y


def an_edit_between_two_reads(x):
    """The backward rebuilds the edited values, and then the earlier ones."""
    kept = Square.apply((x * 2).sin().cos())
    return kept * x.add_(1).tanh()


class ReadsAnAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.scale = 3
        ctx.save_for_backward(x)
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].scale


def a_function_that_needs_its_own_tensor(x):
    return ReadsAnAttribute.apply(x)


def complex_views(x):
    z = torch.view_as_complex(x.view(len(x), 64, 2).cpu())
    return torch.view_as_real(z.conj() * z.conj().imag).flatten(1).to(x.device)


@everywhere
@pytest.mark.parametrize(
    "middle",
    [
        with_its_own_generator,
        in_parts,
        a_function,
        a_saved_tensor_that_is_edited,
        an_edit_between_two_reads,
        a_function_that_needs_its_own_tensor,
        complex_views,
    ],
)
def test_any_block(device, middle):
    assert replays_of(lambda: train(device, model_of(device, middle)))


def through_its_address(x):
    values = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
    numpy.ctypeslib.as_array(values)[:] *= 2
    return x


def through_numpy(x):
    x.detach().numpy()[:] *= 2
    return x


def through_an_extension(x):
    extension().doubles_in_place(ctypes.c_void_p(x._cdata))
    return x


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "write", [through_its_address, through_numpy, through_an_extension]
)
def test_a_write_that_no_op_makes(device, write):
    replays = replays_of(lambda: train(device, model_of(device, write)))
    assert aten.addmm.default not in replays


@pytest.mark.only_on("cpu")
def test_an_extension_that_is_first_called_in_a_late_step(device):
    def script():
        calls = iter(range(99))

        def middle(x):
            return x if next(calls) < 12 else through_an_extension(x.clone())

        return train(device, model_of(device, middle), steps=5)

    assert replays_of(script)


@pytest.mark.only_on("cpu")
def test_an_operand_that_numpy_changes_before_the_backward(device):
    def script():
        array = numpy.ones(128, numpy.float32)
        shift = torch.from_numpy(array)

        def backward(model, loss):
            array[:] += 1
            loss.backward()

        return train(device, model_of(device, lambda x: x + shift), backward)

    assert replays_of(script)


@pytest.mark.only_on("cpu")
def test_an_operand_that_is_changed_by_address_before_the_backward(device):
    def script():
        shift = torch.ones(128)

        def backward(model, loss):
            through_its_address(shift)
            loss.backward()

        return train(device, model_of(device, lambda x: x + shift), backward)

    assert replays_of(script)


def test_parameters_that_are_freed_after_their_use_are_not_copied(device):
    """As FSDP frees them."""

    def free(weight, *_):
        weight.untyped_storage().resize_(0)

    model = model_of(device)
    weights = [nn.Parameter(torch.ones(512, 128, device=device.name)) for _ in model]
    for block, weight in zip(model, weights):
        block.middle = weight.__add__
        block.register_forward_hook(functools.partial(free, weight))
    set_limit("lowest", step_memory_offload=False)
    before = pager_of(device).level
    loss = model(batch(device)).sum()
    # Each block keeps the operand of its ``sin`` instead, and its own input.
    assert pager_of(device).level - before < weights[0].nbytes * 2
    assert loss.requires_grad


@everywhere
def test_another_thread_draws_meanwhile(device):
    """Dropout's gradient is its mask, so that shows whether the same one came back."""

    def load():
        while not done.is_set():
            drawn.append(torch.rand(1, dtype=torch.float64).item())

    class Dropping(nn.Sequential):
        def forward(self, x):
            return F.dropout(x + self[0].bias, 0.5)

    set_limit("lowest", step_memory_offload=False)
    model = nn.Sequential(*(Dropping(nn.Linear(1, 256)) for _ in "ab")).to(device.name)
    nn.init.zeros_(model[0][0].bias), nn.init.zeros_(model[1][0].bias)
    done, drawn = threading.Event(), []
    (thread := threading.Thread(target=load)).start()
    with counting_replays() as replays:
        for _ in range(30):
            x = torch.ones(256, 256, device=device.name, requires_grad=True)
            (y := model(x)).sum().backward()
            if not torch.equal(x.grad, y):
                break
    done.set(), thread.join()
    assert replays and torch.equal(x.grad, y) and len(set(drawn)) == len(drawn)


@pytest.mark.only_on("cpu")
def test_a_setting_that_is_changed_around_one_layer(device):
    def middle(x):
        with torch.backends.mkldnn.flags(enabled=False):
            images = x.view(8, 8, 32, 32)
            return F.conv2d(images, torch.randn(8, 8, 5, 5) / 9, padding=2).view_as(x)

    assert aten.convolution.default in replays_of(
        lambda: train(device, model_of(device, middle))
    )


def test_a_forward_with_no_backward_leaves_nothing(device):
    set_limit("lowest", step_memory_offload=False)
    model, x = model_of(device), batch(device)
    before = pager_of(device).level
    model(x)
    assert pager_of(device).level == before
