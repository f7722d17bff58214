"""Training under a step limit. Peaks are counted from outside the product."""

import gc
import re
import weakref
from unittest import mock

import pytest
import torch
from loops import (
    assert_fills,
    compiled,
    compiles,
    complaints,
    fill_the_device,
    is_evicted,
    LAYOUTS,
    MIB,
    one_by_one,
    set_limit,
    Training,
    whole,
    with_eager_blocks,
    with_regions,
)
from torch._functorch import config
from torch._functorch._activation_checkpointing.peak_planner import PeakLimitError
from torch._functorch._activation_checkpointing.step_limit import end_step
from torch._functorch._activation_checkpointing.units.tape.saved import IS_SUPPORTED
from torch.utils.checkpoint import checkpoint


def in_eager_mode(device, layout, steps, **options):
    """The losses and the last gradient of ``steps``, and the peak of the last."""
    free = Training(device, layout, None, **options).steps(steps - 1)
    peak = free.peak()
    return (free.losses, free.gradient), peak


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_step_fits_and_trains_as_in_eager_mode(device, layout):
    want, used = in_eager_mode(device, layout, 5, micro_batches=2)
    share = 0.9 if layout is with_regions else 0.7
    messages = set_limit(limit := int(share * used), step_memory_reserve=0)
    training = Training(device, layout, micro_batches=2).steps(1)
    graphs = compiles()
    # A region is redone whole or not at all, and the calls of one block have only two
    # plans between them. Both make for coarser steps.
    unused = {with_regions: 0.3, one_by_one: 0.2}.get(layout, 0.15)
    assert_fills(training.steps(3).peak(), limit, unused)
    torch.testing.assert_close(
        (training.losses, training.gradient), want, rtol=1e-5, atol=1e-7
    )
    assert compiles() <= 2 * graphs
    assert complaints(messages) == []
    line = messages[-1]
    assert re.search(r"planned a peak of .* limit of .*, redoing \d+%", line)


@pytest.mark.only_on("cpu")
def test_under_inductor(device):
    want, _ = in_eager_mode(device, one_by_one, 4)
    set_limit(limit := 4 * MIB, step_memory_reserve=0)
    training = Training(device, backend="inductor").steps(3)
    assert_fills(training.peak(), limit, 0.2)
    torch.testing.assert_close(
        (training.losses, training.gradient), want, rtol=1e-4, atol=1e-6
    )


