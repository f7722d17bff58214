"""Repeat a loop's ops once for each slice, and join or add up what leaves it."""

import inspect
import math
import operator
from typing import Any

import torch
from torch._meta_registrations import meta_mm
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy.functions import FloorDiv
from torch.utils.checkpoint import CheckpointPolicy

from ...graphs.nodes import base_of, is_tensor, producer
from ...graphs.planning_graph import NEVER_SAVED, SLICE
from ...graphs.sizes import Sizes
from .axes import (
    argument,
    Axis,
    FACTORIES,
    operands,
    packet_of,
    RESHAPES,
    Rule,
    shape_of,
    shift,
    Size,
    SUM,
    SUMS,
)
from .builder import Builder
from .spans import Loop, results, Span


aten = torch.ops.aten

# Ops whose result's shape is an argument: a factory's first, and the others' second.
_GIVEN_A_SHAPE = FACTORIES | {aten.expand, aten.slice_backward, aten.select_backward}


def shortest_slice(span: Span) -> int:
    """The fewest rows in a slice: one more than its shifts drop.

    A dynamic slice has two more, since a size of 1 would be specialized.
    """
    rules = [rule for loop in span.loops for rule in loop.rules.values()]
    axes = [axis for rule in rules for axis in (*rule.operands, *rule.results) if axis]
    rows = 1 if isinstance(span.length, int) else 2
    return rows + max(abs(axis.front) + abs(axis.back) for axis in axes)


