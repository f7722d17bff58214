"""The CPU allocator has no statistics, but it reports each block to the profiler.

This uses the legacy profiler, which is local to a thread and is quick to start. It sees
only blocks that were allocated while a profiler was on.
"""

import functools
import os

import torch
from torch._C._profiler import _ExperimentalConfig, ProfilerConfig, ProfilerState
from torch.utils._mode_utils import no_dispatch


@functools.cache
def _spend_the_first_warning() -> None:
    """The allocator logs the first of each 1000 older blocks that it sees freed.

    That is harmless here, and has no switch. So one is freed with stderr closed off.
    """
    with no_dispatch(), open(os.devnull, "w") as nowhere:
        block, stderr = torch.UntypedStorage(1, device="cpu"), os.dup(2)
        _enable()
        os.dup2(nowhere.fileno(), 2)
        del block
        os.dup2(stderr, 2)
    os.close(stderr)
    stop_recording()


def start_recording() -> None:
    _spend_the_first_warning()
    _enable()


def _enable() -> None:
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
