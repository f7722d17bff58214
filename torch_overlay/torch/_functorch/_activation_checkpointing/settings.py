"""The settings that shape one graph's plan, read from the config once."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

from torch._functorch import config

from .peak_limit import parse_peak_limit


SOLVERS = (
    "dp",
    "dp_knapsack_sliding_hirschberg",
    "dynamic_memory_budget_dp",
    "exact",
    "greedy",
    "ilp",
    "peak",
)


def _checked_report_dir(value: Any) -> Any:
    if value is None or (value and isinstance(value, (str, PathLike))):
        return value
    raise RuntimeError(
        f"activation_memory_report_dir must be a folder or None, got {value!r}"
    )


@dataclass(frozen=True)
class Settings:
    # The config's budget, unless the graph is annotated with one of its own.
    budget: float
    solver: Any
    estimator: Any
    peak_limit: int | None
    slicing: bool
    has_step_limit: bool
    report_dir: Any
    exit_after_report: bool

    @classmethod
    def read(cls, budget: float = 1.0) -> Settings:
        return cls(
            budget=budget,
            solver=config.activation_memory_budget_solver,
            estimator=config.activation_memory_budget_runtime_estimator,
            peak_limit=parse_peak_limit(config.activation_memory_peak_limit),
            slicing=config.activation_memory_slicing,
            has_step_limit=config.step_memory_limit is not None,
            report_dir=_checked_report_dir(config.activation_memory_report_dir),
            exit_after_report=config.activation_memory_exit_after_report,
        )

    @property
    def has_limit_on_peak(self) -> bool:
        if self.has_step_limit:
            return True
        return self.peak_limit is not None

    @property
    def plans_for_peak(self) -> bool:
        """Whether the peak planner chooses the plan, in place of a knapsack."""
        return self.solver == "peak" or self.has_limit_on_peak

    @property
    def keeps_default_plan(self) -> bool:
        """Whether nothing asks for less memory than the partitioner's own plan."""
        if self.has_limit_on_peak:
            return False
        return self.budget == 1
