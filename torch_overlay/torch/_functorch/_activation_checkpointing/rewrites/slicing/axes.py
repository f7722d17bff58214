"""Along which axes an op may run in slices. An op with no rule here is never sliced."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ...graphs.nodes import is_tensor
from ...graphs.sizes import tensors_of


aten, prims = torch.ops.aten, torch.ops.prims
Size = Any  # an int, or a sympy expression

# In place of a result's dimension: the slices' results add up to the whole.
SUM = -1


class Axis(NamedTuple):
    """Where a tensor holds the axis of length n that is sliced.

    Its dimension ``dim`` has ``outer * (n - front - back) * inner`` elements. A reshape
    may have merged the axis with its neighbours, and a shift may have trimmed its ends.
    """

    dim: int
    outer: Size = 1
    inner: Size = 1
    front: int = 0
    back: int = 0


class Rule(NamedTuple):
    """One way to slice an op: each tensor's axis, or None where it is used whole."""

    operands: tuple[Axis | None, ...]
    results: tuple[Axis, ...]


def _ops(names: str) -> frozenset[Any]:
    found = (getattr(space, n, None) for n in names.split() for space in (aten, prims))
    return frozenset(filter(None, found))


# Pointwise ops that carry no ``pointwise`` tag.
_POINTWISE = _ops("""_to_copy alias clone convert_element_type copy detach empty_like
    elu_backward fill fma full_like gelu gelu_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu_backward masked_fill mish_backward ones_like silu
    silu_backward softplus_backward threshold_backward where zeros_like""")
# With ``reduction="none"``, these are pointwise too.
POINTWISE_LOSSES = _ops("""binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss
    mse_loss_backward smooth_l1_loss smooth_l1_loss_backward""")
CLASS_LOSSES = _ops("nll_loss_forward nll_loss2d_forward")
CLASS_LOSS_GRADIENTS = _ops("nll_loss_backward nll_loss2d_backward")
RESHAPES = _ops("_unsafe_view reshape squeeze view")
FACTORIES = _ops("empty full ones zeros")
SUMS = frozenset([aten.sum, aten.mean])
_REDUCTIONS = SUMS | _ops("""all amax amin any argmax argmin linalg_vector_norm
    logsumexp max min prod std var var_mean""")
# These work along their ``dim``, on tensors that agree in every other dimension.
_ALONG_DIM = _ops("""_log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data cat cumprod cumsum gather glu glu_backward logcumsumexp
    scatter scatter_add slice slice_backward slice_scatter split split_with_sizes
    sort topk""")
_BY_ROW = _ops("""_cdist_backward _cdist_forward _euclidean_dist embedding
    embedding_dense_backward index_select mv native_layer_norm
    native_layer_norm_backward""")
_ATTENTION_GRADIENTS = _ops("""_scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward""")
_EQUALITIES, _ORDERINGS = _ops("eq ne sgn sign"), _ops("ge gt le lt")
# A longer shift would leave too little of the first or the last slice.
_LONGEST_SHIFT = 8


def packet_of(node: Node) -> torch._ops.OpOverloadPacket | None:
    return getattr(node.target, "overloadpacket", None)


def argument(node: Node, name: str) -> Any:
    """The argument of that name, or its default; None if the op has no such thing."""
    for index, formal in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if formal.name == name:
            if index < len(node.args):
                return node.args[index]
            return node.kwargs.get(name, formal.default_value)
    return None


