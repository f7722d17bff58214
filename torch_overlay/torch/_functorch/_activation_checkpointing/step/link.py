"""Copy tensors between a device and its host: pinned memory, or for a CPU, a file.

On an accelerator, each direction has a side stream, and these rules order the work:

1. A copy starts after all that the current stream has queued. So its source is
   complete, and nothing still uses the memory that its target was allocated in.
2. The current stream waits for the copy's event before it uses the target, and before
   either tensor is freed. ``Transfer`` holds both tensors until then.
3. The host reads what it was sent only after ``Link.synchronize``.

Rule 2 stands in for ``record_stream``, under which the allocator could not reuse a
block until the device had caught up with the host, and the peak would vary.
"""

import ctypes
import errno
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..peak_limit import format_peak_limit
from .allocator import free_host_memory
from .prices import ACCELERATOR_LINK, FILE_LINK, LinkRates


# An attribute of each storage that ``Link.allocate`` has made.
_ON_HOST = "_step_memory_on_host"
_SMALLEST_FILE = 2**20


class HostFullError(RuntimeError):
    """The host, or a CPU's temporary folder, cannot take what has to be offloaded."""


def is_on_host(storage: torch.UntypedStorage) -> bool:
    """Whether it holds something that was offloaded."""
    return hasattr(storage, _ON_HOST)


def laid_out_like(buffer: Tensor, like: Tensor) -> Tensor:
    """The bytes of ``buffer``, as a dense tensor of the shape and type of ``like``."""
    strides = torch.empty_like(like, device="meta").stride()
    return buffer.view(like.dtype).as_strided(like.shape, strides).detach()


class Transfer:
    """A copy that may still be running."""

    def __init__(self, event: Any = None, stream: Any = None, *tensors: Tensor) -> None:
        self._event, self._stream, self._tensors = event, stream, tensors

    @property
    def holds_tensors(self) -> bool:
        return bool(self._tensors)

    def wait(self) -> None:
        """Order later work on the device after the copy. The host does not block."""
        if self._event is not None:
            current = torch.accelerator.current_stream(self._stream.device)
            for stream in {self._stream, current}:
                stream.wait_event(self._event)
        self._event, self._tensors = None, ()

    __del__ = wait


class Link:
    rates: LinkRates

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The bytes that are allocated on the host, now and at most.
        self.held = self._most_held = 0

    def allocate(self, size: int) -> Tensor:
        """``size`` bytes on the host."""
        buffer, place = self._allocate(size)
        setattr(storage := buffer.untyped_storage(), _ON_HOST, place)
        self.held += size
        self._most_held = max(self._most_held, self.held)
        weakref.finalize(storage, self._note_freed, size).atexit = False
        return buffer

    def _note_freed(self, size: int) -> None:
        self.held -= size

    def _allocate(self, size: int) -> tuple[Tensor, object]:
        raise NotImplementedError

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        """One is on the host, in memory from ``allocate``. Both have one shape."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Block until all that was sent has arrived."""


class _AcceleratorLink(Link):
    rates = ACCELERATOR_LINK

    @functools.cached_property
    def _streams(self) -> tuple[torch.Stream, torch.Stream]:
        return torch.Stream(self.device), torch.Stream(self.device)

    def _allocate(self, size: int) -> tuple[Tensor, object]:
        # PyTorch keeps freed pinned blocks for reuse, so only growth needs new memory.
        # It rounds sizes up, by less than twice. Linux would not fail an allocation
        # that is too large, but kill the process, so this asks first.
        growth = 2 * (self.held + size - self._most_held)
        free = free_host_memory() if growth > 0 else None
        try:
            if free is not None and growth > free:
                raise RuntimeError(f"only {format_peak_limit(free)} is free")
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise HostFullError(
                f"the host has no room for another {format_peak_limit(size)} of pinned "
                f"memory: {error}. Free some host memory, or raise the limit."
            ) from error
        return buffer, None

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        current = torch.accelerator.current_stream(self.device)
        side = self._streams[source.device.type == "cpu"]
        side.wait_stream(current)
        with side:
            target.copy_(source, non_blocking=True)
            return Transfer(side.record_event(), current, target, source)

    def synchronize(self) -> None:
        self._streams[0].synchronize()


class _File:
    """It goes with the last tensor in it.

    It is mapped, so that a script can read its tensors as it would any others. Our own
    copies do not go through the mapping: they would count as the process's memory, and
    a full disk would be a signal and not an error.
    """

    def __init__(self, size: int) -> None:
        # A buffer would keep the tail of a failed write, and fail again in a read.
        self._stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        self._stream.truncate(size)
        self._map, self._used = mmap.mmap(self._stream.fileno(), size), 0
        self._address = torch.frombuffer(self._map, dtype=torch.uint8).data_ptr()

    def room(self) -> int:
        return len(self._map) - self._used

    def take(self, size: int) -> Tensor:
        start = self._used
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._stream.fileno(), start, size)
        self._used += size + -size % mmap.PAGESIZE
        return torch.frombuffer(self._map, dtype=torch.uint8, count=size, offset=start)

    def _copy(self, transfer: Callable[..., Any], ours: Tensor, other: Tensor) -> None:
        rest = memoryview((ctypes.c_char * other.nbytes).from_address(other.data_ptr()))
        self._stream.seek(ours.data_ptr() - self._address)
        while rest:
            if not (count := transfer(rest)):
                raise OSError(errno.EIO, "the file ends too soon")
            rest = rest[count:]

    def write(self, target: Tensor, source: Tensor) -> None:
        self._copy(self._stream.write, target, source)

    def read(self, target: Tensor, source: Tensor) -> None:
        self._copy(self._stream.readinto, source, target)


def _disk_error(error: OSError) -> HostFullError:
    return HostFullError(
        f"a temporary file cannot be written: {error.strerror}. Set TMPDIR to a folder "
        "with room."
    )


class _FileLink(Link):
    """A CPU has no other memory to move to."""

    rates = FILE_LINK

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._file: Callable[[], _File | None] = lambda: None

    def _allocate(self, size: int) -> tuple[Tensor, object]:
        try:
            # Each file is as large as all that is held, so that few are ever open.
            if (file := self._file()) is None or file.room() < size:
                file = _File(max(size, self.held, _SMALLEST_FILE))
                self._file = weakref.ref(file)
            return file.take(size), file
        except OSError as error:
            raise _disk_error(error) from error

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        file = getattr(target.untyped_storage(), _ON_HOST, None)
        if target.stride() != source.stride() or target.dtype != source.dtype:
            target.copy_(source)
        elif file is None:
            getattr(source.untyped_storage(), _ON_HOST).read(target, source)
        else:
            try:
                file.write(target, source)
            except OSError as error:
                raise _disk_error(error) from error
        return Transfer()


@functools.cache
def link_of(device: torch.device) -> Link:
    return (_FileLink if device.type == "cpu" else _AcceleratorLink)(device)


def moving_frees_memory(device: torch.device) -> bool:
    """False where the device and its host share their memory."""
    if device.type == "cpu":
        return True
    backend = torch.get_device_module(device)
    if device.type == "mps" or not backend.is_available():
        return False
    describe = getattr(backend, "get_device_properties", None)
    return not (describe and getattr(describe(device.index), "is_integrated", False))
