"""Questions about one node of a joint graph."""

import operator

import torch
from torch.fx import Graph, Node


aten = torch.ops.aten

# Their schemas hide from autograd that they return views.
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_tuple(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (tuple, list))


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
    target = producer(node).target
    if isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target.overloadpacket in _UNDECLARED_VIEWS
    ):
        return node.all_input_nodes[0] if node.all_input_nodes else None
    return None


def base_of(node: Node) -> Node:
    """The node that owns the storage behind ``node``."""
    while (source := view_source(node)) is not None:
        node = source
    return node


def subgraphs(node: Node) -> list[Graph]:
    """The bodies of a higher-order op."""
    names = [str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr"]
    bodies = [getattr(node.graph.owning_module, name, None) for name in names]
    return [body.graph for body in bodies if isinstance(body, torch.fx.GraphModule)]


def on_copy(node: Node, copies: dict[Node, Node]) -> Node:
    """Repeat the view ``node`` on the copy of its base, and add it to ``copies``."""
    if node not in copies and (source := view_source(node)) is not None:
        on_copy(source, copies)
        copies[node] = node.graph.node_copy(node, lambda n: copies.get(n, n))
    return copies[node]


def is_collective(target: object) -> bool:
    """Whether an op talks to other ranks, in whichever namespace it is defined."""
    if not isinstance(target, torch._ops.OpOverload) or target.namespace == "aten":
        return False
    names = (argument.name for argument in target._schema.arguments)
    return "c10d" in target.namespace or any(
        name in ("group_name", "process_group") for name in names
    )
