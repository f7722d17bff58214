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
    if not joint.inductor:  # which inlines them
        _copy_factories(joint)
        _delay_new_zeros(joint)


def _copy_factories(joint: PlanningGraph) -> None:
    graph, info = joint.graph, joint.node_info
    for node in list(graph.nodes):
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


def _delay_new_zeros(joint: PlanningGraph) -> None:
    """Move each ``new_zeros`` to just before its first reader.

    The op takes a tensor for its type, so it moves only if that tensor lives on anyway.
    """
    graph = joint.graph
    for node in graph.find_nodes(op="call_function", target=aten.new_zeros.default):
        if node.users and node in joint.node_info.required_bw_nodes:
            reader = min(node.users)
            if reader.op != "output" and max(node.all_input_nodes[0].users) >= reader:
                reader.prepend(node)
