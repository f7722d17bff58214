"""What this package takes from ``partitioners.py``, in one place."""

from torch._functorch import partitioners
from torch.fx import Graph, Node


NodeInfo = partitioners.NodeInfo
is_primal = partitioners._is_primal
is_tangent = partitioners._is_tangent
must_be_in_backward = partitioners._must_be_in_backward
must_be_in_forward = partitioners._must_be_in_forward
must_recompute = partitioners.must_recompute
size_of = partitioners._size_of


def choose_saved(graph: Graph, node_info: NodeInfo, budget: float) -> list[Node]:
    """The partitioner's own plan: min-cuts, and a knapsack if they miss the budget."""
    return partitioners.choose_saved_values_set(graph, node_info, memory_budget=budget)
