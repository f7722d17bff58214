"""Follow a list of saved values into the backward pass that it implies."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._inductor.virtualized import NullHandler, V
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch._functorch.partitioners import NodeInfo
    from torch.fx import Graph, Node


# A key of ``meta``, on an op that has to run in the forward though no output needs it.
RUNS_IN_FORWARD = "runs_in_forward"


def in_forward(node: Node, node_info: NodeInfo) -> bool:
    return node_info.is_required_fw(node) or RUNS_IN_FORWARD in node.meta


def compiling_with_inductor() -> bool:
    # The partitioner's ``compiler`` argument says "inductor" under every backend.
    return not isinstance(V.fake_mode, NullHandler)


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def producer(node: Node) -> Node:
    """The op that computes ``node``, looking through ``getitem``."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def view_source(node: Node) -> Node | None:
    """The node whose storage ``node`` shares, if it is a view.

    This goes by the schema. The fake storages in ``meta`` go stale when a pass
    removes a no-op such as ``clone``.
    """
    op = producer(node)
    target: Any = op.target
    if isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target is torch.ops.aten._unsafe_view.default
    ):
        return node.all_input_nodes[0] if node.all_input_nodes else None
    return None


def flat_outputs(joint_graph: Graph) -> list[Any]:
    """The forward's results, and then the gradients."""
    return torch.utils._pytree.tree_leaves(joint_graph.output_node().args)


def subgraphs(node: Node) -> list[Graph]:
    """The bodies of a higher-order op."""
    names = [str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"]
    bodies = [getattr(node.graph.owning_module, name, None) for name in names]
    return [body.graph for body in bodies if isinstance(body, torch.fx.GraphModule)]


class Backward(NamedTuple):
    runs: OrderedSet[Node]
    reads: OrderedSet[Node]  # the saved values that it really uses


def trace_backward(
    node_info: NodeInfo,
    saved: Iterable[Node],
    pinned: Callable[[Node], bool] = lambda node: False,
) -> Backward:
    """What the backward runs and reads, if it may not run the ``pinned`` ops.

    The results of a pinned op are read rather than recomputed, but only those that
    are reached: a pinned op behind another needs nothing saved.
    """
    available = OrderedSet(saved)
    backward = Backward(OrderedSet(), OrderedSet())
    stack = [node for node in node_info.required_bw_nodes if node.op != "output"]
    while stack:
        node = stack.pop()
        if node in backward.runs or node in backward.reads:
            continue
        savable = is_tensor(node) or is_sym_node(node)
        is_tuple = isinstance(node.meta.get("val"), (tuple, list))
        if (node in available and not is_tuple) or (
            savable and (pinned(node) or pinned(producer(node)))
        ):
            backward.reads.add(node)
        else:
            backward.runs.add(node)
            stack.extend(node.all_input_nodes)
    return backward


def save_results_of(
    pinned: Callable[[Node], bool],
    node_info: NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> Backward:
    """Extend the two lists, in place, until the backward runs no ``pinned`` op."""
    saved = OrderedSet(saved_values + saved_sym_nodes)
    backward = trace_backward(node_info, saved, pinned)
    for node in backward.reads - saved:
        (saved_sym_nodes if is_sym_node(node) else saved_values).append(node)
    return backward
