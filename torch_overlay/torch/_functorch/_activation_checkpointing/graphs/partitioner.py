"""What this package takes from ``partitioners.py``. No other module imports it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._functorch import partitioners
from torch.fx import Node


NodeInfo = partitioners.NodeInfo
# A tree without these base classes takes any callable solver, and no estimator.
CUSTOM_SOLVER: Any = getattr(partitioners, "CustomKnapsackSolver", Callable)
CUSTOM_ESTIMATOR: Any = getattr(partitioners, "CustomRuntimeEstimator", None)

aten_target = partitioners.get_aten_target
default_op_types = partitioners.get_default_op_list
is_primal = partitioners._is_primal
is_tangent = partitioners._is_tangent
must_be_in_backward = partitioners._must_be_in_backward
must_be_in_forward = partitioners._must_be_in_forward
must_recompute = partitioners.must_recompute
size_of = partitioners._size_of


def configured_runtime(node: Node) -> float:
    """What ``activation_memory_budget_runtime_estimator`` says of ``node``."""
    return partitioners.estimate_runtime(node)


def concrete_value(node: Node) -> Tensor:
    """The node's fake tensor, with size hints in place of symbols; adds no guard."""
    value = node.meta["val"]
    if value._has_symbolic_sizes_strides:
        return partitioners._remove_symbols_without_guarding(value, 4096)
    return value
