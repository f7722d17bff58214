"""Keep the backward from reading an input that the forward overwrites.

In the joint graph an input always stands for its old contents. But saving an input
saves a reference, and by the time of the backward the forward's update has landed in
that very tensor. This happens to BatchNorm statistics, moving averages and queues.
"""

from __future__ import annotations

import functools
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from .plan_utils import is_tensor, save_results_of, trace_backward, view_source


if TYPE_CHECKING:
    from torch.fx import Graph, Node


aten = torch.ops.aten


def _whole(descriptor: Any) -> Any:
    """The descriptor of a tensor subclass, given that of one of its parts."""
    while hasattr(descriptor, "attr"):
        descriptor = descriptor.base
    return descriptor


def _written(node: Node) -> Any:
    """The tensor whose contents ``node`` replaces, as ``copy_`` and ``set_`` do."""
    target: Any = node.target
    is_aten = getattr(target, "namespace", None) == "aten"
    return node.args[0] if is_aten and target._schema.is_mutable else None


def updated_inputs(
    joint_graph: Graph, node_info: partitioners.NodeInfo
) -> OrderedSet[Node]:
    """The inputs that the forward writes: in the graph or in the runtime's epilogue."""
    forward = (n for n in joint_graph.nodes if not node_info.is_required_bw(n))
    written = list(filter(None, map(_written, forward)))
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
    return _written(user) is not value or value in user.args[1:]


def _is_size(node_info: partitioners.NodeInfo, node: Node) -> bool:
    return is_sym_node(node) and not node_info.is_required_bw(node)


def _snapshot(source: Node, users: list[Node]) -> Node:
    graph = source.graph
    last_input = graph.find_nodes(op="placeholder")[-1]
    with graph.inserting_after(last_input if source.op == "placeholder" else source):
        copy = graph.call_function(aten.clone.default, (source,))
    copy.meta["val"] = source.meta["val"].detach().clone()
    for user in users:
        user.replace_input_with(source, copy)
    return copy


def _aliases(joint_graph: Graph, inputs: OrderedSet[Node]) -> dict[Node, list[Node]]:
    """Each tensor that may need a copy, with itself and its views."""
    base_of = {node: node for node in inputs}
    for node in joint_graph.nodes:
        if (source := view_source(node)) in base_of:
            # as_strided addresses the storage, which a copy lays out differently.
            is_base = node.target is aten.as_strided.default
            base_of[node] = node if is_base else base_of[source]
    aliases: dict[Node, list[Node]] = {}
    for node, base in base_of.items():
        aliases.setdefault(base, []).append(node)
    return aliases


def _mend(
    base: Node,
    aliases: list[Node],
    node_info: partitioners.NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> None:
    # Views cost nothing to rebuild, which leaves one tensor to deal with.
    saved = [*(node for node in saved_values if node not in aliases), base]
    is_size = functools.partial(_is_size, node_info)

    def readers_in(runs: OrderedSet[Node]) -> OrderedSet[Node]:
        return OrderedSet(
            user
            for alias in aliases
            for user in alias.users
            if user in runs and user not in aliases and _reads(user, alias)
        )

    if not readers_in(trace_backward(node_info, saved + saved_sym_nodes).runs):
        return
    saved_values[:] = saved
    # Scalars, such as those of item(), are saved for free, and that may be enough.
    runs = save_results_of(is_size, node_info, saved_values, saved_sym_nodes).runs
    if not (readers := readers_in(runs)):
        return
    savable = all(
        node_info.is_required_fw(node) and not partitioners.must_recompute(node)
        for node in readers
    )
    size = sum(map(partitioners._size_of, readers))
    if savable and size <= partitioners._size_of(base):
        save_results_of(readers.__contains__, node_info, saved_values, saved_sym_nodes)
    else:
        users = [user for user in base.users if user in runs and _reads(user, base)]
        saved_values.append(_snapshot(base, users))


def save_before_inputs_are_updated(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> None:
    """Mend a plan that reads an updated input, in place.

    It saves what was computed from the input, or a copy of the input if that is
    smaller. The budget already counts the input itself as saved.
    """
    inputs = updated_inputs(joint_graph, node_info)
    if not inputs:
        return
    runs, reads = trace_backward(node_info, saved_values + saved_sym_nodes)
    for base, aliases in reversed(_aliases(joint_graph, inputs).items()):
        if any(node in reads or node in runs for node in aliases):
            _mend(base, aliases, node_info, saved_values, saved_sym_nodes)
