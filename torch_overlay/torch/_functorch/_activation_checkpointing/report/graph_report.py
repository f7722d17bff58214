"""The report on one graph: the plan that will run, and the plans beside it."""

from __future__ import annotations

import logging
import numbers
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config

from ..graphs.names import op_name
from ..graphs.partitioner import size_of
from ..refusal import input_shapes, returned_bytes_note
from .files import logging_failure, write_report
from .summary import limit_rows, PlanSummary


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..graphs.joint import JointGraph
    from ..graphs.plan import Knapsack, Plan
    from ..plan_space import PlanSpace
    from ..settings import Settings


log = logging.getLogger(__name__)

# The default solver's plans at these budgets stand beside the planner's.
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


def _stock_plans(joint: JointGraph) -> dict[float, Plan]:
    plans = {}
    with config.patch(
        activation_memory_budget_solver="dp", visualize_memory_budget_pareto=False
    ):
        for budget in _STOCK_BUDGETS:
            try:
                plans[budget] = joint.plan_at(budget)
            except Exception:
                log.warning("The report leaves out budget %s", budget, exc_info=True)
    return plans


def survey(space: PlanSpace) -> dict[str, Any]:
    """The fields that do not depend on the chosen plan."""
    default, stock = PlanSummary(space, space.default), _stock_plans(space.joint)
    # The items are the same at every budget; the capacity is the chosen plan's alone.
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
            {"budget": budget, **PlanSummary(space, space.option(p.saved)).totals()}
            for budget, p in stock.items()
        ],
        "knapsack": posed and {**knapsack_fields(posed), "max_memory": None},
    }


def describe(space: PlanSpace, plan: Plan) -> dict[str, Any]:
    """The fields on a finished plan, whose nodes may be those of a copy."""
    settings, model = space.joint.settings, space.model_of(plan)
    summary = PlanSummary(space, space.option(model.joint.named(plan.saved), model))
    totals = summary.totals()
    fields = {
        "settings": {
            "activation_memory_budget": _plain(settings.budget),
            "activation_memory_budget_solver": _plain(settings.solver),
            "activation_memory_budget_runtime_estimator": _plain(settings.estimator),
            "activation_memory_peak_limit": _plain(config.activation_memory_peak_limit),
        },
        "solver": {"ran": _plain(plan.solver), "reason": plan.reason},
        "error": plan.error and str(plan.error),
        "plan": {**totals, "peak_bytes": plan.peak or totals["peak_bytes"]},
        "tensors": summary.tensors({n.name: why for n, why in plan.repairs.items()}),
        "step_graph": plan.step_graph,
        "sliced": model.joint.sliced,
        "at_peak": summary.at_peak(),
        "timeline": summary.timeline(),
        "note": returned_bytes_note(model, totals["peak_bytes"]),
    }
    if plan.knapsack is not None:
        fields["knapsack"] = knapsack_fields(plan.knapsack)
    return fields


class GraphReport:
    """``survey`` before the plan's repairs edit the graph, and ``write`` after them.

    Neither fails a compile: what goes wrong in them is logged.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fields: dict[str, Any] = {}

    def survey(self, get_space: Callable[[], PlanSpace]) -> None:
        if self._settings.report_dir is not None:
            with logging_failure():
                self._space = get_space()
                self._fields = survey(self._space)

    def write(self, plan: Plan) -> None:
        if not self._fields:
            return
        with logging_failure():
            fields = {**self._fields, **describe(self._space, plan)}
            write_report(self._settings.report_dir, "training", fields)
        if self._settings.exit_after_report and plan.error is None:
            raise SystemExit(0)
