"""How much memory a device has for this process, and how its allocator is set."""

import contextlib
import functools
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch


log = logging.getLogger(__name__)

_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# For cgroups v2 and v1: the mount, and the names of the limit and of what is in use.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


class DeviceMemory(NamedTuple):
    # What is free, plus what this process holds already.
    capacity: int
    total: int


def _field(file: Path, name: str) -> int:
    found = re.search(rf"^{name}:? +(\d+)", file.read_text(), re.M)
    return int(found[1]) if found else 0


def free_host_memory(root: Path = Path("/")) -> int | None:
    """What Linux has available, within the limit of each cgroup above this process."""
    if not (meminfo := root / "proc/meminfo").exists():
        return None
    free, groups = 1024 * _field(meminfo, "MemAvailable"), []
    with contextlib.suppress(OSError):
        text = (root / "proc/self/cgroup").read_text()
        groups = list(map(Path, re.findall(r"^\d+:(?:memory)?:/(.*)", text, re.M)))
    for group in {above for own in groups for above in (own, *own.parents)}:
        for mount, *names in _CGROUPS:
            folder = root / mount / group
            # The files may be missing, and a group with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in names)
                cache = _field(folder / "memory.stat", "(?:total_)?inactive_file")
                free = min(free, limit - used + cache)
    return free


def memory_of(device: torch.device, level: int) -> DeviceMemory | None:
    """None if the device does not say. ``level`` is what its tensors take now."""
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


@functools.cache
def expand_segments(device: torch.device) -> bool:
    """Turn expandable segments on, unless the user has set the allocator up.

    Without them, a plan that fills the device fails on the gaps between its tensors.
    Returns whether they are on.
    """
    backend = torch.get_device_module(device)
    chosen = "".join(os.environ.get(name, "") for name in _SETTINGS)
    chosen += getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    if chosen or sys.platform == "win32" or not backend.is_available():
        return "expandable_segments:True" in chosen.replace(" ", "")
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if setter is None and device.type != "cuda":
        return False
    (setter or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
    backend.empty_cache()
    log.warning(
        "step_memory_limit turned on the allocator's expandable_segments, against "
        "fragmentation. Set PYTORCH_ALLOC_CONF to choose for yourself."
    )
    return True


def has_room(device: torch.device, level: int, size: int) -> bool:
    """Whether ``size`` more bytes can be allocated, whatever the limit is."""
    if device.type != "cpu":
        memory = memory_of(device, level)
        return memory is None or level + size <= memory.capacity
    # Only trying shows a CPU's cap. Another thread tries, where no meter counts it.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(lambda: torch.UntypedStorage(max(size, 0)).nbytes())
        return trial.exception() is None
