"""What the partitioner is told to save, and how that came about, for the report."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ..graphs.partitioner import choose_saved
from ..graphs.planning_graph import PlanningGraph
from ..peak_limit import PeakLimitError


class Knapsack(NamedTuple):
    """What ``choose_saved_values_set`` gave its solver."""

    memory: list[float]
    runtimes: list[float]
    max_memory: float
    nodes: list[Node]


@dataclass
class Decision:
    # The graph or variant that will run, and which of its nodes to save.
    joint: PlanningGraph
    saved: list[Node]
    # The solver that chose them; or None, and the reason why none ran.
    solver: object = None
    reason: str | None = None
    knapsack: Knapsack | None = None
    # The graph's name in the step's report, which its recompiles share.
    step_graph: str | None = None
    # The peak, if it was checked against a limit.
    peak: int | None = None
    # Why the graph may not run. ``saved`` is then the plan that came closest.
    error: PeakLimitError | None = None
    # The saved nodes that a constraint added, each with the reason.
    repairs: dict[Node, str] = field(default_factory=dict)


def decide_by_budget(joint: PlanningGraph, budget: float) -> Decision:
    """The partitioner's own choice at ``budget``."""
    knapsacks = joint.node_info.solved_knapsacks
    knapsacks.clear()
    saved = choose_saved(joint.graph, joint.node_info, budget)
    if knapsacks:
        knapsack = Knapsack(*knapsacks[-1])
        return Decision(joint, saved, joint.settings.solver, knapsack=knapsack)
    if budget == 1:
        reason = "a budget of 1 asks for the default plan"
    elif budget == 0:
        reason = "a budget of 0 saves only the inputs and what must be saved"
    elif saved in joint.node_info.default_cuts.values():
        reason = "the default plan saves no more than the inputs, or nothing to give up"
    else:
        reason = "the min-cut met the budget, or left the knapsack nothing to give up"
    return Decision(joint, saved, reason=reason)
