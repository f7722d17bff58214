"""The settings that shape one graph's plan, as they stood when it was compiled."""

from typing import NamedTuple

from torch._functorch import config

from .peak_limit import parse_peak_limit
from .settings_checks import SOLVERS


__all__ = ["Settings", "SOLVERS"]


class Settings(NamedTuple):
    # The config's budget, unless the graph is annotated with one of its own.
    budget: float
    solver: object
    estimator: object
    peak_limit: int | None

    @classmethod
    def read(cls, budget: float = 1.0) -> "Settings":
        return cls(
            budget,
            config.activation_memory_budget_solver,
            config.activation_memory_budget_runtime_estimator,
            parse_peak_limit(config.activation_memory_peak_limit),
        )

    @property
    def plans_for_peak(self) -> bool:
        """Whether the peak planner chooses the plan, in place of a knapsack."""
        return self.solver == "peak" or self.peak_limit is not None
