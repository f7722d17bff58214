"""Whether a span's gradients are a fixed tensor times one scalar.

They are if the span ends in a scalar loss. They can then be computed in the forward,
while each slice exists, and be scaled in the backward, so that no matmul is redone.
"""

import heapq
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ...graphs.nodes import base_of, is_tensor, view_source
from ...graphs.sizes import tensors_of
from .axes import argument, operands, packet_of


aten, prims = torch.ops.aten, torch.ops.prims

_PRODUCTS = (aten.mul, aten.mm, aten.bmm)
_COPIES = (aten.clone, aten._to_copy, prims.convert_element_type)
# Linear in their first operand, as is every derivative that ATen has an op for.
_OF_FIRST = (*_COPIES, aten.div, aten.neg, aten.sum, aten.mean, aten.gather)
# Linear if each of these arguments is linear or zero.
_OF_ALL = {
    aten.add: ("self", "other"),
    aten.sub: ("self", "other"),
    aten.where: ("self", "other"),
    aten.masked_fill: ("self", "value"),
    aten.constant_pad_nd: ("self", "value"),
    **dict.fromkeys(
        (aten.scatter, aten.scatter_add, aten.slice_scatter, aten.select_scatter),
        ("self", "src"),
    ),
}
# A loss's tangent is a few ops away from the span. A longer path crosses other layers.
_LONGEST_PATH = 64


def _is_zero(value: Any) -> bool:
    if not isinstance(value, torch.fx.Node):
        return value == 0
    node = base_of(value)
    op = packet_of(node)
    if op in (aten.full, aten.full_like, aten.scalar_tensor):
        return _is_zero(node.args[op is not aten.scalar_tensor])
    return op in (aten.zeros, aten.zeros_like)


def is_linear(node: Node, scaled: Collection[Node]) -> bool:
    """Whether scaling all of ``scaled`` by one number scales ``node`` by it too."""
    op = packet_of(node)
    if any(value.is_complex() for x in operands(node) for value in tensors_of(x)):
        return False  # taking the real part is not linear in a complex factor
    if view_source(node) is not None:
        return node.target is not aten.view.dtype
    if op is None or not is_tensor(node) or not node.meta["val"].is_floating_point():
        return False
    if node.kwargs.get("rounding_mode") or node.kwargs.get("reduce"):
        return False
    flags = [operand in scaled for operand in operands(node)]
    if op in _PRODUCTS:
        return sum(flags) == 1
    if op is aten.cat:
        return all(flag or _is_zero(x) for flag, x in zip(flags, operands(node)))
    if op is getattr(prims, "fma", None):
        return len(flags) == 3 and sum(flags[:2]) == 1 and flags[2]
    if op in _OF_ALL:
        terms = [argument(node, name) for name in _OF_ALL[op]]
        is_scaled = [isinstance(t, torch.fx.Node) and t in scaled for t in terms]
        return sum(is_scaled) == sum(flags) and all(
            flag or _is_zero(term) for flag, term in zip(is_scaled, terms)
        )
    is_derivative = node.target.namespace == "aten" and "_backward" in str(op)  # type: ignore[union-attr]
    is_first = isinstance(node.args[0], torch.fx.Node) and node.args[0] in scaled
    return (op in _OF_FIRST or is_derivative) and is_first and sum(flags) == 1


def scalar_factors(
    members: Collection[Node], from_tangents: Collection[Node], order: dict[Node, int]
) -> Iterator[tuple[Node, OrderedSet[Node]]]:
    """Each scalar in which the ``members`` are linear, with the nodes in between."""
    between: OrderedSet[Node] = OrderedSet()
    waiting = [-order[node] for node in members if node in from_tangents]
    nodes = {order[node]: node for node in members}
    heapq.heapify(waiting)
    while waiting and len(between) < len(members) + _LONGEST_PATH:
        node = nodes[-heapq.heappop(waiting)]
        is_scalar = is_tensor(node) and node.meta["val"].dim() == 0
        if not waiting and is_scalar and node not in members:
            yield node, OrderedSet(between)
        if not is_linear(node, from_tangents):
            return
        between.add(node)
        for operand in node.all_input_nodes:
            if operand in from_tangents and order[operand] not in nodes:
                nodes[order[operand]] = operand
                heapq.heappush(waiting, -order[operand])
