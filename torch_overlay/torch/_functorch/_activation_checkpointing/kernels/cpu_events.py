"""The CPU allocator has no statistics, but it reports each block to the profiler.

This uses the legacy profiler, which is local to a thread and is quick to start. It sees
only blocks that were allocated while a profiler was on.
"""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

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
    torch.autograd._disable_profiler_legacy()


def _enable() -> None:
    options = False, True, False, False, False  # profile_memory, and nothing else
    config = ProfilerConfig(ProfilerState.CPU, *options, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)


def cpu_peak_of(run: Callable[[], Any]) -> tuple[Any, int, int]:
    """What ``run`` returns, the most bytes that it added, and those that it kept."""
    _spend_the_first_warning()
    _enable()
    try:
        result = run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    if events and len(threads) > 1:
        events.sort(key=events[0].cpu_elapsed_us)
    changes = [event.cpu_memory_usage() for event in events]
    return result, max(itertools.accumulate(changes, initial=0)), sum(changes)