def test_eager_blocks_between_compiled_ones(device):
    want, used = in_eager_mode(device, with_eager_blocks, 4)
    messages = set_limit(limit := int(0.7 * used), step_memory_reserve=0)
    training = Training(device, with_eager_blocks).steps(3)
    assert_fills(training.peak(), limit, 0.2)
    torch.testing.assert_close(
        (training.losses, training.gradient), want, rtol=1e-6, atol=1e-8
    )
    assert complaints(messages) == []
    assert ("Recomputing frees" if IS_SUPPORTED else "off the device") in str(messages)
    del training
    messages = set_limit(2 * used)
    Training(device, with_eager_blocks).steps(3)
    assert messages[-1].endswith("redoing 0% of the forward's FLOPs.")
    set_limit(limit // 3, step_memory_offload=False)
    with pytest.raises(PeakLimitError, match="nothing may move"):
        Training(device, with_eager_blocks).steps(3)


def test_a_generous_limit_ends_at_the_default_plan(device):
    used = Training(device).steps(2).peak()
    messages = set_limit(100 * MIB)
    assert Training(device).steps(3).peak() == pytest.approx(used, rel=0.03)
    assert "redoing 0%" in messages[-1]


def test_batches_that_change_size_and_evaluation_between_steps(device):
    messages, training = set_limit(limit := 7 * MIB), Training(device)
    for rows in (300, 700, 500, 700, 600, 2000, 400, 1900, *[2000] * 5):
        assert training.peak(rows) <= limit
        with torch.no_grad():
            training.loss(training.batch(100))
    # With dynamic sizes all four calls share one plan, and the next is too large.
    assert_fills(training.peak(2000), limit, 0.3)
    assert training.peak(2500) <= limit
    assert complaints(messages) == []


def test_it_plans_again_when_there_is_less_room(device):
    messages = set_limit(limit := 7 * MIB, step_memory_reserve=0)
    training = Training(device).steps(4)
    training.extra = torch.ones(3 * MIB, dtype=torch.uint8, device=device.name)
    peaks = [training.peak() for _ in range(5)]
    assert max(peaks) <= limit
    # Nothing reads it, so once it has been evicted, it does not come back.
    assert_fills(peaks[-1] + 3 * MIB * is_evicted(training.extra), limit)
    assert complaints(messages) == []


def test_a_loop_with_no_optimizer(device):
    set_limit(limit := 4 * MIB, step_memory_reserve=0)
    training = Training(device)
    training.optimizers.clear()
    for _ in range(3):
        training.step()
        end_step()
    assert_fills(training.peak(), limit, 0.2)


def test_a_call_that_outlives_an_optimizers_step(device):
    set_limit(limit := 4 * MIB, step_memory_reserve=0)
    training = Training(device, lambda compile, blocks: compile(lambda b, x: b(x)))
    generator, critic = training.blocks[:2], training.blocks[2:]
    for _ in range(5):
        device.take_peak()
        fake = training.loss(generator, training.batch().detach())
        for given, optimizer in zip((fake.detach(), fake), training.optimizers[::-1]):
            training.loss(critic, given).square().mean().backward()
            optimizer.step()
            training.blocks.zero_grad()
    assert_fills(device.take_peak(), limit, 0.25)


def test_what_a_later_optimizer_takes_counts_too(device):
    set_limit(6 * MIB, step_memory_offload=False)
    training = Training(device)
    late = mock.Mock(step=lambda: torch.ones(2 * MIB, device=device.name).sum())
    training.optimizers.append(late)
    with pytest.raises(PeakLimitError) as caught:
        training.steps(3)
    assert caught.value.lowest > 8 * MIB


def test_steps_end_though_a_call_is_always_waiting(device):
    messages, training = set_limit(12 * MIB), Training(device)
    for _ in range(6):
        loss = training.loss(training.batch())
        loss.backward(retain_graph=True)
        training.update()
    assert "planned a peak" in messages[-1]


def test_more_live_calls_than_were_planned_for(device):
    fill_the_device(device, limit := 5 * MIB)
    training = Training(device, whole).steps(4)
    once = training.loss
    training.loss = lambda x: once(x) + once(x)
    assert_fills(training.steps(4).peak(), limit, 0.2)


def test_gradient_accumulation_that_starts_late(device):
    messages, training = (
        fill_the_device(device, 4 * MIB),
        Training(device, whole).steps(4),
    )
    training.micro_batches = 2
    assert_fills(training.steps(4).peak(), 4 * MIB, 0.2)
    assert complaints(messages) == []


def test_a_constant_that_changes_makes_another_graph(device):
    def repeating(compile, blocks):
        blocks.copies = 2
        return compile(lambda x: blocks[0](x.repeat(blocks.copies, 1)).square().mean())

    messages = fill_the_device(device, 4 * MIB)
    config.activation_memory_slicing = False
    training = Training(device, repeating).steps(4)
    training.blocks.copies = 6
    training.steps(3)
    assert complaints(messages) == [] and "as slow" in "".join(messages)


def retain_a_graph_now_and_then(device, backend):
    set_limit(100 * MIB)
    training = Training(device, lambda compile, b: whole(compile, b[:1]), backend)
    weight = training.blocks[0].up.weight
    for step in range(6):
        loss = training.loss(training.batch(256))
        if step % 5 == 0:
            (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
        loss.backward()
        last = weight.grad.clone()
        training.update()
    torch.testing.assert_close(first.cpu(), last.cpu())


def test_a_graph_that_is_retained_now_and_then(device):
    retain_a_graph_now_and_then(
        device, "inductor" if device.name == "cpu" else "aot_eager"
    )


def retain(training, pattern):
    for is_retained in pattern:
        training.loss(training.batch()).backward(retain_graph=is_retained == "y")
        training.update()


def test_a_graph_that_is_first_retained_late(device):
    assert config.donated_buffer
    messages = fill_the_device(device, 4 * MIB)
    retain(Training(device), "nnnnyyy")
    assert complaints(messages) == []


@pytest.mark.only_on("cpu")
def test_a_graph_that_is_first_retained_late_under_inductor(device):
    """Stock allows a retained backward there only if the first one was."""
    assert config.donated_buffer
    messages = fill_the_device(device, 4 * MIB)
    retain(Training(device, backend="inductor"), "nnnnnyy")
    assert complaints(messages) == [] and "planned a peak" in "".join(messages)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_is_sliced_to_the_room_that_it_has(device, mode):
    messages, training = (
        fill_the_device(device, 6 * MIB),
        Training(device, whole).steps(3),
    )
    for rows in (1024, 8000, 7001):
        with mode():
            loss = training.loss(batch := training.batch(rows))
            parts = [training.blocks(x).square().sum() for x in batch.split(100)]
        torch.testing.assert_close(loss, sum(parts) / batch.numel())
    assert complaints(messages) == []


def test_an_evaluation_that_cannot_be_sliced_is_paged(device):
    messages = fill_the_device(device, 6 * MIB)
    config.activation_memory_slicing = False
    training = Training(device, whole).steps(3)
    with torch.no_grad():
        loss = training.loss(batch := training.batch(8000))
        assert loss == training.blocks(batch).square().mean()
    assert complaints(messages) == []


@pytest.mark.parametrize("may_move", [True, False])
def test_the_garbage_of_a_compile_does_not_hold_the_frames_tensors(device, may_move):
    set_limit(6 * MIB, step_memory_offload=may_move)
    gc.set_threshold(700, 10, 10**6)  # all would grow old, and stay
    weight = torch.ones(8, requires_grad=True, device=device.name)
    x = torch.ones(64, 8, device=device.name)
    loss = compiled(lambda x: (x.sum(0).sin() * weight).sum())(x)
    given = weakref.ref(x)
    del x
    loss.backward()
    if may_move:
        end_step()
    assert given() is None


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "batches",
    [(1000, 900, 1024, 950, 1024, 1500), (1000, 980, 900, 850, 1020, 1500)],
    ids=["growing", "longest in a step that compiles"],
)
def test_one_share_serves_batches_that_vary(device, batches):
    def losses(backend):
        training = Training(device, whole, backend)
        peaks = [training.peak(rows) for rows in batches]
        return training.losses, peaks

    want = losses(None)[0]
    messages = fill_the_device(device, 3 * MIB)
    got, peaks = losses("aot_eager")
    assert compiles() == 3  # one is static
    assert peaks[2] < 0.8 * peaks[4] and complaints(messages) == []
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


def test_a_late_batch_that_is_far_too_large_gets_one_line(device):
    messages = fill_the_device(device, 4 * MIB)
    config.activation_memory_slicing = False
    training = Training(device)
    for rows in (300, 400, 400, 400, 400, *[8000] * 6):
        training.step(rows)
    assert complaints(messages) == []
    assert 1 <= sum("--max-slowdown" in message for message in messages) <= 2


def test_a_step_that_ends_late_keeps_its_plans_for_a_checkpoint(device):
    messages = set_limit(12 * MIB)
    training = Training(device, lambda compile, b: whole(compile, b[:2]))
    for _ in range(5):
        x = training.batch()
        checkpoint(training.loss, x, use_reentrant=False).backward()
        metric = training.loss(x)
        training.update()
        del metric
    assert complaints(messages) == [] and any("planned a peak" in m for m in messages)


def test_a_limit_that_is_changed_later(device):
    set_limit(100 * MIB)
    training = Training(device).steps(3)
    with config.patch(step_memory_limit=4 * MIB):
        assert training.steps(3).peak() <= 4 * MIB


@pytest.mark.only_on("cpu")
def test_both_limits(device):
    messages = set_limit(8 * MIB, activation_memory_peak_limit="1KiB")
    Training(device).step()
    assert "activation_memory_peak_limit is ignored" in messages[0]
