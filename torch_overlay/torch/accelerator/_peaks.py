"""Let PyTorch measure its own peaks without disturbing the user's statistics.

An allocator keeps one peak, and measuring a stretch of code means resetting it. So the
peaks that ``take_peak`` clears are kept here, and ``memory_stats`` adds them back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Peaks(NamedTuple):
    allocated_now: int
    allocated: int
    reserved: int


# By device: the cleared peaks by (statistic, pool), since the user's last reset.
_cleared: dict[int, dict[tuple[str, str], int]] = {}
# By device: the allocated peak that was reset by others since the last ``take_peak``.
_unread: dict[int, int] = {}


def take_peak(index: int) -> Peaks:
    """The peaks in bytes since the last call, whatever the user has reset meanwhile."""
    if not torch._C._accelerator_isAllocatorInitialized():
        return Peaks(0, 0, 0)
    stats = torch._C._accelerator_getDeviceStats(index)
    torch._C._accelerator_resetPeakStats(index)
    cleared = _cleared.setdefault(index, {})
    for name, pools in stats.items():
        if isinstance(pools, dict) and "all" in pools:
            for pool, stat in pools.items():
                if stat["peak"] > cleared.get((name, pool), 0):
                    cleared[name, pool] = stat["peak"]
    allocated, reserved = (
        stats[f"{n}_bytes"]["all"] for n in ("allocated", "reserved")
    )
    peak = max(allocated["peak"], _unread.pop(index, 0))
    return Peaks(allocated["current"], peak, reserved["peak"])


def peek_at_peak(index: int) -> int:
    """The allocated peak that ``take_peak`` would give now."""
    stats = torch._C._accelerator_getDeviceStats(index)
    return max(stats["allocated_bytes"]["all"]["peak"], _unread.get(index, 0))


def peak_of(run: Callable[[], Any], index: int) -> tuple[Any, int, int]:
    """What ``run`` returns, the most bytes that it adds, and the bytes that it keeps.

    The next ``take_peak`` still covers this stretch, and the one before it.
    """
    before, earlier, _ = take_peak(index)
    try:
        result = run()
    finally:
        after, peak, _ = take_peak(index)
        _unread[index] = max(earlier, peak)
    return result, peak - before, after - before


def with_cleared_peaks(index: int, stats: dict[str, Any]) -> dict[str, Any]:
    for (name, pool), peak in list(_cleared.get(index, {}).items()):
        if stat := stats.get(name, {}).get(pool):
            stat["peak"] = max(stat["peak"], peak)
    return stats


def before_reset(index: int) -> None:
    """The user is about to reset the peaks."""
    if index in _cleared:
        _unread[index] = take_peak(index).allocated
        _cleared[index].clear()
