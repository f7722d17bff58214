"""What several benchmarks ask of the planner. Import it after ``activate()``."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.peak_planner import PeakLimitError


def taking_turns(
    steps: Sequence[Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.process_time,
) -> list[list[float]]:
    """The seconds of each step in each round. Every round has another order.

    The default clock leaves out the wait for a busy machine's cores.
    """
    rng = random.Random(0)
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for index in rng.sample(range(len(steps)), len(steps)):
            start = clock()
            steps[index]()
            times[index].append(clock() - start)
    return times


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
