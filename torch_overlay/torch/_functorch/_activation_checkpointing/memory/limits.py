"""The limit that a setting comes to on a device."""

import logging
import math
from fractions import Fraction
from typing import NamedTuple

import torch

from ..peak_limit import format_peak_limit
from .allocator import expand_segments
from .host import free_host_memory


log = logging.getLogger(__name__)

# What an allocator with expandable segments commonly loses to rounding. A CPU loses
# nothing, but blocks that a kernel's worker threads allocate are not seen there.
_ACCELERATOR_RESERVE, _CPU_RESERVE = 0.05, 0.01
# Without expandable segments, at least this share of the device is lost to gaps.
_FRAGMENTATION = 0.2
# More than any device has.
UNLIMITED = 2**62


class DeviceMemory(NamedTuple):
    # What is free, plus what this process holds already.
    capacity: int
    total: int


def memory_of(device: torch.device, level: int) -> DeviceMemory | None:
    """The device's memory, if it can say. ``level`` is what its tensors take now."""
    if device.type == "cpu":
        free = free_host_memory()
        return None if free is None else DeviceMemory(free + level, free + level)
    backend = torch.get_device_module(device)
    if not (backend.is_available() and hasattr(backend, "mem_get_info")):
        return None
    free, total = backend.mem_get_info(device.index)
    capacity = free + backend.memory_reserved(device.index)
    if fraction := getattr(backend, "get_per_process_memory_fraction", None):
        capacity = min(capacity, int(total * fraction(device.index)))
    return DeviceMemory(capacity, total)


class Policy(NamedTuple):
    """What the user has asked of the pager."""

    # Bytes, a share of the device, "auto" or "lowest". With None, it only counts.
    limit: int | Fraction | str | None = None
    reserve: float | None = None
    may_move: bool = True


class Limit(NamedTuple):
    size: int
    # The share of ``size`` that stays free.
    reserve: float

    @property
    def target(self) -> int:
        return int(self.size * (1 - self.reserve))

    def needed_for(self, peak: float) -> int:
        """The limit whose target is ``peak``."""
        return math.ceil(peak / (1 - self.reserve))


def read_limit(
    policy: Policy, device: torch.device, level: int, before: Limit | None = None
) -> Limit:
    """The limit in bytes now. It changes with what the device has free."""
    asked, is_cpu, reserve = policy.limit, device.type == "cpu", policy.reserve
    if reserve is None:
        reserve = _CPU_RESERVE if is_cpu else _ACCELERATOR_RESERVE
    if asked is None:
        return Limit(UNLIMITED, reserve)
    if is_cpu and isinstance(asked, Fraction):
        raise RuntimeError(
            f"step_memory_limit = '{float(100 * asked):g}%' is a share of an "
            "accelerator, but this step runs on the CPU. Give a size, such as '6GiB', "
            "or 'auto'."
        )
    fragments = not is_cpu and not expand_segments(device)
    # A CPU can swap, and its page cache comes and goes, so a size is not lowered.
    memory = None if is_cpu and isinstance(asked, int) else memory_of(device, level)
    if memory is None:
        if not isinstance(asked, int):
            raise RuntimeError(
                f"step_memory_limit cannot tell how much memory is free on {device}. "
                "Give a size, such as '6GiB'."
            )
        return Limit(asked, reserve)
    size = memory.capacity if isinstance(asked, str) else asked
    size = size if isinstance(size, int) else int(size * memory.total)
    if size > memory.capacity:
        if before is None or abs(memory.capacity - before.size) > reserve * size:
            log.warning(
                "step_memory_limit is lowered from %s to %s, which is all that "
                "this process can hold on %s.",
                *(*map(format_peak_limit, (size, memory.capacity)), device),
            )
        size = memory.capacity
    if fragments and policy.reserve is None:
        reserve = max(reserve, 1 - memory.capacity * (1 - _FRAGMENTATION) / size)
    return Limit(size, reserve)