def slice_bounds(span: Span, count: int) -> list[Size]:
    """Where each slice starts, and where the last one ends.

    A symbolic length gets equal slices, and then a short one for the remainder. The
    peak then grows with the length, as it would not if the last slice took the rest.
    """
    if isinstance(span.length, int):
        return [span.length * index // count for index in range(count + 1)]
    step = FloorDiv(span.length - shortest_slice(span), count)
    return [*(step * index for index in range(count + 1)), span.length]


class _Slice:
    """One iteration of a loop."""

    def __init__(self, build: Builder, bounds: list[Size], index: int) -> None:
        self._build, self._bounds, self._index = build, bounds, index
        self.is_first, self.is_last = index == 0, index == len(bounds) - 2
        self.values: dict[Node, Node] = {}
        self._inputs: dict[tuple[Node, Axis], Node] = {}

    def _range(self, axis: Axis) -> tuple[Size, Size]:
        start, stop = self._bounds[self._index : self._index + 2]
        start = 0 if self.is_first else start - axis.front
        return start, stop - axis.front - (axis.back if self.is_last else 0)

    def shape(self, node: Node, axis: Axis, split: bool = False) -> list[Size]:
        """This slice's shape. If ``split``, outer and inner get their own dims."""
        shape, (start, stop) = shape_of(node.meta["val"]), self._range(axis)
        sizes = [axis.outer, stop - start, axis.inner]
        shape[axis.dim : axis.dim + 1] = sizes if split else [math.prod(sizes)]
        return shape

    def _cut(self, user: Node, node: Node, whole: Node, axis: Axis) -> Node:
        build, (start, stop) = self._build, self._range(axis)
        if axis.outer == 1:
            start, stop = start * axis.inner, stop * axis.inner
            return build.narrow(user, whole, axis.dim, start, stop)
        shape = self.shape(node, axis, split=True)
        shape[axis.dim + 1] = self._bounds[-1] - axis.front - axis.back
        parted = build.reshape(user, whole, shape)
        piece = build.narrow(user, parted, axis.dim + 1, start, stop)
        return build.reshape(user, piece, self.shape(node, axis))

    def arguments(
        self, op: Node, rule: Rule, outside: dict[Node, Node]
    ) -> tuple[Any, Any]:
        axes = iter(rule.operands)

        def piece(node: Node) -> Node:
            axis = next(axes) if is_tensor(node) else None
            if node in self.values:
                return self.values[node]
            whole = outside.get(node, node)
            if axis is None:
                return whole
            if (node, axis) not in self._inputs:
                self._inputs[node, axis] = self._cut(op, node, whole, axis)
            return self._inputs[node, axis]

        return map_arg((op.args, op.kwargs), piece)

    def _shift(self, op: Node, rule: Rule, args: Any) -> Node:
        build, dim = self._build, rule.results[0].dim
        front, back = shift(op, dim) or (0, 0)
        start, back = front if self.is_first else 0, back if self.is_last else 0
        if op.target is aten.constant_pad_nd.default:
            pad, place = list(args[1]), 2 * (op.meta["val"].dim() - 1 - dim)
            pad[place : place + 2] = start, back
            return build.call(op, op.target, args[0], pad, argument(op, "value"))
        stop = -back or 2**63 - 1
        if op.target is aten.slice.Tensor:
            return build.call(op, op.target, args[0], dim, start, stop)
        if op.target is aten.slice_scatter.default:
            return build.call(op, op.target, args[0], args[1], dim, start, stop)
        shape = list(map(build.size, self.shape(op, rule.results[0])))
        return build.call(op, op.target, args[0], shape, dim, start, stop, 1)

    def run(self, op: Node, rule: Rule, args: Any, kwargs: Any) -> Node:
        build, axis, packet = self._build, rule.results[0], packet_of(op)
        if packet in RESHAPES:
            return build.reshape(op, args[0], self.shape(op, axis))
        if shift(op, axis.dim):
            return self._shift(op, rule, args)
        if packet in _GIVEN_A_SHAPE:
            args = list(args)
            args[packet not in FACTORIES] = list(map(build.size, self.shape(op, axis)))
        return build.call(op, op.target, *args, **kwargs)


def _wide(node: Node) -> torch.dtype:
    dtype = node.meta["val"].dtype
    is_float = dtype.is_floating_point
    return torch.promote_types(dtype, torch.float32) if is_float else dtype


def _summed_dims(op: Node) -> list[int]:
    return argument(op, "dim") or list(range(operands(op)[0].meta["val"].dim()))


def _cuda_matmul(build: Builder, op: Node, args: Any) -> Node:
    """A 16-bit matmul with a float32 result. Casting its operands is far slower."""
    value, is_mm = op.meta["val"], op.target is aten.mm.default
    # ROCm's CK refuses ``out_dtype``, and so does float16 with allow_fp16_accumulation.
    # Both can be switched on after compiling, so neither setting is consulted.
    if (
        value.dtype == torch.bfloat16
        and torch.version.hip is None
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
        and "out_dtype" in inspect.signature(meta_mm).parameters  # it can be traced
    ):
        return build.call(op, (aten.mm if is_mm else aten.bmm).dtype, *args, _wide(op))
    return build.cast(op, build.call(op, op.target, *args), torch.float32)


def _add_up(build: Builder, op: Node, total: Node | None, args: Any) -> Node:
    """``total`` plus one slice's part of a sum or a matmul, in float32 at least."""
    wide = _wide(op)
    if packet_of(op) in SUMS:
        dims, keep = _summed_dims(op), bool(argument(op, "keepdim"))
        part = build.call(op, aten.sum.dim_IntList, args[0], dims, keep, dtype=wide)
    elif op.meta["val"].device.type == "cuda" and op.meta["val"].dtype != wide:
        part = _cuda_matmul(build, op, args)
    else:
        # Rounding each slice's product to 16 bits would add an error for each slice.
        args = [build.cast(op, operand, wide) for operand in args]
        if total is not None:
            adding = aten.addmm if op.target is aten.mm.default else aten.baddbmm
            return build.call(op, adding.default, total, *args)
        part = build.call(op, op.target, *args)
    if total is not None:
        part = build.call(op, aten.add.Tensor, total, part)
    return build.stored(op, part)


def _join(
    build: Builder, sizes: Sizes, node: Node, axis: Axis, slices: list[_Slice]
) -> Node:
    """The slices as one tensor, laid out as ``node`` was, since views rely on that."""
    shape, stride = shape_of(node.meta["val"]), sizes.spec(node.meta["val"]).stride
    order = sorted(range(len(shape)), key=lambda d: -(stride[d] or math.inf))
    place, is_permuted = order.index(axis.dim), order != sorted(order)
    pieces = []
    for one in slices:
        piece = one.values[node]
        if is_permuted:
            piece = build.call(node, aten.permute.default, piece, order)
        if axis.outer != 1:
            parted = shape_of(piece.meta["val"])
            split = one.shape(node, axis, split=True)
            parted[place : place + 1] = split[axis.dim : axis.dim + 3]
            piece = build.reshape(node, piece, parted)
        pieces.append(piece)
    joined = build.call(node, aten.cat.default, pieces, place + (axis.outer != 1))
    if not joined.meta["val"].is_contiguous():  # cat inferred channels last
        layout = torch.contiguous_format
        joined = build.call(node, aten.clone.default, joined, memory_format=layout)
    if axis.outer != 1:
        joined = build.reshape(node, joined, [shape[dim] for dim in order])
    if is_permuted:
        back = [order.index(dim) for dim in range(len(order))]
        joined = build.call(node, aten.permute.default, joined, back)
    return joined


def _scalar_like(build: Builder, node: Node, number: int) -> Node:
    options = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
    return build.call(node, aten.full.default, [], number, **options)


def _with_unit_factor(build: Builder, loop: Loop) -> dict[Node, Node]:
    """The nodes between the factor and the loop, as they are when the factor is 1."""
    if loop.factor is None:
        return {}
    copies = {loop.factor: _scalar_like(build, loop.factor, 1)}
    for node in sorted(loop.scaled):
        if producer(node) not in loop.rules:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))
            copies[node] = build.call(node, node.target, *args, **kwargs)
    return copies


