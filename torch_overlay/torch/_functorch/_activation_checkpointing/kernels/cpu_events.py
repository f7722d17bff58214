"""The CPU allocator has no statistics, but it reports each block to the profiler.

This uses the legacy profiler, which is local to a thread and is quick to start. It sees
only blocks that were allocated while a profiler was on.
"""

import torch
from torch._C._profiler import _ExperimentalConfig, ProfilerConfig, ProfilerState


def start_recording() -> None:
    options = False, True, False, False, False  # profile_memory, and nothing else
    config = ProfilerConfig(ProfilerState.CPU, *options, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)


def stop_recording() -> list[int | str]:
    """The events in order: a block's bytes (negative if freed), or a range's name."""
    threads = torch.autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() != "pop"]
    if len(threads) > 1:
        events.sort(key=events[0].cpu_elapsed_us)
    return [
        event.cpu_memory_usage() if event.kind() == "memory_alloc" else event.name()
        for event in events
    ]
