"""Check the memory budget settings before any of them is needed.

Most plans are made before a solver or an estimator runs, so a misspelt name would
otherwise pass unnoticed until the day that the budget is lowered.
"""

import difflib
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config, partitioners


_HIRSCHBERG = "dp_knapsack_sliding_hirschberg"
SOLVERS = (
    "exact",
    "peak",
    "dp",
    "dynamic_memory_budget_dp",
    "greedy",
    "ilp",
    *([_HIRSCHBERG] if hasattr(partitioners, _HIRSCHBERG) else []),
)
_ESTIMATORS = ("flops", "profile", "testing")
# A PyTorch without these classes takes any callable solver, and no custom estimator.
_CUSTOM_SOLVER: Any = getattr(partitioners, "CustomKnapsackSolver", Callable)
_CUSTOM_ESTIMATOR = getattr(partitioners, "CustomRuntimeEstimator", None)


def _check_name(
    setting: str, value: object, valid: Sequence[str], custom: type | None
) -> None:
    if (custom is not None and isinstance(value, custom)) or value in valid:
        return
    close = difflib.get_close_matches(str(value).lower(), valid, n=1, cutoff=0.5)
    raise RuntimeError(
        f"torch._functorch.config.{setting} must be one of "
        f"{', '.join(map(repr, sorted(valid)))}"
        f"{f' or a {custom.__name__}' if custom else ''}, got {value!r}."
        + (f" Did you mean {close[0]!r}?" if close else "")
    )


def _check_budget(budget: object) -> None:
    if isinstance(budget, numbers.Real) and 0 <= float(budget) <= 1:
        return
    message = (
        "torch._functorch.config.activation_memory_budget must be a number from 0 "
        f"(save the least) to 1 (the default plan), got {budget!r}."
    )
    looks_like_size = (
        budget.strip()[-1:].isalpha()
        if isinstance(budget, str)
        else isinstance(budget, numbers.Real) and float(budget) > 1
    )
    if looks_like_size:
        message += " It is a fraction, such as 0.5, not a size or a percentage."
        if hasattr(config, "activation_memory_peak_limit"):
            message += " For a limit in bytes, set activation_memory_peak_limit."
    raise RuntimeError(message)


def check_settings(joint_graph: torch.fx.Graph, budget: float) -> None:
    """Raise a RuntimeError that names the first setting which cannot take effect."""
    solver = config.activation_memory_budget_solver
    estimator = config.activation_memory_budget_runtime_estimator
    _check_budget(budget)
    _check_name("activation_memory_budget_solver", solver, SOLVERS, _CUSTOM_SOLVER)
    _check_name(
        "activation_memory_budget_runtime_estimator",
        estimator,
        _ESTIMATORS,
        _CUSTOM_ESTIMATOR,
    )
    # A GPU model may have a small CPU graph too, for which no estimate is needed.
    if budget == 1 and torch.accelerator.is_available():
        return
    if estimator == "profile" and all(
        value.device.type == "cpu"
        for node in joint_graph.nodes
        if isinstance(value := node.meta.get("val"), torch.Tensor)
    ):
        raise RuntimeError(
            "torch._functorch.config.activation_memory_budget_runtime_estimator = "
            "'profile' times ops on a GPU, but this graph runs on the CPU. Use 'flops'."
        )
