"""What this package takes from ``partitioners.py``. No other module imports it."""

from collections.abc import Callable
from typing import Any

from torch._functorch import partitioners
from torch.fx import GraphModule, Node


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
_extract = partitioners._extract_fwd_bwd_modules
_raise_getitems = partitioners.raise_getitems


def configured_runtime(node: Node) -> float:
    """What ``activation_memory_budget_runtime_estimator`` says of ``node``."""
    return partitioners.estimate_runtime(node)


def split(
    module: GraphModule, tensors: list[Node], scalars: list[Node], num_fwd_outputs: int
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward that the partitioner would make of a plan."""
    forward, backward = _extract(
        module, tensors, scalars, num_fwd_outputs=num_fwd_outputs
    )
    if partitioners.has_recomputable_rng_ops(module):
        forward, backward = partitioners.functionalize_rng_ops(
            module, forward, backward, len(scalars)
        )
    backward = partitioners.reordering_to_mimic_autograd_engine(backward)
    return _raise_getitems(forward), _raise_getitems(backward)
