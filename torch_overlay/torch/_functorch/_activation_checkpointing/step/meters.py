"""The level of a device, and its peak between one reading and the next."""

import os
import threading
import weakref
from collections import deque
from typing import NamedTuple, Protocol

import torch
from torch._C._profiler import ActiveProfilerType
from torch.accelerator._peaks import take_peak

from ..graphs.autograd_nodes import in_backward
from ..kernels.cpu_events import start_recording, stop_recording
from .alarm import Alarm
from .census import Census, take_census


_MARK, _FREED = "step_memory_mark", "step_memory_freed"
# The CPU's level is counted again once this share of it is in doubt.
_DOUBT = 0.005
# The profiler keeps every event until it is drained, even through hours of eager code.
_DRAIN_SECONDS = 10
_MOST_SKIPPED = 63


# For each storage that is older than the CPU's meter, what tells it that that is freed.
_finalizers: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.finalize]
_finalizers = weakref.WeakKeyDictionary()


def free_storage(storage: torch.UntypedStorage) -> None:
    """Free its memory, in a way that every meter sees. The object lives on."""
    storage.resize_(0)
    if (finalizer := _finalizers.pop(storage, None)) is not None:
        finalizer()


class Reading(NamedTuple):
    level: int
    peak: int  # since the reading before


class Meter(Protocol):
    # The most that the allocator has reserved beyond the tensors' own peak.
    cached: int

    def start_from(self, census: Census) -> None:
        """A meter that has yet to count what exists may use this ``census``."""

    def mark(self) -> None:
        """Take a reading, which ``read`` will return."""

    def read(self) -> list[Reading] | None:
        """The readings of the marks so far, and one for now.

        None if it cannot be read now. Marks are missing if it was interrupted.
        """

    def recount(self) -> int:
        """Make sure of the level. Returns by how much it was overstated."""

    def stop(self) -> None: ...


class AcceleratorMeter:
    def __init__(self, device: torch.device) -> None:
        self._index, self.cached, self._highest = device.index or 0, 0, 0
        self._readings: list[Reading] = []
        take_peak(self._index)  # what came before the first compile is not the step's

    def start_from(self, census: Census) -> None:
        pass

    def mark(self) -> None:
        level, peak, reserved = take_peak(self._index)
        self.cached = reserved - peak if peak >= self._highest else self.cached
        self._highest = max(self._highest, peak)
        self._readings.append(Reading(level, peak))

    def read(self) -> list[Reading]:
        self.mark()
        readings, self._readings = self._readings, []
        return readings

    def recount(self) -> int:
        return 0

    def stop(self) -> None:
        pass


class CpuMeter:
    """Counts the tensors that exist, and then follows the profiler's memory events.

    The profiler sees only its own thread, and only blocks that were allocated while it
    ran. So older tensors are watched by weak references. ``recount`` mends the rest.
    """

    cached = 0

    def __init__(self) -> None:
        self._thread: int | None = None  # that is being recorded
        self._level = self._peak = 0
        self._readings: list[Reading] = []
        # The sizes of the older tensors that were freed since the last drain.
        self._freed: deque[int] = deque()
        # Their bytes since the last census. After a restart the profiler may have seen
        # those too.
        self._doubt = 0
        # A census takes a fraction of a second. Each one that finds the level right
        # doubles the number of requests that are turned down before the next.
        self._recounts_to_skip = self._backoff = 0
        self._busy = threading.Lock()
        self._alarm = Alarm(self._drain, _DRAIN_SECONDS)

    def _note_freed(self, size: int) -> None:
        self._freed.append(size)
        if self._thread == threading.get_ident():
            self._record(_FREED)  # so that the readings before it still count it

    def _can_start(self) -> bool:
        is_free = torch._C._autograd._profiler_type() == ActiveProfilerType.NONE
        return self._thread is None and is_free and not in_backward()

    def start_from(self, census: Census) -> None:
        if not self._can_start():
            return
        self._level = self._peak = census.total
        self._freed, self._readings = deque(), []
        for storage in census.storages:
            finalizer = weakref.finalize(storage, self._note_freed, storage.nbytes())
            finalizer.atexit = False
            _finalizers[storage] = finalizer
        # A thread has one profiler, so this one has to make way for the user's.
        torch.autograd.profiler._start_hooks.append(self.stop)
        torch.autograd._enable_record_function(False)  # ops would only slow it down
        start_recording()
        self._thread = threading.get_ident()
        self._alarm.start()

    def _record(self, name: str) -> None:
        # Unlike ``record_function``, this is no op, so it is safe under any tracer.
        torch.autograd._enable_record_function(True)
        handle = torch._C._autograd._record_function_with_args_enter(name)
        torch.autograd._enable_record_function(False)
        torch._C._autograd._record_function_with_args_exit(handle)

    def mark(self) -> None:
        if self._thread is not None:
            self._record(_MARK)

    def _take_off_freed(self) -> None:
        size = self._freed.popleft()
        self._level, self._doubt = self._level - size, self._doubt + size

    def _drain(self) -> bool:
        """Take in the profiler's events so far. False if that cannot be done now."""
        # Autograd restores the thread's profiler after each node, undoing a restart.
        if (
            in_backward()
            or self._thread != threading.get_ident()
            or self._busy.locked()
        ):
            return False
        with self._busy:
            events = stop_recording()
            start_recording()
            for event in events:
                if isinstance(event, int):
                    self._level += event
                    self._peak = max(self._peak, self._level)
                elif event == _MARK:
                    self._take_reading()
                elif event == _FREED and self._freed:
                    self._take_off_freed()
            while self._freed:  # by other threads
                self._take_off_freed()
        return True

    def _take_reading(self) -> None:
        self._readings.append(Reading(self._level, self._peak))
        self._peak = self._level

    def read(self) -> list[Reading] | None:
        if self._can_start():
            self.start_from(take_census("cpu"))
        if not self._drain():
            return None
        if self._doubt > _DOUBT * self._level:
            self._count()
        self._take_reading()
        readings, self._readings = self._readings, []
        return readings

    def _count(self) -> int:
        total = take_census("cpu").total
        self._drain()  # the census has counted what those events did
        error, self._level, self._doubt = self._level - total, total, 0
        self._peak = max(self._peak - error, total)
        return error

    def recount(self) -> int:
        if self._recounts_to_skip or not self._drain():
            self._recounts_to_skip = max(self._recounts_to_skip - 1, 0)
            return 0
        error = self._count()
        is_right = abs(error) <= _DOUBT * self._level
        self._recounts_to_skip = self._backoff = (
            min(2 * self._backoff + 1, _MOST_SKIPPED) * is_right
        )
        return error

    def stop(self) -> None:
        if self._thread == threading.get_ident():
            self._thread = None
            self._alarm.stop()
            stop_recording()
            torch.autograd._enable_record_function(True)
            torch.autograd.profiler._start_hooks.remove(self.stop)
            while _finalizers:
                _finalizers.popitem()[1].detach()


def meter_for(device: torch.device) -> Meter:
    if device.type == "cpu":
        meter = CpuMeter()
        if hasattr(
            os, "register_at_fork"
        ):  # a data loader's worker would never read it
            os.register_at_fork(after_in_child=meter.stop)
        return meter
    if not hasattr(torch.get_device_module(device), "max_memory_allocated"):
        raise RuntimeError(
            f"step_memory_limit needs memory statistics, and torch.{device.type} "
            "has none. Set activation_memory_peak_limit instead."
        )
    return AcceleratorMeter(device)
