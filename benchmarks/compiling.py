"""What several benchmarks ask of the planner. Import it after ``activate()``."""

from collections.abc import Callable

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.peak_planner import PeakLimitError


def lowest_limit(forward: Callable[[], object]) -> int:
    """The limit that a user is offered, after asking for far too little."""
    try:
        with config.patch(activation_memory_peak_limit="1KiB"):
            forward()
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if isinstance(error.inner_exception, PeakLimitError):
            return error.inner_exception.lowest
        raise
    finally:
        torch._dynamo.reset()
    raise RuntimeError("a limit of 1KiB was not refused")
