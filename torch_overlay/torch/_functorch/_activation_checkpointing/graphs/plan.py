"""A chosen plan, with the account of how it came about."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from torch.fx import Node


class Knapsack(NamedTuple):
    """What ``choose_saved_values_set`` gave its solver."""

    memory: list[float]
    runtimes: list[float]
    max_memory: float
    nodes: list[Node]


@dataclass
class Plan:
    saved: list[Node]
    # The solver that chose it; or None, and the reason why none ran.
    solver: Any = None
    reason: str | None = None
    knapsack: Knapsack | None = None
    # The rewritten graph that its nodes belong to, if it is not the original.
    joint: Any = None
    # Under the step limit, the name of the graph's first compile.
    step_graph: str | None = None
    # Its peak, if that was checked against a limit.
    peak: int | None = None
    # Why it may not run. It is then the plan that came closest.
    error: Exception | None = None
    # The saved nodes that a repair added, each with the reason.
    repairs: dict[Node, str] = field(default_factory=dict)
