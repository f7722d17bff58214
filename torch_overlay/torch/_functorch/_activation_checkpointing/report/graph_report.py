"""The report on one graph: the plan that will run, and the alternatives to it."""

import logging
import numbers
from os import PathLike
from typing import Any

import torch
from torch._functorch import config

from ..graphs.names import op_name
from ..graphs.partitioner import size_of
from ..graphs.planning_graph import PlanningGraph
from ..peak.decision import decide_by_budget, Decision, Knapsack
from ..peak.planner import PeakPlanner
from ..peak.refusal import input_shapes, returned_bytes_note
from ..peak.space import PlanSpace
from ..warn import logging_failure
from .files import write_report
from .summary import limit_rows, PlanSummary


log = logging.getLogger(__name__)

# The report compares the planner with the default solver at these budgets.
_STOCK_BUDGETS = (0.0, 0.1, 0.3, 0.5, 0.7, 1.0)


def _plain(value: object) -> object:
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if value is None or isinstance(value, str) else repr(value)


def knapsack_fields(knapsack: Knapsack) -> dict[str, Any]:
    return {
        "name": "report",
        "origin": f"torch {torch.__version__}",
        "memory": knapsack.memory,
        "runtime": list(map(_plain, knapsack.runtimes)),
        "bytes": list(map(size_of, knapsack.nodes)),
        "op": list(map(op_name, knapsack.nodes)),
        "max_memory": _plain(knapsack.max_memory),
    }


def _stock_plans(joint: PlanningGraph) -> dict[float, Decision]:
    plans = {}
    with config.patch(
        activation_memory_budget_solver="dp", visualize_memory_budget_pareto=False
    ):
        for budget in _STOCK_BUDGETS:
            try:
                plans[budget] = decide_by_budget(joint, budget)
            except Exception:
                log.warning("The report leaves out budget %s", budget, exc_info=True)
    return plans


def survey(space: PlanSpace) -> dict[str, Any]:
    """The fields that do not depend on the chosen plan."""
    default, stock = PlanSummary(space, space.default), _stock_plans(space.joint)
    # The items are the same at every budget. ``describe`` adds the run's own capacity.
    posed = next((plan.knapsack for plan in stock.values() if plan.knapsack), None)
    return {
        "inductor": space.joint.inductor,
        "input_shapes": input_shapes(space.model),
        "forward_flops": space.forward_flops,
        "default_plan": default.totals(),
        "default_timeline": default.timeline(),
        "limits": limit_rows(space),
        "frontier": [PlanSummary(space, o).totals() for o in space.frontier()],
        "stock": [
            {"budget": budget, **PlanSummary(space, space.plan_of(p)).totals()}
            for budget, p in stock.items()
        ],
        "knapsack": posed and {**knapsack_fields(posed), "max_memory": None},
    }


def describe(space: PlanSpace, decision: Decision) -> dict[str, Any]:
    """The fields that describe the chosen plan, after its repairs."""
    summary = PlanSummary(space, space.plan_of(decision))
    settings, model = space.joint.settings, summary.model
    totals = summary.totals()
    fields = {
        "settings": {
            "activation_memory_budget": _plain(settings.budget),
            "activation_memory_budget_solver": _plain(settings.solver),
            "activation_memory_budget_runtime_estimator": _plain(settings.estimator),
            "activation_memory_peak_limit": _plain(config.activation_memory_peak_limit),
        },
        "solver": {"ran": _plain(decision.solver), "reason": decision.reason},
        "error": decision.error and str(decision.error),
        "plan": {**totals, "peak_bytes": decision.peak or totals["peak_bytes"]},
        "tensors": summary.tensors(decision.repairs),
        "step_graph": decision.step_graph,
        "sliced": model.joint.sliced,
        "at_peak": summary.at_peak(),
        "timeline": summary.timeline(),
        "note": returned_bytes_note(model, totals["peak_bytes"]),
    }
    if decision.knapsack is not None:
        fields["knapsack"] = knapsack_fields(decision.knapsack)
    return fields


class GraphReport:
    """``survey`` before the plan's repairs edit the graph, and ``write`` after them.

    An exception in either is logged, and does not fail the compile.
    """

    def __init__(self) -> None:
        folder = self._folder = config.activation_memory_report_dir
        if not (folder is None or (folder and isinstance(folder, (str, PathLike)))):
            raise RuntimeError(
                f"activation_memory_report_dir must be a folder or None, got {folder!r}"
            )
        self._fields: dict[str, Any] = {}

    def survey(self, planner: PeakPlanner) -> None:
        if self._folder is not None:
            with logging_failure():
                self._space = planner.space
                self._fields = survey(self._space)

    def write(self, decision: Decision) -> None:
        if not self._fields:
            return
        with logging_failure():
            fields = {**self._fields, **describe(self._space, decision)}
            write_report(self._folder, "training", fields)
        if config.activation_memory_exit_after_report and decision.error is None:
            raise SystemExit(0)
