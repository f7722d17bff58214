"""The report on a whole step: what fills the device, and what other sizes cost."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._functorch import config

from ..peak_limit import format_peak_limit, parse_peak_limit
from ..step.census import take_census
from .files import logging_failure, write_report


if TYPE_CHECKING:
    from ..step.controller import Controller
    from ..step.planning import StepPlans
    from ..step.sharing import Sharing


_SIZE_ROWS = 6


def _totals(plans: StepPlans, sharing: Sharing, fastest: float) -> dict[str, Any]:
    return {
        "peak_bytes": sharing.peak(),
        "share_redone": plans.share_redone(sharing),
        "moved_bytes": plans.moved(),
        "slowdown": plans.time(sharing) / (fastest or 1) - 1,
    }


def _describe(
    controller: Controller, plans: StepPlans, sharing: Sharing
) -> dict[str, Any]:
    unlimited = plans.offloading_for(2**62).under(2**62)
    fastest, usable = plans.time(unlimited), 1 - controller.reserve
    low = max(plans.offloading_for(0).lowest().peak(), controller.floor)
    high = max(unlimited.peak(), low)
    # The cost falls steeply at first, so the rows are closer together there.
    shares = ((row / (_SIZE_ROWS - 1)) ** 2 for row in range(_SIZE_ROWS))
    peaks = (low + share * (high - low) for share in shares)
    sizes = []
    for text in dict.fromkeys(format_peak_limit(int(p / usable) + 1) for p in peaks):
        limit = parse_peak_limit(text) or 0
        fitted = plans.offloading_for(int(limit * usable))
        totals = _totals(fitted, fitted.under(int(limit * usable)), fastest)
        sizes.append({"limit": text, "limit_bytes": limit, **totals})
    timeline = controller.timelines[-1]
    graphs: list[Any] = list(sharing.chosen)
    return {
        "device": str(controller.device),
        "limit_bytes": controller.limit,
        "reserve": controller.reserve,
        "steps": controller.steps,
        "measured_peak_bytes": timeline.peak,
        "plan": _totals(plans, sharing, fastest),
        "breakdown": plans.breakdown(
            sharing, take_census(controller.device.type)
        )._asdict(),
        "graphs": [
            {
                "graph": graph.name,
                "input_shapes": graph.input_shapes,
                "calls": plans.calls[graph],
                "held_bytes": sharing.chosen[graph].footprint.held,
                "peak_bytes": sharing.chosen[graph].footprint.peak(),
            }
            for graph in graphs
        ],
        "sizes": sizes,
        "timeline": timeline.curve,
    }


def write_step_report(
    controller: Controller, plans: StepPlans, sharing: Sharing
) -> None:
    if (folder := config.activation_memory_report_dir) is not None:
        with logging_failure():
            write_report(folder, "step", _describe(controller, plans, sharing))