def operands(node: Node) -> list[Node]:
    """The tensors among the arguments, in order, and as often as they occur."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return list(filter(is_tensor, found))


def seeks_ties(node: Node) -> bool:
    """Whether an op compares what may well be equal, such as x and its maximum."""
    op = packet_of(node)
    return op in _EQUALITIES or (op in _ORDERINGS and len(operands(node)) > 1)


def expr_of(size: int | torch.SymInt) -> Size:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def shape_of(value: torch.Tensor) -> list[Size]:
    return list(map(expr_of, value.shape))


def _broadcast(shape: list[Size], rank: int, dim: int) -> int | None:
    """The dimension of ``shape`` that lines up with ``dim`` of ``rank`` dimensions."""
    own = dim - rank + len(shape)
    return own if own >= 0 and shape[own] != 1 else None


def _moved_dims(node: Node, rank: int, out: list[Size]) -> list[int | None] | None:
    """If an op only renumbers dimensions, the operand's for each of its result's."""
    op = packet_of(node)
    dims: list[int | None] = list(range(rank))
    if op is aten.permute:
        return [d % rank for d in argument(node, "dims")]
    if op is aten.t:
        return dims[::-1]
    if op is aten.transpose:
        a, b = argument(node, "dim0"), argument(node, "dim1")
        dims[a], dims[b] = dims[b], dims[a]
    elif op in (aten.unsqueeze, aten.select_backward):
        dims.insert(argument(node, "dim") % len(out), None)
    elif op is aten.select:
        del dims[argument(node, "dim")]
    else:
        return None
    return dims


def _reduced_dims(node: Node, shapes: list[list[Size]]) -> Iterator[tuple[Any, Any]]:
    rank, dims = len(shapes[0]), argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    reduced = {d % rank for d in dims}
    for dim in range(rank):
        dropped = 0 if argument(node, "keepdim") else sum(d < dim for d in reduced)
        if dim not in reduced:
            yield [dim], dim - dropped
        elif packet_of(node) in SUMS:
            yield [dim], SUM


def _loss_dims(node: Node, shapes: list[list[Size]]) -> Iterator[tuple[Any, Any]]:
    """The ways to slice a class loss. Scores have their classes in dimension 1."""
    weights = [None] * (argument(node, "weight") is not None)
    reduction = argument(node, "reduction")
    forward = packet_of(node) in CLASS_LOSSES
    rank = len(shapes[0 if forward else 1])
    for dim in (0, *range(2, rank)) if rank > 1 else ():
        label = max(dim - 1, 0)
        if forward and reduction == 0:
            yield [dim, label, *weights], [label, SUM]
        elif not forward and reduction != 1:
            yield [label if reduction == 0 else None, dim, label, *weights, None], dim


def _row_dims(
    node: Node, shapes: list[list[Size]], out: list[Size]
) -> Iterator[tuple[Any, Any]]:
    """For the ops that look up rows, compare them in pairs, or normalize them."""
    op, rank = packet_of(node), len(out)
    if op is aten.index_select and shapes[0] and shapes[1]:
        along = argument(node, "dim") % rank
        yield from (([None, 0] if d == along else [d, None], d) for d in range(rank))
    elif op is aten.embedding:
        yield from (([None, d], d) for d in range(rank - 1))
    elif op is aten.embedding_dense_backward and not argument(
        node, "scale_grad_by_freq"
    ):
        yield from (([d, d], SUM) for d in range(len(shapes[1])))
    elif op is aten.mv:
        yield from (([0, None], 0), ([1, 0], SUM))
    elif op in (aten._cdist_forward, aten._euclidean_dist):
        yield [len(shapes[0]) - 2, None], rank - 2
        yield [None, len(shapes[1]) - 2], rank - 1
    elif op is aten._cdist_backward and all(len(shape) == rank for shape in shapes):
        yield [rank - 2, rank - 2, None, rank - 2], rank - 2
        yield [rank - 1, None, rank - 2, rank - 1], SUM
    elif op in (aten.native_layer_norm, aten.native_layer_norm_backward):
        is_forward = op is aten.native_layer_norm
        own = 1 if is_forward else 4  # the operands that have rows
        if is_forward or all(argument(node, "output_mask")):
            for dim in range(rank - len(argument(node, "normalized_shape"))):
                dims = [dim] * own + [None] * (len(shapes) - own)
                yield dims, dim if is_forward else [dim, SUM, SUM]


def _padding(node: Node, dim: int) -> list[Any]:
    """What a ``constant_pad_nd`` adds before and after ``dim``."""
    place = 2 * (node.meta["val"].dim() - 1 - dim)
    return list(argument(node, "pad")[place : place + 2]) or [0, 0]


def _dims(
    node: Node, target: torch._ops.OpOverload, shapes: list[list[Size]], out: list[Size]
) -> Iterator[tuple[Any, Any]]:
    """Each way to slice ``node``: the dimension of each operand, and of the results."""
    op, rank = target.overloadpacket, len(out)
    is_loss = op in POINTWISE_LOSSES and argument(node, "reduction") == 0
    broadcasts = op in _POINTWISE or op in FACTORIES or op is aten.expand or is_loss
    if broadcasts or torch.Tag.pointwise in target.tags:
        yield from (([_broadcast(s, rank, d) for s in shapes], d) for d in range(rank))
    elif op in _ALONG_DIM and all(len(shape) == rank for shape in shapes):
        for dim in set(range(rank)) - {(argument(node, "dim") or 0) % max(rank, 1)}:
            if all(shape[dim] == out[dim] for shape in shapes):
                yield [dim] * len(shapes), dim
        if op is aten.gather and rank:
            yield [None, (dim := argument(node, "dim") % rank)], dim
    elif op in _BY_ROW:
        yield from _row_dims(node, shapes, out)
    elif op in _ATTENTION_GRADIENTS and not argument(node, "dropout_p"):
        # By batch or by head. A mask may be broadcast, and the rest are seeds.
        for dim in (d for d in (0, 1) if all(s[d] == out[d] for s in shapes[:6])):
            masks = (_broadcast(s, rank, dim) for s in shapes[6:])
            yield [dim] * 6 + list(masks), dim
    elif op in _REDUCTIONS and target.namespace == "aten" and shapes[0]:
        yield from _reduced_dims(node, shapes)
    elif op in CLASS_LOSSES | CLASS_LOSS_GRADIENTS:
        yield from _loss_dims(node, shapes)
    elif op is aten.flip or op is prims.rev:
        flipped = {d % max(rank, 1) for d in argument(node, "dims")}
        yield from (([d], d) for d in range(rank) if d not in flipped)
    elif op is aten.constant_pad_nd:
        yield from (([d], d) for d in range(rank) if _padding(node, d) == [0, 0])
    elif op is aten.select_scatter:
        for dim in set(range(rank)) - {argument(node, "dim") % rank}:
            yield [dim, dim - (dim > argument(node, "dim") % rank)], dim
    elif target is aten.mm.default:
        yield from (([0, None], 0), ([None, 1], 1), ([1, 0], SUM))
    elif target is aten.addmm.default:
        yield [_broadcast(shapes[0], 2, 0), 0, None], 0
        yield [_broadcast(shapes[0], 2, 1), None, 1], 1
    elif target is aten.bmm.default:
        yield from (([0, 0], 0), ([1, None], 1), ([None, 2], 2), ([2, 1], SUM))
    elif shapes and (moved := _moved_dims(node, len(shapes[0]), out)):
        yield from (([old], new) for new, old in enumerate(moved) if old is not None)


@functools.lru_cache(maxsize=1024)
def _quotient(a: Size, b: Size) -> Size | None:
    """``a / b``, if that is a whole number whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    ratio = sympy.factor_terms(a) / sympy.factor_terms(b)
    if not ratio.is_integer:
        return None
    return int(ratio) if ratio.is_number else ratio


