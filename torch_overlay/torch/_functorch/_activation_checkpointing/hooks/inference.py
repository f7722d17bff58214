"""Check the graphs that have no backward, such as an evaluation's, against the limit.

They have no plan to choose, and may come long after the step was measured.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..peak_limit import format_peak_limit
from ..step.boundary import in_backward
from ..step.controller import Controller
from ..step.graphs import SizeValues
from .calls import BoxedFunction, is_being_traced


log = logging.getLogger(__name__)

SizeReader = Callable[[Sequence[Any]], SizeValues]


def size_reader(fake_args: Sequence[object]) -> SizeReader:
    """A function from a call's arguments to the values of its graph's symbols."""
    # For each symbol, an argument that holds it, and the dimension if that is a tensor.
    places: dict[sympy.Symbol, tuple[int, int | None]] = {}
    for index, arg in enumerate(fake_args):
        sizes = enumerate(arg.shape) if isinstance(arg, torch.Tensor) else [(None, arg)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt):
                places.setdefault(size.node.expr, (index, dim))
    return lambda args: {
        symbol: args[index] if dim is None else args[index].size(dim)
        for symbol, (index, dim) in places.items()
    }


def watching_inference(
    compiled: BoxedFunction,
    read_sizes: SizeReader,
    current: Callable[[], Controller | None],
) -> BoxedFunction:
    """Measure the first call, and any that is so much larger that it might not fit."""
    measured: SizeValues = {}
    # How many times larger than that call one can be.
    safe_growth = 0.0

    @functools.wraps(compiled)
    def run(args: list[Any]) -> Sequence[Any]:
        nonlocal measured, safe_growth
        controller = current()
        if controller is None or controller.limit is None or is_being_traced():
            return compiled(args)
        sizes, meter = read_sizes(args), controller.meter
        growth = math.prod(max(sizes[s] / max(measured[s], 1), 1) for s in measured)
        is_busy = controller.is_measuring() or in_backward()
        if growth <= safe_growth or is_busy or not meter.start(args):
            return compiled(args)
        try:
            meter.mark(0)
            results = compiled(args)
            meter.mark(1)
        finally:
            readings = meter.stop()
        if readings:
            level, peak = readings[0].level, readings[1].peak
            # Attention's memory can grow as the square of the length.
            room = max(controller.limit - level, 0) / max(peak - level, 1)
            measured, safe_growth = sizes, math.sqrt(room)
            if peak > controller.limit:
                safe_growth = math.inf
                log.warning(
                    "A compiled call with no backward peaked at %s, over the "
                    "step_memory_limit of %s. Such a call is not planned or sliced, so "
                    "evaluate in smaller batches.",
                    *map(format_peak_limit, (peak, controller.limit)),
                )
        return results

    return run
