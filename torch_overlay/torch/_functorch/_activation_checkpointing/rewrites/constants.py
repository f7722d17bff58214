"""Make a constant tensor just before each op of the backward that reads it.

The partitioner merges equal ops. So the zeros that every layer's backward starts from
become one tensor, which is then held through the whole backward.
"""

import torch

from ..graphs.joint import in_forward
from ..graphs.planning_graph import PlanningGraph


aten = torch.ops.aten

_FACTORIES = (aten.full.default, aten.ones.default, aten.zeros.default)


def remake_constants(joint: PlanningGraph) -> None:
    """Inductor needs none of this, since it inlines them."""
    graph, info = joint.graph, joint.node_info
    for node in () if joint.inductor else list(graph.nodes):
        if node.target not in _FACTORIES or not node.meta["val"].dim():
            continue
        if node in info.required_bw_nodes:  # it is a gradient itself
            continue
        users = [u for u in node.users if u.op != "output" and not in_forward(u, info)]
        for user in users:
            with graph.inserting_before(user):
                copy = graph.node_copy(node)
            copy.dist_from_bw = 0  # type: ignore[attr-defined]
            info.unclaimed_nodes.add(copy)
            user.replace_input_with(node, copy)
        if users and not node.users and info.is_unclaimed(node):
            info.unclaimed_nodes.remove(node)
            graph.erase_node(node)
