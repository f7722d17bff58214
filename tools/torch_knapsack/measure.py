"""Measure the real peak of a training step."""

import gc
import itertools
from collections.abc import Callable

import torch
from torch.profiler import profile, ProfilerActivity


def peak_bytes(step: Callable[[], object], device: str = "cpu") -> int:
    """The most tensor memory that ``step`` holds at once, beyond what it starts with.

    On CUDA this is the allocator's peak, and on the CPU the highest running sum of the
    profiler's memory events. Run the step once first, so that compiling is left out.
    """
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    changes = [event for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
