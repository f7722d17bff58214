"""Rewrite the ops that hide a sum over all rows, or read a tensor only for its size.

Afterwards a loss is computed row by row and reduced by ordinary ops, which have rules.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from .axes import (
    argument,
    CLASS_LOSS_GRADIENTS,
    CLASS_LOSSES,
    packet_of,
    POINTWISE_LOSSES,
    shape_of,
)
from .builder import Builder


aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)  # the values of ``reduction``
_FILLS = {aten.new_zeros.default: 0, aten.new_ones.default: 1}


def _with_arguments(build: Builder, node: Node, **changes: Any) -> Node:
    names = [formal.name for formal in node.target._schema.arguments]  # type: ignore[union-attr]
    values = [changes.get(name, argument(node, name)) for name in names]
    return build.call(node, node.target, *values)


def _float_sum(build: Builder, node: Node, tensor: Node) -> Node:
    dtype = torch.promote_types(tensor.meta["val"].dtype, torch.float32)
    return build.call(node, aten.sum.default, tensor, dtype=dtype)


def _total_weight(build: Builder, loss: Node) -> Node:
    """The divisor of a mean loss, from the labels alone: it is known before a loop."""
    labels, weight = argument(loss, "target"), argument(loss, "weight")
    counted = build.call(loss, aten.ne.Scalar, labels, argument(loss, "ignore_index"))
    if weight is not None:
        valid = build.call(loss, aten.mul.Tensor, labels, counted)
        weights = build.call(loss, aten.index.Tensor, weight, [valid])
        counted = build.call(loss, aten.mul.Tensor, weights, counted)
    return _float_sum(build, loss, counted)


def _class_loss(build: Builder, node: Node) -> None:
    """Replace an ``nll_loss``, whose results are the loss and the total weight."""
    unreduced = _with_arguments(build, node, reduction=_NONE)
    rows = build.call(node, operator.getitem, unreduced, 0)
    dtype, total_weight, loss = rows.meta["val"].dtype, _total_weight(build, node), rows
    if argument(node, "reduction") != _NONE:
        loss = _float_sum(build, node, rows)
    if argument(node, "reduction") == _MEAN:
        loss = build.call(node, aten.div.Tensor, loss, total_weight)
    results = [build.cast(node, result, dtype) for result in (loss, total_weight)]
    build.assign(node in build.forward)
    for part in list(node.users):
        build.replace(part, results[part.args[1]])  # type: ignore[index]
    build.graph.erase_node(node)


def _class_loss_gradient(build: Builder, node: Node) -> None:
    given, total = argument(node, "grad_output"), argument(node, "total_weight")
    share = build.call(node, aten.div.Tensor, given, total)
    build.replace(node, _with_arguments(build, node, grad_output=share, reduction=_SUM))


def _pointwise_loss(build: Builder, node: Node) -> None:
    scores = argument(node, "self").meta["val"]
    count = math.prod(shape_of(scores)) if argument(node, "reduction") == _MEAN else 1
    target = argument(node, "target").meta["val"]
    if not build.can_express(count) or target.shape != scores.shape:
        return
    if (given := argument(node, "grad_output")) is not None:
        share = build.call(node, aten.div.Tensor, given, build.size(count))
        new = _with_arguments(build, node, grad_output=share, reduction=_NONE)
    else:
        total = _float_sum(build, node, _with_arguments(build, node, reduction=_NONE))
        new = build.call(node, aten.div.Tensor, total, build.size(count))
        new = build.cast(node, new, node.meta["val"].dtype)
    build.replace(node, new)


def normalize(build: Builder) -> None:
    for node in list(build.graph.nodes):
        op, value = packet_of(node), node.meta.get("val")
        if op is None or "recompute" in node.meta:
            continue
        with build.graph.inserting_before(node):
            if op in CLASS_LOSSES:
                _class_loss(build, node)
            elif op in CLASS_LOSS_GRADIENTS and argument(node, "reduction") == _MEAN:
                _class_loss_gradient(build, node)
            elif op in POINTWISE_LOSSES and argument(node, "reduction") != _NONE:
                _pointwise_loss(build, node)
            elif node.target in _FILLS:
                options = {"dtype": value.dtype, "device": value.device}  # type: ignore[union-attr]
                args = node.args[1], _FILLS[node.target]
                full = build.call(node, aten.full.default, *args, **options)
                build.replace(node, full)
            elif isinstance(value, torch.SymInt) and build.can_express(value.node.expr):
                size = build.size(value.node.expr)
                if isinstance(size, torch.fx.Node):
                    build.replace(node, size)
