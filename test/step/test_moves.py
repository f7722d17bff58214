"""Saved tensors of compiled calls on the host, and the order of all copies."""

import contextlib
import ctypes
import types
import weakref
from unittest import mock

import pytest
import torch
from loops import (
    assert_fills,
    complaints,
    fill_the_device,
    MIB,
    needs_offloading,
    one_by_one,
    set_limit,
    Training,
    with_eager_blocks,
)
from test_optimizers import SIZE, Tuning
from torch._functorch._activation_checkpointing.step import link
from torch._functorch._activation_checkpointing.step.prices import LinkRates


pytestmark = needs_offloading


class LateStream:
    """Does each copy as late as a real stream may: once something waits for it.

    Until then the target holds NaNs. The stream keeps no tensor alive, and notes each
    one that was freed or moved before its copy.
    """

    made, current, faults, copies = [], None, [], 0

    def __init__(self, device=None):
        self.device, self.queue, self.done = device, [], 0
        self.has_waited, self.is_synchronized = False, True
        self.made.append(self)

    def __enter__(self):
        LateStream.current = self

    def __exit__(self, *_):
        LateStream.current, self.has_waited = None, False

    def wait_stream(self, other):
        self.has_waited = True

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        event[0].run(event[1])

    def synchronize(self):
        self.run(len(self.queue))
        self.is_synchronized = True

    def add(self, target, source):
        if not self.has_waited:
            self.faults.append("a copy did not wait for the compute")
        storage = (source if target.is_cpu else target).untyped_storage()
        addresses = target.data_ptr(), source.data_ptr(), source.nbytes
        self.queue.append((weakref.ref(storage), storage.data_ptr(), addresses))
        ctypes.memset(addresses[0], 0xFF, source.nbytes)
        self.is_synchronized, LateStream.copies = False, LateStream.copies + 1

    def run(self, end):
        for ref, address, addresses in self.queue[self.done : end]:
            if ref() is None or ref().data_ptr() != address:
                self.faults.append("a buffer was freed before its copy's event")
            else:
                ctypes.memmove(*addresses)
        self.done = max(self.done, end)

    @classmethod
    def pending(cls):
        return [len(stream.queue) - stream.done for stream in cls.made[1:]]


@contextlib.contextmanager
def late_copies():
    main, copy = LateStream(), torch.Tensor.copy_

    def late_copy(target, source, non_blocking=False):
        if LateStream.current is None:
            return copy(target, source, non_blocking)
        assert non_blocking
        LateStream.current.add(target, source)

    accelerator = types.SimpleNamespace(current_stream=lambda _: main)
    patched = types.SimpleNamespace(**vars(torch))
    patched.Stream, patched.accelerator = LateStream, accelerator
    with (
        mock.patch.object(link, "torch", patched),
        mock.patch.object(torch.Tensor, "copy_", late_copy),
    ):
        yield
    assert LateStream.copies and LateStream.faults == []


def a_fast_link():
    link._AcceleratorLink.rates = LinkRates(1e15, 0, overlaps=True)


def watching_overlap(seen):
    """Notes which side streams are busy as each compiled pass starts."""
    from torch._functorch._activation_checkpointing.step.observer import Observer

    mark = Observer.mark

    def noting(observer, event, *args, **options):
        seen.update((event, i) for i, n in enumerate(LateStream.pending()) if n)
        return mark(observer, event, *args, **options)

    return mock.patch.object(Observer, "mark", noting)


@pytest.mark.only_on("sim")
def test_state_is_copied_in_order(device):
    want = Tuning(device, None).steps(4).weights()
    fill_the_device(device, int(2.6 * SIZE))
    with late_copies():
        tuning = Tuning(device)
        for _ in range(4):
            tuning.steps(1)
            assert LateStream.made[1].is_synchronized  # the host may read it now
    assert tuning.weights() == want


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("layout", [one_by_one, with_eager_blocks])
def test_saved_tensors_are_copied_in_order_and_beside_the_compute(device, layout):
    want = Training(device, layout, None).steps(5)
    want = want.losses, want.gradient
    a_fast_link()
    messages, seen = fill_the_device(device, limit := int(4.6 * MIB)), set()
    with late_copies():
        training = Training(device, layout).steps(4)
        with watching_overlap(seen):
            assert_fills(training.peak(), limit, 0.3)
    assert seen >= {("forward", 0), ("backward", 1)}
    torch.testing.assert_close((training.losses, training.gradient), want)
    assert complaints(messages) == []
    assert "redoing 0%" in messages[-1] and "saved tensors off" in messages[-1]


@pytest.mark.only_on("sim")
def test_a_device_that_shares_its_memory_with_the_host_moves_nothing(device):
    torch.sim.get_device_properties = lambda _: types.SimpleNamespace(is_integrated=1)
    set_limit(3 * SIZE)
    with pytest.raises(torch.OutOfMemoryError, match="lowest limit"):
        Tuning(device).steps(3)
    assert link.link_of(torch.device("sim", 0))._most_held == 0


def test_the_inputs_of_compiled_blocks_move_when_nothing_else_is_left(device):
    def losses(compile):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(32, 32, device=device.name) for _ in range(32)]
        optimizer = torch.optim.SGD([p for m in layers for p in m.parameters()], 0.1)
        block, found = compile(lambda layer, x: x + 0.1 * layer(x).sin()), []
        for _ in range(4):
            x = torch.randn(1024, 32, device=device.name, requires_grad=True)
            for layer in layers:
                x = block(layer, x)
            (loss := x.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    want = losses(lambda function: function)
    messages = fill_the_device(device, 2 * MIB)  # the inputs take 4 MiB
    assert losses(lambda f: torch.compile(f, backend="aot_eager")) == want
    assert complaints(messages) == [] and "saved tensors off" in messages[-1]
