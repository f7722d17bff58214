"""Keep the backward from reading a result that the caller is free to overwrite.

The caller may edit a result in place before the backward, unless autograd has saved
it. A budget must not take that freedom away, and the version counter cannot be relied
on to object: a returned view does not share the counter of a saved base.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch.utils._ordered_set import OrderedSet

from .plan_utils import flat_outputs, is_tensor, trace_backward, view_source


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import Graph, Node


def _base(node: Node) -> Node:
    while (source := view_source(node)) is not None:
        node = source
    return node


def _bases(nodes: Iterable[Any]) -> OrderedSet[Node]:
    """The tensors behind ``nodes`` that the graph allocates."""
    bases = (_base(node) for node in nodes if isinstance(node, torch.fx.Node))
    return OrderedSet(b for b in bases if is_tensor(b) and b.op == "call_function")


def _on_copy(node: Node, copies: dict[Node, Node]) -> Node:
    """The same view as ``node``, but of the copy of its base."""
    if node not in copies:
        source: Any = view_source(node)
        moved = _on_copy(source, copies)
        copies[node] = node.graph.node_copy(node, lambda n: moved if n is source else n)
    return copies[node]


def editable_results(
    joint_graph: Graph, node_info: partitioners.NodeInfo, num_fwd_outputs: int
) -> OrderedSet[Node]:
    """The tensors behind the results that a plan could save, but the default does not.

    Call this before the graph is tagged or edited, which changes the default plan.
    """
    ops = (n for n in joint_graph.nodes if n.op != "output" and not view_source(n))
    read = _bases(arg for op in ops for arg in op.all_input_nodes)
    if results := _bases(flat_outputs(joint_graph)[:num_fwd_outputs]) & read:
        default = partitioners.choose_saved_values_set(joint_graph, node_info, 1)
        results -= _bases(default)
    return results


def return_copies_of_saved(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    num_fwd_outputs: int,
    saved_values: list[Node],
    editable: OrderedSet[Node],
) -> None:
    """Return a copy of each ``editable`` tensor that the plan saves."""
    shared = editable & _bases(trace_backward(node_info, saved_values).reads)
    if not shared:
        return
    output, outputs = joint_graph.output_node(), flat_outputs(joint_graph)
    with joint_graph.inserting_before(output):
        copies = {}
        for base in shared:
            # Unlike clone, copy keeps any gaps in the strides, which views rely on.
            copy, value = torch.ops.aten.copy.default, base.meta["val"].detach()
            copies[base] = joint_graph.call_function(copy, (base, base))
            copies[base].meta["val"] = copy(value, value)
        for index, result in enumerate(outputs[:num_fwd_outputs]):
            if isinstance(result, torch.fx.Node) and _base(result) in shared:
                outputs[index] = _on_copy(result, copies)
    output.args = (outputs,)
