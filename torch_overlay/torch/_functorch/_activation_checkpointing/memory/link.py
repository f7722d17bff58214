"""Copy bytes between a device and its host, in order with all of the device's work.

A move runs on the current stream, between two *joins* of all the streams that the
script has been seen to use. So it is never in flight beside a kernel, not even
beside one that the pager does not see, and the host does not wait. ``copies`` uses a
side stream for each direction instead.
"""

import contextlib
import ctypes
import enum
import functools
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .host import HostMemory, is_wsl, MappedFiles, PinnedMemory
from .swap import address_of, storage_at


log = logging.getLogger(__name__)

# Cycles for which the device is kept busy, so that a missing wait shows in a trial.
_SLOW_KERNEL = 10**6
# The clock stops after this many moves, so that a step with no end holds few events.
_MOST_SPANS = 2**16
_LEAST_TO_RELEASE = 2**22


class Access(enum.Enum):
    """What a device can do with an evicted page."""

    IN_PLACE = "its kernels can use the host's memory"
    AFTER_FETCH = "its kernels are not known to work on the host's memory"
    NONE = "it shares its memory with the host"


def bytes_in(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _labelled(target: Tensor) -> Any:
    """Label a copy in PyTorch's profiler. This costs next to nothing if that is off."""
    way = "evict" if target.is_cpu else "fetch"
    return torch._C._profiler._RecordFunctionFast(f"step_memory_limit::{way}")


class Link:
    """A CPU's link. Its copies are done when they return."""

    def __init__(self, device: torch.device, host: HostMemory) -> None:
        self.device, self.host = device, host
        # The starts and ends of the work that paging has caused in this stretch.
        self._spans: list[tuple[Any, Any]] = []
        self._start: Any = None
        self._end: Any = None
        self._is_timing, self._unreleased = False, 0

    @functools.cached_property
    def access(self) -> Access:
        return Access.IN_PLACE

    @property
    def has_several_streams(self) -> bool:
        return False

    def note_stream(self, stream: Any = None) -> bool:
        """Note that an op will run on a stream. True if a CUDA graph captures it."""
        return False

    def join(self) -> None:
        """Order all later work on every stream after all work so far."""

    def share(self, storage: UntypedStorage) -> None:
        """Keep the storage's memory from being reused while any stream may use it."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        with self.timed(), _labelled(target):
            self.join()
            target.copy_(source, non_blocking=True)
            self.join()

    def copy_beside(self, target: Tensor, source: Tensor) -> Any:
        """Copy after the work so far, but beside what follows. Returns an event."""
        return self.copy(target, source)

    def wait(self, event: Any) -> None:
        """Order all later work after that event of ``copy_beside``."""

    def await_side_streams(self) -> None:
        """Order all later work after all that ``copy_beside`` has started."""

    def before_reuse(self, page: Any) -> None:
        """Wait until nothing uses a freed page's block on the host."""

    def release(self, size: int, target: int) -> None:
        """Note that ``size`` bytes of the device's memory have been freed.

        The C library keeps freed memory in its heap, where alignment makes it hard to
        use again. So from time to time it is told to give that back to the system.
        """
        self._unreleased += size
        if self._unreleased > max(target // 8, _LEAST_TO_RELEASE):
            self._unreleased = 0
            if sys.platform == "linux":
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)

    def mark(self) -> Any:
        """The moment at which the work so far ends."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return end - start

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Count the work that is queued inside this as a cost of the limit."""
        if len(self._spans) == _MOST_SPANS and self._end is None:
            self._end = self.mark()
        if self._is_timing or self._start is None or self._end is not None:
            yield
            return
        start, self._is_timing = self.mark(), True
        try:
            yield
        finally:
            self._is_timing = False
            self._spans.append((start, self.mark()))

    def restart_clock(self) -> None:
        self._start, self._end, self._spans = self.mark(), None, []

    def times(self) -> tuple[float, float]:
        """The seconds since ``restart_clock``, and those that paging took of them.

        The host waits for the device.
        """
        end = self.mark() if self._end is None else self._end
        paging = sum(self.seconds_between(*span) for span in self._spans)
        return self.seconds_between(
            end if self._start is None else self._start, end
        ), paging


class _AcceleratorLink(Link):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, PinnedMemory())
        self._backend = torch.get_device_module(device)
        self._streams = {(stream := self._current()).stream_id: stream}
        self._first = stream.stream_id
        self._has_moved = False
        # By whether they copy to the host.
        self._side_streams: dict[bool, torch.Stream] = {}

    def _current(self) -> torch.Stream:
        return torch._C._accelerator_getStream(self.device.index)

    def _passes_the_trial(self) -> bool:
        """Use pinned memory as a device tensor, in each way that has its own code."""
        host = self.host.bytes_of(block := self.host.allocate(64), 64)
        storage = storage_at(
            address_of(host.untyped_storage()) + block.start, self.device, 64
        )
        tensor, sleep = bytes_in(storage), getattr(self._backend, "_sleep", int)
        ones, back = torch.ones_like(host), torch.zeros_like(host)
        try:
            for step in (tensor.zero_, lambda: tensor.copy_(ones), tensor.neg_):
                sleep(_SLOW_KERNEL)
                step()
            sleep(_SLOW_KERNEL)
            first = tensor.add_(4)[0].item()
            sleep(_SLOW_KERNEL)
            back.copy_(tensor.add_(4))
            sleep(_SLOW_KERNEL)
            return (first, back[-1].item(), tensor.zero_()[1].item()) == (3, 7, 0)
        except RuntimeError:
            log.debug("A kernel cannot use pinned memory", exc_info=True)
            return False
        finally:
            torch.accelerator.synchronize(self.device.index)
            self.host.free(block)

    @functools.cached_property
    def access(self) -> Access:
        describe = getattr(self._backend, "get_device_properties", lambda _: None)
        if getattr(describe(self.device.index), "is_integrated", False):
            return Access.NONE
        # No trial would show these: on ROCm an atomic add to host memory does nothing,
        # XPU's launcher rejects host pointers, and WSL2 limits pinned memory.
        is_known_not_to = torch.version.hip or self.device.type == "xpu" or is_wsl()
        if sys.platform != "linux" or is_known_not_to or not self._passes_the_trial():
            return Access.AFTER_FETCH
        return Access.IN_PLACE

    @property
    def has_several_streams(self) -> bool:
        return len(self._streams) > 1

    def note_stream(self, stream: Any = None) -> bool:
        stream = stream or self._current()
        if stream.stream_id == self._first and len(self._streams) == 1:
            return False
        if getattr(self._backend, "is_current_stream_capturing", bool)():
            return True
        if stream.stream_id not in self._streams:
            if self._has_moved:
                for other in self._streams.values():
                    stream.wait_stream(other)
            self._streams[stream.stream_id] = stream
        return False

    def join(self) -> None:
        self.note_stream(current := self._current())
        self._has_moved = True
        others = [s for s in self._streams.values() if s.stream_id != current.stream_id]
        for stream in others:
            current.wait_stream(stream)
        for stream in others:
            stream.wait_stream(current)

    def copy_beside(self, target: Tensor, source: Tensor) -> Any:
        if (is_outward := target.is_cpu) not in self._side_streams:
            self._side_streams[is_outward] = torch.Stream(self.device)
        stream, event = self._side_streams[is_outward], torch.Event(self.device)
        self.join()
        stream.wait_stream(self._current())
        # Leaving a stream sets the device back, which would make a context on GPU 0.
        on_its_device = torch.accelerator.device_index(self.device.index)
        with on_its_device, stream, _labelled(target):
            target.copy_(source, non_blocking=True)
        event.record(stream)
        return event

    def wait(self, event: Any) -> None:
        if event is not None:
            with self.timed():
                self._current().wait_event(event)
            self.join()

    def await_side_streams(self) -> None:
        if self._side_streams:
            with self.timed():
                for stream in self._side_streams.values():
                    self._current().wait_stream(stream)
            self.join()

    def share(self, storage: UntypedStorage) -> None:
        for stream in list(self._streams.values()) if len(self._streams) > 1 else ():
            bytes_in(storage).record_stream(stream)

    def before_reuse(self, page: Any) -> None:
        # A collective may still use it, on a stream that no join covers.
        if page.is_fixed and page.block is not None:
            if self.note_stream():
                page.block = None  # nothing can wait inside a capture
            else:
                torch.accelerator.synchronize(self.device.index)

    def release(self, size: int, target: int) -> None:
        """An accelerator's allocator uses freed memory again by itself."""

    def mark(self) -> Any:
        event = torch.Event(self.device, enable_timing=True)
        event.record(self._current())
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def link_of(device: torch.device) -> Link:
    is_cpu = device.type == "cpu"
    return Link(device, MappedFiles()) if is_cpu else _AcceleratorLink(device)
