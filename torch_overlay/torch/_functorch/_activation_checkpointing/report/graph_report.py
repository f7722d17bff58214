"""The report on one graph: the plan that will run, and the plans beside it."""

from __future__ import annotations

import logging
import numbers
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config

from ..graphs.partitioner import size_of
from .files import write_report
from .summary import op_name, PlanSummary


if TYPE_CHECKING:
    from ..graphs.plan import Knapsack, Plan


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


class GraphReport:
    """``survey`` before the plan's repairs edit the graph, and ``write`` after them."""

    def __init__(self, peak_planner: Any) -> None:
        self._planner, self._joint = peak_planner, peak_planner.joint
        self._settings = self._joint.settings

    def _stock_plans(self) -> dict[float, Plan]:
        plans = {}
        with config.patch(
            activation_memory_budget_solver="dp", visualize_memory_budget_pareto=False
        ):
            for budget in _STOCK_BUDGETS:
                try:
                    plans[budget] = self._joint.plan_at(budget)
                except Exception:
                    # A plan that nobody asked for must not fail the user's compile.
                    log.warning(
                        "The report leaves out budget %s", budget, exc_info=True
                    )
        return plans

    def survey(self) -> None:
        if self._settings.report_dir is None:
            return
        summary = self._summary = PlanSummary(self._planner.model, self._planner.search)
        default, stock = summary.search.default.saved, self._stock_plans()
        # The items are the same at every budget; the capacity is the chosen plan's
        # alone.
        posed = next((p.knapsack for p in stock.values() if p.knapsack), None)
        self._fields = {
            "forward_flops": summary.forward_flops,
            "default_plan": summary.totals(default),
            "default_timeline": summary.timeline(default),
            "limits": summary.limits(),
            "frontier": summary.frontier(),
            "stock": [
                {"budget": budget, **summary.totals(summary.model.buffers(plan.saved))}
                for budget, plan in stock.items()
            ],
            "knapsack": posed and {**knapsack_fields(posed), "max_memory": None},
        }

    def write(self, plan: Plan) -> None:
        settings = self._settings
        if settings.report_dir is None:
            return
        summary = self._summary
        saved = summary.model.buffers(plan.saved)
        if plan.knapsack is not None:
            self._fields["knapsack"] = knapsack_fields(plan.knapsack)
        report = {
            "inductor": self._joint.inductor,
            "settings": {
                "activation_memory_budget": _plain(settings.budget),
                "activation_memory_budget_solver": _plain(settings.solver),
                "activation_memory_budget_runtime_estimator": _plain(
                    settings.estimator
                ),
                "activation_memory_peak_limit": _plain(
                    config.activation_memory_peak_limit
                ),
            },
            "solver": {"ran": _plain(plan.solver), "reason": plan.reason},
            "error": plan.error and str(plan.error),
            "plan": summary.totals(saved),
            "tensors": summary.tensors(saved, plan.repairs),
            "at_peak": summary.at_peak(saved),
            "timeline": summary.timeline(saved),
            **self._fields,
        }
        write_report(settings.report_dir, "training", report)
        if settings.exit_after_report and plan.error is None:
            raise SystemExit(0)
