"""A *variant* is a copy of a graph that computes the same values in less memory."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch.fx import Node

from ..graphs.planning_graph import PlanningGraph
from ..graphs.sizes import Sizes


class Variant(Protocol):
    def repeated_ops(self) -> list[Node]:
        """The ops that it runs twice, whatever is saved.

        They bound its time from below, so a variant that cannot win is never built.
        """

    def build(self) -> PlanningGraph:
        """A rewritten copy of the graph. The original is not touched."""


# Finds a graph's variants, from the fastest to the one that takes the least memory.
Rewrite = Callable[[PlanningGraph, Sizes], Sequence[Variant]]