def _scaled(build: Builder, like: Node, gradient: Node, factor: Node) -> Node:
    """``gradient * factor``, but zero for a gradient of zeros, and never NaN.

    The factor is infinite if all labels are ignored and the caller divides by a count.
    """
    is_nonzero = build.call(like, aten.any.default, gradient)
    zero = _scalar_like(build, factor, 0)
    factor = build.call(like, aten.where.self, is_nonzero, factor, zero)
    return build.call(like, aten.mul.Tensor, gradient, factor)


def _run_slice(
    build: Builder,
    loop: Loop,
    one: _Slice,
    outside: dict[Node, Node],
    totals: dict[Node, Node],
    leaving: list[Node],
) -> None:
    for op, rule in loop.rules.items():
        args, kwargs = one.arguments(op, rule, outside)
        if rule.results[0].dim == SUM:
            totals[op] = _add_up(build, op, totals.get(op), args)
            continue
        made = one.run(op, rule, args, kwargs)
        for index, node in results(op).items():
            part = made
            if node is not op:
                part = build.call(node, operator.getitem, made, index)
            one.values[node] = build.stored(node, part) if node in leaving else part


def _run_slices(
    build: Builder, loop: Loop, slices: list[_Slice], leaving: list[Node]
) -> dict[Node, Node]:
    """Fill in each slice's values, and return the sums over all of them."""
    outside = _with_unit_factor(build, loop)
    totals: dict[Node, Node] = {}
    for number, one in enumerate(slices):
        first = len(build.created)
        _run_slice(build, loop, one, outside, totals, leaving)
        for node in build.created[first:]:
            node.meta[SLICE] = next(iter(loop.rules)).name, loop.in_forward, number
    for node in build.created:
        node.meta[NEVER_SAVED] = True
    for op, total in totals.items():
        del total.meta[NEVER_SAVED]
        if packet_of(op) is aten.mean:
            shape = shape_of(operands(op)[0].meta["val"])
            count = build.size(math.prod(shape[dim] for dim in _summed_dims(op)))
            totals[op] = build.call(op, aten.div.Tensor, total, count)
    return totals


def unroll(build: Builder, sizes: Sizes, loop: Loop, bounds: list[Size]) -> None:
    """Replace the loop's ops. The graph has to be sorted afterwards."""
    values = {
        node: loop.rules[op].results[index]
        for op in loop.replaced
        for index, node in results(op).items()
    }
    leaving = [node for node in values if not loop.replaced.issuperset(node.users)]
    slices = [_Slice(build, bounds, index) for index in range(len(bounds) - 1)]
    with build.graph.inserting_before(max(loop.replaced)):
        new = _run_slices(build, loop, slices, leaving)
        for node in leaving:
            new[node] = new.get(node) or _join(build, sizes, node, values[node], slices)
            if loop.factor is not None:
                base_of(new[node]).meta["recompute"] = CheckpointPolicy.MUST_SAVE
        build.assign(loop.in_forward)
        for node in leaving:
            if loop.factor is not None and node in loop.scaled:
                new[node] = _scaled(build, node, new[node], loop.factor)
            new[node] = build.cast(node, new[node], node.meta["val"].dtype)
            build.assign(loop.in_forward and node not in loop.scaled)
            if "recompute" in node.meta:
                base_of(new[node]).meta["recompute"] = node.meta["recompute"]
    for node in leaving:
        node.replace_all_uses_with(new[node])
        # Plans are carried over from the unsliced graph by their nodes' names.
        new[node].name = node.name
    for node in sorted({*values, *loop.replaced}, reverse=True):
        build.graph.erase_node(node)
