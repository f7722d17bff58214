"""The memory and the work that one call of the solver may take."""

from dataclasses import dataclass


class WorkLimitError(RuntimeError):
    """The solver has done all the work that it was allowed."""


@dataclass
class Limits:
    """``memory`` is in bytes, and ``work`` in updates of a DP cell (about 1 ns each).

    A limit on time instead would give a different answer on a busier machine.
    """

    memory: int
    work: float

    def reserve(self, needed: int) -> None:
        if needed > self.memory:
            raise MemoryError(
                "this knapsack needs more working memory than "
                f"memory_limit={self.memory} bytes; raise memory_limit, or round the "
                "weights to a coarser unit"
            )

    def spend(self, cells: int) -> None:
        self.work -= cells
        if self.work < 0:
            raise WorkLimitError("this knapsack needs more work than work_limit allows")
