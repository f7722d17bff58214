"""The report on a whole step: what fills the device, and what other sizes cost."""

from typing import Any

from torch._functorch import config

from ..peak_limit import format_peak_limit, parse_peak_limit
from ..step.choosing import plan_step
from ..step.planning import StepPlan
from ..step.plans import Plans
from ..step.prices import LinkRates
from ..step.refusal import break_down
from ..warn import logging_failure
from .files import write_report


_SIZE_ROWS = 6


def _ways(plan: StepPlan, fastest: StepPlan, link: LinkRates) -> list[dict[str, Any]]:
    """What each way of freeing memory frees in ``plan``, and what that costs."""
    unmoved = plan.sharing().peak_with_calls() + plan.moved() + plan.parked
    moving = plan.time() - plan.compute_time() + plan.loose_seconds(link)
    ways = {
        "recomputing": (
            max(fastest.sharing().peak_with_calls() - unmoved, 0),
            max(plan.compute_time() - fastest.time(), 0),
        ),
        "moving_saved_tensors": (plan.moved(), moving),
        "optimizer_in_pieces": (plan.freed_by_pieces(), 0),
        "parking_optimizer_state": (plan.parked, link.of_state(plan.parked)),
    }
    return [
        {"way": way, "freed_bytes": size, "slowdown": seconds / (fastest.time() or 1)}
        for way, (size, seconds) in ways.items()
    ]


def _describe(plans: Plans, plan: StepPlan) -> dict[str, Any]:
    evidence, usable = plans.evidence(), 1 - plans.limit.reserve
    fastest = plan_step(evidence, 2**62)

    def totals(plan: StepPlan) -> dict[str, Any]:
        return {
            "peak_bytes": plan.peak(),
            "share_redone": plan.share_redone(evidence.frontiers),
            "moved_bytes": plan.moved(),
            "parked_bytes": plan.parked,
            "slowdown": plan.compute_time() / (fastest.time() or 1) - 1,
            "ways": _ways(plan, fastest, evidence.link),
        }

    low = max(plan_step(evidence, 0).peak(), plans.floor * plans.limit.is_set)
    high = max(fastest.peak(), low)
    # The cost falls steeply at first, so the rows are closer together there.
    shares = ((row / (_SIZE_ROWS - 1)) ** 2 for row in range(_SIZE_ROWS))
    peaks = (low + share * (high - low) for share in shares)
    sizes = []
    for text in dict.fromkeys(format_peak_limit(int(p / usable) + 1) for p in peaks):
        limit = parse_peak_limit(text) or 0
        fitted = plan_step(evidence, int(limit * usable))
        sizes.append({"limit": text, "limit_bytes": limit, **totals(fitted)})
    shapes = {graph.name: graph.input_shapes for graph in plans.graphs.values()}
    step = plans.confirmed_by or evidence.steps[-1]
    return {
        "device": str(plans.observer.device),
        "limit_bytes": plans.limit.size if plans.limit.is_set else None,
        "reserve": plans.limit.reserve,
        "steps": plans.history.steps,
        "measured_peak_bytes": step.peak,
        "plan": totals(plan),
        "breakdown": break_down(evidence, plan, plans.observer)._asdict(),
        "graphs": [
            {
                "graph": name,
                "input_shapes": shapes[name],
                "calls": plan.calls[name],
                "held_bytes": share.plan.footprint.held,
                "peak_bytes": share.plan.peak,
            }
            for name, share in plan.shares.items()
        ],
        "sizes": sizes,
        "timeline": step.curve,
    }


def write_step_report(plans: Plans, plan: StepPlan) -> None:
    if (folder := config.activation_memory_report_dir) is not None:
        with logging_failure():
            write_report(folder, "step", _describe(plans, plan))
