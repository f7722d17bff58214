"""The bytes of tensors that the process holds, and their peak between two marks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple, Protocol

import torch
from torch._C._profiler import ActiveProfilerType

from ..kernels.cpu_events import start_recording, stop_recording
from .census import take_census


_MARK = "step_memory_mark:"


class Reading(NamedTuple):
    level: int
    peak: int  # since the mark before


class Meter(Protocol):
    is_recording: bool

    def level(self, tensors: Iterable[object] = ()) -> int:
        """The bytes held now. ``tensors`` are some whose autograd graph is alive."""

    def grown_past(self, size: int) -> int | None:
        """The level, if it is above ``size``. This is cheap enough for every step."""

    def new_peak(self) -> int:
        """A peak reached since the last call, if the device keeps one; or 0."""

    def start(self, tensors: Iterable[object]) -> bool:
        """Begin to record. False if that cannot be done now."""

    def mark(self, index: int) -> None: ...

    def stop(self) -> dict[int, Reading] | None:
        """The reading at each mark; None if the recording was broken off."""


class AcceleratorMeter:
    """Reads the allocator's statistics, and resets their peak only while it records."""

    def __init__(self, backend: ModuleType, index: int | None = None) -> None:
        self._backend, self._index = backend, index
        self._readings: dict[int, Reading] = {}
        self._known_peak, self.is_recording = 0, False

    def level(self, tensors: Iterable[object] = ()) -> int:
        return self._backend.memory_allocated(self._index)

    def grown_past(self, size: int) -> int | None:
        return level if (level := self.level()) > size else None

    def new_peak(self) -> int:
        before, self._known_peak = (
            self._known_peak,
            self._backend.max_memory_allocated(self._index),
        )
        return self._known_peak if self._known_peak != before else 0

    def start(self, tensors: Iterable[object]) -> bool:
        self._readings, self.is_recording = {}, True
        self._backend.reset_peak_memory_stats(self._index)
        return True

    def mark(self, index: int) -> None:
        if self.is_recording:
            peak = self._backend.max_memory_allocated(self._index)
            self._readings[index] = Reading(self.level(), peak)
            self._backend.reset_peak_memory_stats(self._index)

    def stop(self) -> dict[int, Reading] | None:
        was_recording, self.is_recording = self.is_recording, False
        return self._readings if was_recording else None


class _HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _heap_bytes() -> int | None:
    """What glibc's malloc has handed out, tensors included; None on other systems."""
    mallinfo = getattr(ctypes.pythonapi, "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _HeapInfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # in mapped blocks, and in arenas


class CpuMeter:
    """Counts the tensors that exist, and then follows the profiler's memory events.

    A block that was allocated while no profiler ran is not seen to be freed, so the
    readings err on the high side.
    """

    # A census takes a fraction of a second. Without a count of the heap to say when one
    # is due, it is taken once in this many steps.
    _STEPS_PER_CENSUS = 200

    def __init__(self) -> None:
        self._level = self._other_heap = self._steps = 0
        self.is_recording = False

    def level(self, tensors: Iterable[object] = ()) -> int:
        level = take_census("cpu", tensors).total
        self._other_heap = (_heap_bytes() or 0) - level
        return level

    def grown_past(self, size: int) -> int | None:
        self._steps += 1
        if (heap := _heap_bytes()) is None:
            due = self._steps % self._STEPS_PER_CENSUS == 0
        else:
            due = heap - self._other_heap > size
        return level if due and (level := self.level()) > size else None

    def new_peak(self) -> int:
        return 0

    def start(self, tensors: Iterable[object]) -> bool:
        if torch._C._autograd._profiler_type() != ActiveProfilerType.NONE:
            return False
        self._level = self.level(tensors)
        start_recording()
        # A thread has one profiler, so this one has to make way for the user's.
        torch.autograd.profiler._start_hooks.append(self.stop)
        self.is_recording = True
        return True

    def mark(self, index: int) -> None:
        if self.is_recording:
            with torch.autograd.profiler.record_function(f"{_MARK}{index}"):
                pass

    def stop(self) -> dict[int, Reading] | None:
        if not self.is_recording:
            return None
        torch.autograd.profiler._start_hooks.remove(self.stop)
        self.is_recording = False
        readings = {}
        level = peak = self._level
        for event in stop_recording():
            if isinstance(event, int):
                level += event
                peak = max(peak, level)
            elif event.startswith(_MARK):
                readings[int(event.removeprefix(_MARK))] = Reading(level, peak)
                peak = level
        return readings


def meter_for(device: torch.device) -> Meter:
    if device.type == "cpu":
        return CpuMeter()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "max_memory_allocated"):
        raise RuntimeError(
            f"step_memory_limit needs memory statistics, and torch.{device.type} "
            "has none. Set activation_memory_peak_limit instead."
        )
    return AcceleratorMeter(backend, device.index)
