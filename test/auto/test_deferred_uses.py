"""Uses of a deferred tensor that a random script is unlikely to come upon."""

import gc
import importlib.util
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from driving import lines_if_all_is_the_same, train
from loops import fill_the_device, MIB, pager_of, set_limit
from torch import nn

from torch_knapsack import auto
from torch_knapsack.auto.deferred import slices


def is_unread(tensor):
    return getattr(tensor, "recipe", None) is not None


def logits(device, limit=MIB):
    set_limit(limit)
    auto.install()
    head = nn.Linear(16, 1001).to(device.name)
    assert is_unread(scores := head(torch.randn(515, 16).to(device.name)))
    return head, scores


@pytest.mark.only_on("cpu")
def test_a_maximum_is_found_again_though_slices_round_in_other_ways(device):
    def roughly(step, way, span, operands):
        results = run_slice(step, way, span, operands)
        is_rounded = step.op is torch.ops.aten.addmm.default
        return [r + 1e-6 * len(span) for r in results] if is_rounded else results

    run_slice, slices._run_slice = slices._run_slice, roughly
    head, scores = logits(device)
    assert (scores >= scores.topk(1).values).sum(-1).eq(1).all()
    both = scores.amax(0).sum() + scores.amin(1).sum() + scores.max()
    (both + scores.log_softmax(-1).amax(0).sum()).backward()
    # The last term's gradients add up to nothing.
    assert head.bias.grad.sum().item() == pytest.approx(1001 + 515 + 1, abs=0.1)


@pytest.mark.only_on("cpu")
def test_a_chain_of_softmaxes_runs_each_sum_once(device):
    scores = logits(device)[1].detach()
    for _ in range(4):
        scores = scores.log_softmax(0).log_softmax(1)
    with mock.patch.object(slices, "_spans", wraps=slices._spans) as runs:
        assert scores.exp().sum().item() == pytest.approx(515, rel=1e-4)
    assert 1 < runs.call_count <= 17


@pytest.mark.only_on("cpu")
def test_a_running_average_keeps_no_history(device):
    head, scores = logits(device, 2 * MIB)
    assert not scores.new_zeros(0).numel() and is_unread(scores)
    average, sizes = scores.detach(), []
    for _ in range(12):
        average.lerp_(head(torch.randn(515, 16)).detach(), 0.1)
        head.weight.data.mul_(0.9)
        average.add_(torch.randn(515, 1001))
        sizes.append(pager_of(device).demand)
    assert sizes[-1] <= sizes[5]


@pytest.mark.only_on("cpu")
def test_a_write_waits_for_a_thread_that_is_reading(device):
    def slowly(*given):
        has_started.set()
        writer.join(0.02)  # it would be done by now, if it did not wait
        return run_slice(*given)

    def write():
        has_started.wait()
        head.weight.data.zero_()

    head, scores = logits(device)
    want, has_started = scores.logsumexp(-1).sum().item(), threading.Event()
    run_slice, slices._run_slice = slices._run_slice, slowly
    (writer := threading.Thread(target=write)).start()
    assert scores.logsumexp(-1).sum().item() == want
    writer.join()


@pytest.mark.only_on("sim")
def test_two_streams_may_both_read_it(device):
    scores, side = logits(device, 4 * MIB)[1].detach(), torch.Stream("sim")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        copy = scores.to("cpu", non_blocking=True)
    best = scores.amax(-1).cpu()
    side.synchronize()
    assert not is_unread(scores) and torch.equal(copy.amax(-1), best)


class Quantized(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result / 100 if function is F.linear else result


@pytest.mark.only_on("cpu")
def test_scripted_functions_other_subclasses_and_a_tape(device):
    class Block(nn.Linear):
        def forward(self, x):
            rows = super().forward(x).tanh() * 2
            return x + (rows @ rows.T).fill_diagonal_(-9).softmax(-1) @ rows

    unit = torch.jit.CompilationUnit(
        "def loss(x):\n return x.square().mean()\ndef halve(x):\n return x.mul_(0.5)\n"
    )

    def script():
        blocks = (nn.Sequential(Block(8, 8)) for _ in range(2))
        model, x = nn.Sequential(*blocks, nn.Linear(8, 512)), torch.randn(512, 8)
        weight = torch.randn(2, 512).as_subclass(Quantized)

        def loss_of(step):
            first = unit.loss((scores := model(x)).detach()) + scores.data_ptr() * 0
            scores /= 4
            unit.halve(other := model(x))
            third = F.linear(model(x), weight).as_subclass(torch.Tensor).mean()
            return first + unit.loss(scores) + other[0, 1] + third

        return train(model, loss_of, 2)

    torch._functorch.config.step_memory_offload = False
    lines_if_all_is_the_same(script, "lowest")
    leaf = weakref.ref(scores := logits(device)[1].detach().requires_grad_())
    unit.loss(scores).backward()
    del scores
    gc.collect()
    assert leaf() is None


@pytest.mark.only_on("cpu")
def test_logits_are_deferred_under_autocast_for_few_tokens_too(device):
    set_limit(3 * MIB)
    auto.install()
    with torch.autocast("cpu", torch.bfloat16):
        assert is_unread(nn.Linear(96, 4096)(torch.randn(200, 96)))


@pytest.mark.only_on("sim")
def test_warming_the_allocator_up_pins_nothing(device):
    """As transformers does for a ``device_map``, with the whole model's size."""
    fill_the_device(device, MIB)
    auto.install()
    blank = torch.empty(4 * MIB, dtype=torch.float16, device="sim")
    assert pager_of(device).link.host.reserved < MIB
    assert blank.fill_(2)[-1] == 2


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs it")
@pytest.mark.only_on("sim")
def test_with_the_hooks_of_a_device_map(device):
    from accelerate import hooks

    head = logits(device)[0]
    hooks.add_hook_to_module(head, hooks.AlignDevicesHook("sim", io_same_device=True))
    assert is_unread(head(torch.randn(515, 16).to("sim")))