def _reshaped(axis: Axis, old: list[Size], new: list[Size]) -> Axis | None:
    """The axis after a reshape: it has as many elements before it, and after it."""
    before = math.prod(old[: axis.dim]) * axis.outer
    after = math.prod(old[axis.dim + 1 :]) * axis.inner
    for dim in range(len(new)):
        outer = _quotient(before, math.prod(new[:dim]))
        inner = outer and _quotient(after, math.prod(new[dim + 1 :]))
        if outer and inner:
            return axis._replace(dim=dim, outer=outer, inner=inner)
    return None


def shift(node: Node, dim: int) -> tuple[int, int] | None:
    """If ``node`` is a shift or its gradient, the rows dropped at each end of dim."""
    op = packet_of(node)
    if op is aten.constant_pad_nd:  # like a slice's gradient, it puts rows back
        pad = _padding(node, dim)
        rows = sum(abs(n) if type(n) is int else math.inf for n in pad)
        return (pad[0], pad[1]) if 0 < rows <= _LONGEST_SHIFT else None
    if op not in (aten.slice, aten.slice_backward, aten.slice_scatter):
        return None
    ends = [operands(node)[-1].meta["val"], node.meta["val"]]
    if argument(node, "dim") % ends[0].dim() != dim or argument(node, "step") != 1:
        return None
    whole, part = (shape_of(v)[dim] for v in (ends if op is aten.slice else ends[::-1]))
    front, lost = argument(node, "start") or 0, sympy.sympify(whole - part)
    if type(front) is int and lost.is_number and 0 <= front <= lost <= _LONGEST_SHIFT:
        return front, int(lost) - front
    return None


def _shift_rule(node: Node, slot: int | None, axis: Axis) -> Rule | None:
    if (axis.outer, axis.inner) != (1, 1) or not (ends := shift(node, axis.dim)):
        return None
    # For each operand and then the result, 1 if it is the shorter tensor.
    is_part = [0, 1] if packet_of(node) is aten.slice else [1, 0]
    if packet_of(node) is aten.slice_scatter:
        is_part = [0, 1, 0]
    known = is_part[-1 if slot is None else slot]
    axes = [
        axis._replace(
            front=axis.front + (part - known) * ends[0],
            back=axis.back + (part - known) * ends[1],
        )
        for part in is_part
    ]
    return Rule(tuple(axes[:-1]), (axes[-1],))


def rule_for(node: Node, slot: int | None, axis: Axis) -> Rule | None:
    """The rule that gives ``axis`` to operand ``slot``; for None, to the result."""
    target, results = node.target, tensors_of(node)
    if not isinstance(target, torch._ops.OpOverload) or not results:
        return None
    if target.namespace not in ("aten", "prims") or target._schema.is_mutable:
        return None
    values = [operand.meta["val"] for operand in operands(node)]
    if torch.Tag.nondeterministic_seeded in target.tags or any(
        value.layout != torch.strided or value.is_complex()
        for value in values + results
    ):
        return None
    shapes, out = list(map(shape_of, values)), shape_of(results[0])
    if target.overloadpacket in RESHAPES:
        if values[0].dtype != results[0].dtype:
            return None
        if slot is None:
            old = _reshaped(axis, out, shapes[0])
            return old and Rule((old,), (axis,))
        new = _reshaped(axis, shapes[0], out)
        return new and Rule((axis,), (new,))
    for dims, result_dims in _dims(node, target, shapes, out):
        if isinstance(result_dims, int):
            result_dims = [result_dims] * len(results)
        if (result_dims[0] if slot is None else dims[slot]) == axis.dim:
            return Rule(
                tuple(None if d is None else axis._replace(dim=d) for d in dims),
                tuple(axis._replace(dim=d) for d in result_dims),
            )
    return _shift_rule(node, slot, axis)
