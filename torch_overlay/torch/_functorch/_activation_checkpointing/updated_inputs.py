"""Keep the backward from reading an input that the forward overwrites.

In the joint graph an input always stands for its old contents. But saving an input
saves a reference, and by the time of the backward the forward's update has landed in
that very tensor. This happens to BatchNorm statistics, moving averages and queues.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from .plan_utils import is_tensor, save_results_of, trace_backward, view_source


if TYPE_CHECKING:
    from torch.fx import Graph, Node


def _whole(descriptor: Any) -> Any:
    """The descriptor of a tensor subclass, given that of one of its parts."""
    while hasattr(descriptor, "attr"):
        descriptor = descriptor.base
    return descriptor


def updated_inputs(
    joint_graph: Graph, node_info: partitioners.NodeInfo
) -> OrderedSet[Node]:
    """The inputs that the forward writes: by ``copy_`` or in the runtime's epilogue."""
    copies = joint_graph.find_nodes(
        op="call_function", target=torch.ops.aten.copy_.default
    )
    written = [node.args[0] for node in copies if not node_info.is_required_bw(node)]
    descriptors = joint_graph.find_nodes(op="output")[0].meta.get("desc", [])
    in_epilogue = [
        descriptor.mutated_input
        for descriptor in map(_whole, pytree.tree_leaves(descriptors))
        if hasattr(descriptor, "mutated_input")
    ]
    return OrderedSet(
        node
        for node in node_info.inputs
        if is_tensor(node)
        and (node in written or _whole(node.meta.get("desc")) in in_epilogue)
    )


def _reads(user: Node, value: Node) -> bool:
    is_copy = user.target is torch.ops.aten.copy_.default
    return not (is_copy and user.args[0] is value and user.args[1] is not value)


def _snapshot(joint_graph: Graph, source: Node, users: list[Node]) -> Node:
    with joint_graph.inserting_after(joint_graph.find_nodes(op="placeholder")[-1]):
        copy = joint_graph.call_function(torch.ops.aten.clone.default, (source,))
    copy.meta["val"] = source.meta["val"].detach().clone()
    for user in users:
        user.replace_input_with(source, copy)
    return copy


def save_before_inputs_are_updated(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> list[Node]:
    """Mend a plan that reads an updated input, in place; returns what that saved.

    It saves what was computed from the input, or a copy of the input if that is
    smaller. The budget already counts the input itself as saved.
    """
    base_of = {node: node for node in updated_inputs(joint_graph, node_info)}
    if not base_of:
        return []
    for node in joint_graph.nodes:
        if (source := view_source(node)) in base_of:
            base_of[node] = base_of[source]
    before = OrderedSet(saved_values)
    reads = trace_backward(node_info, saved_values + saved_sym_nodes).reads

    def is_size(node: Node) -> bool:
        return is_sym_node(node) and not node_info.is_required_bw(node)

    for base in OrderedSet(base_of[node] for node in reads if node in base_of):
        aliases = OrderedSet(node for node in base_of if base_of[node] is base)
        # Views cost nothing to rebuild, which leaves one tensor to deal with.
        others = [node for node in saved_values if node not in aliases]
        backward = trace_backward(node_info, [*others, base, *saved_sym_nodes], is_size)
        readers = OrderedSet(
            user
            for alias in aliases
            for user in alias.users
            if user in backward.runs and user not in aliases and _reads(user, alias)
        )
        if not readers:
            continue
        saved_values[:] = [*others, base]
        save_results_of(is_size, node_info, saved_values, saved_sym_nodes)
        if sum(map(partitioners._size_of, readers)) <= partitioners._size_of(
            base
        ) and all(
            node_info.is_required_fw(node) and not partitioners.must_recompute(node)
            for node in readers
        ):
            save_results_of(
                readers.__contains__, node_info, saved_values, saved_sym_nodes
            )
        else:
            users = [u for u in base.users if u in backward.runs and _reads(u, base)]
            saved_values.append(_snapshot(joint_graph, base, users))
    return [node for node in saved_values if node not in before and node not in base_of]
