"""Check the graphs that have no backward, such as an evaluation's, against the limit.

They have no plan to choose, and may come long after the step was measured.
"""

from __future__ import annotations

import functools
import logging
import math
from typing import Any, TYPE_CHECKING

from ..call_checks import is_being_traced
from ..peak_limit import format_peak_limit
from .graphs import sizes_at


if TYPE_CHECKING:
    from collections.abc import Callable

    from .controller import Controller
    from .graphs import SizePlaces, SizeValues


log = logging.getLogger(__name__)


def watching_inference(
    compiled: Callable[..., Any],
    places: SizePlaces,
    current: Callable[[], Controller | None],
) -> Callable[..., Any]:
    """Measure the first call, and any that is so much larger that it might not fit."""
    measured: SizeValues = {}
    # How many times larger than that call one can be.
    safe_growth = 0.0

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        nonlocal measured, safe_growth
        controller = current()
        if controller is None or controller.limit is None or is_being_traced():
            return compiled(*args)
        sizes, meter = sizes_at(places, args), controller.meter
        growth = math.prod(max(sizes[s] / max(measured[s], 1), 1) for s in measured)
        if growth <= safe_growth or controller.is_measuring() or not meter.start(args):
            return compiled(*args)
        try:
            meter.mark(0)
            results = compiled(*args)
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
