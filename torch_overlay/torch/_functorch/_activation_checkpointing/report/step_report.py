"""The report on a whole step: what fills the device, and what other sizes cost."""

from typing import Any

from torch._functorch import config

from ..memory.pager import Pager, Recomputed
from ..memory.pages import Kind
from ..peak_limit import format_peak_limit, parse_peak_limit
from ..plan.choosing import plan_step
from ..plan.planning import as_running, StepPlan
from ..units.compiled.controller import Controller
from ..warn import logging_failure
from .files import write_report


_SIZE_ROWS = 6
_LARGEST = 8


def _breakdown(pager: Pager) -> dict[str, int]:
    """At the highest demand. Gradients are taken to be at most the parameters' size."""
    demand, kinds = pager.peak
    gradients = min(kinds[Kind.BACKWARD], kinds[Kind.PARAMETERS])
    parts = {
        "parameters": kinds[Kind.PARAMETERS],
        "gradients": gradients,
        "optimizer_state": kinds[Kind.OPTIMIZER_STATE],
        "other_tensors": 0,
        "activations": kinds[Kind.ACTIVATIONS] + kinds[Kind.BACKWARD] - gradients,
    }
    return parts | {"other_tensors": max(demand - sum(parts.values()), 0)}


def _totals(
    peak: int, moved: int, redone: float, ways: dict[str, tuple[int, float]]
) -> dict[str, Any]:
    """``ways`` has what each way of freeing memory frees, and its slowdown."""
    return {
        "peak_bytes": peak - moved,
        "share_redone": redone,
        "moved_bytes": moved,
        "parked_bytes": 0,
        "slowdown": ways.get("recomputing", (0, 0))[1],
        "ways": [
            {"way": way, "freed_bytes": size, "slowdown": slowdown}
            for way, (size, slowdown) in ways.items()
        ],
    }


def _of_compiled_graphs(controller: Controller) -> dict[str, Any]:
    plans, limit = controller.plans, controller.pager.limit
    evidence = plans.evidence()
    fastest, price = plan_step(evidence, 2**62), evidence.seconds_per_byte
    seconds, plan = (
        fastest.time() or 1,
        plans.current or as_running(evidence, limit.target),
    )

    def totals(plan: StepPlan) -> dict[str, Any]:
        moved = plan.moved() if plan.target and controller.pager.policy.may_move else 0
        freed = fastest.sharing().peak_with_calls() - plan.sharing().peak_with_calls()
        ways = {
            "recomputing": (max(freed, 0), max(plan.time() / seconds - 1, 0)),
            "optimizer_in_pieces": (plan.freed_by_pieces(), 0.0),
            "paging": (
                moved,
                moved and max(plan.paging_time(price), moved * price) / seconds,
            ),
        }
        return _totals(plan.peak(), moved, plan.share_redone(evidence.frontiers), ways)

    low = plan_step(evidence, 0).peak()
    high = max(fastest.peak(), low)
    # The cost falls steeply at first, so the rows are closer together there.
    shares = ((row / (_SIZE_ROWS - 1)) ** 2 for row in range(_SIZE_ROWS))
    limits = (limit.needed_for(low + share * (high - low)) + 1 for share in shares)
    sizes = []
    for text in dict.fromkeys(map(format_peak_limit, limits)):
        other = limit._replace(size=parse_peak_limit(text) or 0)
        fitted = plan_step(evidence, other.target)
        sizes.append({"limit": text, "limit_bytes": other.size, **totals(fitted)})
    shapes = {graph.name: graph.input_shapes for graph in plans.graphs.values()}
    graphs = [
        {
            "graph": name,
            "input_shapes": shapes[name],
            "calls": plan.calls[name],
            "held_bytes": share.plan.footprint.held,
            "peak_bytes": share.plan.peak,
        }
        for name, share in plan.shares.items()
    ]
    step = plans.confirmed_by or evidence.steps[-1]
    return {
        "plan": totals(plan),
        "graphs": graphs,
        "sizes": sizes,
        "timeline": step.curve,
    }


def _of_eager_code(
    pager: Pager, slowdown: float, recomputed: Recomputed
) -> dict[str, Any]:
    demand, limit = pager.peak.demand, pager.limit
    moved = max(demand - pager.target, 0) * pager.policy.may_move
    ways = {
        "recomputing": (recomputed.freed, recomputed.slowdown - 1),
        "paging": (moved, max(slowdown - recomputed.slowdown, 0) if moved else 0),
    }
    whole, choices = demand + recomputed.freed, recomputed.choices or [(0, 0.0, 0.0)]
    # Some part of the step, such as the update, may need more than its forward.
    parts = _breakdown(pager)
    floor = parts["parameters"] + parts["gradients"] + parts["optimizer_state"]
    choices = [row for row in choices if whole - row[0] >= floor] or choices[:1]
    sizes = {}
    for row in range(_SIZE_ROWS):
        freed, share, added = choices[(len(choices) - 1) * row // (_SIZE_ROWS - 1)]
        text = format_peak_limit(limit.needed_for(whole - freed))
        totals = _totals(whole - freed, 0, share, {"recomputing": (freed, added)})
        sizes[text] = {"limit": text, "limit_bytes": parse_peak_limit(text), **totals}
    return {
        "plan": _totals(demand, moved, recomputed.share, ways),
        "sizes": list(sizes.values())[::-1],
    }


def _describe(
    pager: Pager,
    planner: object,
    steps: int,
    level: int,
    slowdown: float,
    recomputed: Recomputed,
) -> dict[str, Any]:
    body: dict[str, Any] = {"graphs": [], "timeline": [(pager.peak.demand, "other")]}
    if isinstance(planner, Controller) and planner.has_measured(pager):
        body = _of_compiled_graphs(planner)
    # Beside taped blocks, what is compiled is usually just the loss of deferred logits.
    if "plan" not in body or len(recomputed.choices) > 1:
        body |= _of_eager_code(pager, slowdown, recomputed)
    largest = (pager.largest or pager.ledger.by_origin()).most_common(_LARGEST)
    return {
        "device": str(pager.device),
        "limit_bytes": None if pager.policy.limit is None else pager.limit.size,
        "reserve": pager.limit.reserve,
        "steps": steps,
        "measured_peak_bytes": level,
        "breakdown": _breakdown(pager),
        "largest": [
            {"kind": kind.name.lower(), "origin": origin, "bytes": size}
            for (kind, origin), size in largest
        ],
        "time_axis": pager.guide and pager.guide.trace,
        **body,
    }


def write_step_report(*facts: Any) -> None:
    if (folder := config.activation_memory_report_dir) is not None:
        with logging_failure():
            write_report(folder, "step", _describe(*facts))
