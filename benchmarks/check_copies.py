"""The checks of ``check_cuda``, which activates the patches, on copies to the host."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config

from .devices.isolated import Device


TIMED_STEPS = 5


def copies(
    width: int, rows: int, share: float, device: Device, backend: str
) -> tuple[str, bool]:
    """Weights to the bit, the peak, and the time of a step.

    The sizes are for a card. ``share`` is that of eager mode's peak which the limit is.
    """
    width, rows = (width, rows) if device.name == "cuda" else (width // 16, rows // 16)

    def build(compiles: bool) -> tuple[Callable[[], None], Callable[[], list[Any]]]:
        torch.manual_seed(0)
        layers = [torch.nn.Linear(width, width, device=device.name) for _ in range(24)]
        parameters = [p for layer in layers for p in layer.parameters()]
        optimizer = torch.optim.AdamW(parameters)
        block = torch.compile(
            lambda layer, x: layer(x).sin(), backend=backend, disable=not compiles
        )

        def step() -> None:
            x = torch.randn(rows, width, device=device.name, requires_grad=True)
            functools.reduce(lambda x, m: block(m, x), layers, x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step, lambda: [p.detach().cpu() for p in parameters]

    def timed() -> float:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            step()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) / TIMED_STEPS

    step, weights = build(False)
    free = timed()
    want, limit = weights(), int(share * device.take_peak())
    config.step_memory_limit = limit  # type: ignore[attr-defined]
    del step, weights
    gc.collect()
    device.resize(limit)
    step, weights = build(True)
    device.take_peak()
    timed()
    is_same = all(map(torch.equal, weights(), want))
    slowdown, peak = timed() / free, device.take_peak() / limit
    bits = "the same bits" if is_same else "other bits"
    return (
        f"{bits}, peak {peak:.2f} of the limit, {slowdown:.1f} times as slow",
        is_same and peak <= 1,
    )
