"""What several benchmarks ask of the planner. Import it after ``activate()``."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.peak_planner import PeakLimitError


def paired_ratio(
    ours: Callable[[], object], theirs: Callable[[], object], pairs: int
) -> tuple[float, float, float]:
    """Our time over theirs: the median and the quartiles, of runs that take turns."""

    def seconds(step: Callable[[], object]) -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    ratios = []
    for pair in range(pairs):
        first, second = (ours, theirs) if pair % 2 else (theirs, ours)
        times = {first: seconds(first), second: seconds(second)}
        ratios.append(times[ours] / times[theirs])
    low, median, high = statistics.quantiles(ratios)
    return median, low, high


def ratio_text(ratio: tuple[float, float, float]) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*ratio)


def compiled_step(
    model: torch.nn.Module,
    loss: Callable[[], Any],
    backend: str | None,
    **settings: Any,
) -> Callable[[], None]:
    """A forward and a backward that have run once. It keeps its plan beside others."""
    # Dynamo caches by code object, so each step gets one of its own.
    scope = {"loss": loss}
    exec("def forward(): return loss()", scope)
    forward = (
        torch.compile(scope["forward"], backend=backend, fullgraph=True)
        if backend
        else loss
    )

    def step() -> None:
        forward().backward()
        model.zero_grad()

    with config.patch(enable_autograd_cache=False, **settings):
        step()
    return step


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
