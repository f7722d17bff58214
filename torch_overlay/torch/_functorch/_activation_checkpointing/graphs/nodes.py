"""Questions about one node of a joint graph."""

from __future__ import annotations

import operator
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from torch.fx import Graph, Node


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
