"""Write a JSON report on each partitioned graph to ``activation_memory_report_dir``.

Nothing here is imported unless that setting is on. Reports also go to
``trace_structured``, as the artifact ``activation_memory_report``.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import numbers
import os
import time
import uuid
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config, partitioners
from torch._guards import CompileContext
from torch._logging import trace_structured

from .peak_planner import PeakLimitError, start_search
from .plan_summary import op_name, PlanSummary
from .plan_utils import compiling_with_inductor


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch.fx import Graph, Node


log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SETTINGS = (
    "activation_memory_budget_solver",
    "activation_memory_budget_runtime_estimator",
    "activation_memory_peak_limit",
)
# The default solver's plans at these budgets stand beside the planner's.
_STOCK_BUDGETS = (0.0, 0.1, 0.3, 0.5, 0.7, 1.0)

_knapsacks: contextvars.ContextVar[list[dict[str, Any]]] = contextvars.ContextVar(
    "knapsacks"
)


def record_knapsack(
    memory: list[float], runtimes: list[float], max_memory: float, nodes: list[Node]
) -> None:
    _knapsacks.get([]).append(
        {
            "memory": memory,
            "runtime": list(map(_plain, runtimes)),
            "bytes": list(map(partitioners._size_of, nodes)),
            "op": list(map(op_name, nodes)),
            "max_memory": _plain(max_memory),
        }
    )


@contextlib.contextmanager
def recorded_knapsacks() -> Iterator[list[dict[str, Any]]]:
    token = _knapsacks.set([])
    try:
        yield _knapsacks.get()
    finally:
        _knapsacks.reset(token)


def _plain(value: object) -> object:
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if value is None or isinstance(value, str) else repr(value)


def _write(kind: str, body: dict[str, Any]) -> None:
    distributed = (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    rank = torch.distributed.get_rank() if distributed else 0
    graph = str(CompileContext.current_compile_id() or "unknown")
    report = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "graph": graph,
        "rank": rank,
        "created": time.time(),
        "torch": str(torch.__version__),
        **body,
    }
    text = json.dumps(report)
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "activation_memory_report", "encoding": "json"},
        payload_fn=lambda: text,
    )
    setting = config.activation_memory_report_dir
    if not setting or not isinstance(setting, (str, os.PathLike)):
        raise RuntimeError(
            f"activation_memory_report_dir must be a folder or None, got {setting!r}"
        )
    folder = os.path.expanduser(setting)
    # Compile ids and process ids repeat across runs and hosts; the last part does not.
    stem = f"graph{graph.replace('/', '.')}-rank{rank}-{uuid.uuid4().hex[:8]}"
    path = os.path.join(folder, stem)
    try:
        os.makedirs(folder, exist_ok=True)
        with open(path + ".tmp", "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(path + ".tmp", path + ".json")
    except OSError as error:
        with contextlib.suppress(OSError):
            os.remove(path + ".tmp")
        raise RuntimeError(
            f"Cannot write to activation_memory_report_dir {folder!r}: {error}"
        ) from error


def report_inference_graph() -> None:
    _write("inference", {})


def _solver_outcome(budget: float, solved: bool, is_default: bool) -> dict[str, Any]:
    solver = _plain(config.activation_memory_budget_solver)
    if config.activation_memory_peak_limit is not None:
        if is_default:
            return {"ran": None, "reason": "the default plan fits the limit"}
        return {"ran": "peak", "reason": None}
    if solved or (solver == "peak" and budget < 1):
        return {"ran": solver, "reason": None}
    if budget == 1:
        reason = "a budget of 1 asks for the default plan"
    elif budget == 0:
        reason = "a budget of 0 saves only the inputs and what must be saved"
    elif is_default:
        reason = "the default plan saves no more than the inputs, or nothing to give up"
    else:
        reason = "the min-cut met the budget, or left the knapsack nothing to give up"
    return {"ran": None, "reason": reason}


def _stock_plans(
    joint_graph: Graph, node_info: partitioners.NodeInfo, summary: PlanSummary
) -> list[dict[str, Any]]:
    rows = []
    with config.patch(
        activation_memory_budget_solver="dp", visualize_memory_budget_pareto=False
    ):
        for budget in _STOCK_BUDGETS:
            try:
                plan = partitioners.choose_saved_values_set(
                    joint_graph, node_info, budget
                )
            except Exception:
                # A plan that nobody asked for must not fail the user's compile.
                log.warning("The report leaves out budget %s", budget, exc_info=True)
            else:
                rows.append(
                    {"budget": budget, **summary.totals(summary.graph.buffers(plan))}
                )
    return rows


def _describe(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    num_fwd_outputs: int,
    memory_budget: float,
    plan: list[Node] | None,
    solved: list[dict[str, Any]],
) -> dict[str, Any]:
    default = partitioners.choose_saved_values_set(joint_graph, node_info, 1)
    search = start_search(joint_graph, node_info, num_fwd_outputs, default)
    summary = PlanSummary(search, node_info)
    saved = search.frontier()[0].saved if plan is None else search.graph.buffers(plan)
    with recorded_knapsacks() as swept:
        stock = _stock_plans(joint_graph, node_info, summary)
    knapsack = None
    if solved or swept:
        # The items are the same at every budget; the capacity is this run's alone.
        items = solved[-1] if solved else {**swept[0], "max_memory": None}
        knapsack = {"name": "report", "origin": f"torch {torch.__version__}", **items}
    return {
        "inductor": compiling_with_inductor(),
        "settings": {
            "activation_memory_budget": _plain(memory_budget),
            **{name: _plain(getattr(config, name)) for name in _SETTINGS},
        },
        "solver": _solver_outcome(memory_budget, bool(solved), plan == default),
        "forward_flops": summary.forward_flops,
        "plan": summary.totals(saved),
        "default_plan": summary.totals(search.default.saved),
        "tensors": summary.tensors(saved),
        "at_peak": summary.at_peak(saved),
        "timeline": summary.timeline(saved),
        "default_timeline": summary.timeline(search.default.saved),
        "limits": summary.limits(),
        "frontier": summary.frontier(),
        "stock": stock,
        "knapsack": knapsack,
    }


def choose_and_report(
    choose: Callable[..., list[Node]],
    num_fwd_outputs: int,
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    memory_budget: float,
) -> list[Node]:
    """Call ``choose`` and report on its plan, or on the lowest one if none fits."""
    graph = joint_graph, node_info, num_fwd_outputs, memory_budget
    try:
        with recorded_knapsacks() as solved:
            plan = choose(joint_graph, node_info, memory_budget=memory_budget)
    except PeakLimitError as error:
        _write("training", {**_describe(*graph, None, []), "error": str(error)})
        raise
    _write("training", {**_describe(*graph, plan, solved), "error": None})
    if config.activation_memory_exit_after_report:
        raise SystemExit(0)
    return plan
