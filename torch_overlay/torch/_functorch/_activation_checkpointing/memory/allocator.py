"""Set an accelerator's allocator up for a device that is nearly full."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

import torch

from .pages import plainly


log = logging.getLogger(__name__)

_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# By the kind of device, whether its segments are expandable. ``_ours`` has the kinds
# for which we turned that on.
_is_expandable: dict[str, bool] = {}
_ours: set[str] = set()


def _set_expandable(is_on: bool) -> None:
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    setter = setter or torch.cuda.memory._set_allocator_settings
    setter(f"expandable_segments:{is_on}")


def _takes_effect(device: torch.device) -> bool:
    """Whether a new segment is expandable. ROCm before 7 ignores the setting."""
    backend = torch.get_device_module(device)
    backend.empty_cache()
    if not hasattr(backend, "memory_snapshot"):
        return True
    spare = backend.memory_reserved(device) - backend.memory_allocated(device)
    with plainly(), contextlib.suppress(torch.OutOfMemoryError):
        # No free block is as large, so it needs a new segment.
        torch.empty(spare + 2**21, dtype=torch.uint8, device=device)
    found = any(segment.get("is_expandable") for segment in backend.memory_snapshot())
    backend.empty_cache()
    return found


def _expand(device: torch.device) -> bool:
    chosen = "".join(os.environ.get(name, "") for name in _SETTINGS)
    chosen += getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    if not torch.get_device_module(device).is_available() or sys.platform == "win32":
        return False
    if chosen:
        is_asked = "expandable_segments:True" in chosen.replace(" ", "")
        return is_asked and _takes_effect(device)
    has_setter = hasattr(torch._C, "_accelerator_setAllocatorSettings")
    if not has_setter and device.type != "cuda":
        return False
    _set_expandable(True)
    if not _takes_effect(device):
        _set_expandable(False)
        return False
    _ours.add(device.type)
    log.warning(
        "step_memory_limit turned on the allocator's expandable_segments, against "
        "fragmentation. Set PYTORCH_ALLOC_CONF to choose for yourself."
    )
    return True


def expand_segments(device: torch.device) -> bool:
    """Turn expandable segments on, unless the user has set the allocator up.

    Without them, a device that is nearly full fails on the gaps between its tensors.
    Returns whether they are on.
    """
    if device.type not in _is_expandable:
        _is_expandable[device.type] = _expand(device)
    return _is_expandable[device.type]


@contextlib.contextmanager
def ordinary_segments() -> Iterator[bool]:
    """Undo ``expand_segments`` for a while. Yields whether there was anything to undo.

    A memory pool with an allocator of its own refuses expandable segments, and many
    containers do not let another process open one.
    """
    if not (kinds := set(_ours)):
        yield False
        return
    _ours.clear()
    _set_expandable(False)
    try:
        yield True
    finally:
        _set_expandable(True)
        _ours.update(kinds)


def retries_of(device: torch.device) -> int:
    """How often the allocator has stalled the device to give its cache back."""
    if device.type == "cpu" or not torch._C._accelerator_isAllocatorInitialized():
        return 0
    return torch._C._accelerator_getDeviceStats(device.index)["num_alloc_retries"]
