"""How one step runs on slices.

Most ops follow the table of rules that slices compiled graphs. Those here depend on
where a slice starts, or on the values of indices, which a compiled graph does not know.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.rewrites.slicing.axes import (
    argument,
    Axis,
    CLASS_LOSS_GRADIENTS,
    RESHAPES,
    rule_for,
    SUM,
)

from .cuts import Cut
from .steps import Step


aten = torch.ops.aten
_SIZE_ARGUMENTS = "size", "input_sizes"


class Way(NamedTuple):
    # None for an operand that is used whole. A result's ``dim`` may be ``SUM``.
    operands: tuple[Cut | None, ...]
    results: tuple[Cut, ...]
    # Called with the places of the slice and its operands. By default, the op is.
    run: Callable[..., Any] | None = None
    adds_to_the_first: bool = False


def sliced_call(step: Step, way: Way, span: range, operands: list[Any]) -> Any:
    """The op, its arguments and its keyword arguments, for a way with no ``run``."""
    args, kwargs = step.arguments(operands)
    if (cut := way.results[0]).dim == SUM:
        return step.op, args, kwargs
    shape = cut.shape(step.form.results[0].shape, span)
    if step.op.overloadpacket in RESHAPES:  # a slice may have other strides
        return aten.reshape.default, (args[0], shape), {}
    for place, formal in enumerate(step.op._schema.arguments[:2]):
        if formal.name in _SIZE_ARGUMENTS:
            args[place] = shape
    return step.op, args, kwargs


def _same(_: range, part: Tensor) -> Tensor:
    return part


def _stretch(step: Step, size: int) -> range:
    start, end, stride = (argument(step.form.node, n) for n in ("start", "end", "step"))
    return range(size)[start:end:stride]


def _along_its_dim(step: Step, cut: Cut) -> Way | None:
    """The way for a ``cat`` or ``slice`` that is cut along its own dimension."""
    op, dim, size = step.op.overloadpacket, cut.dim, step.form.results[0].size(cut.dim)
    sizes = [operand.meta.shape for operand in step.operands]
    if op is aten.cat:
        if any(len(shape) != len(sizes[0]) for shape in sizes):
            return None
        starts = [sum(shape[dim] for shape in sizes[:n]) for n in range(len(sizes))]
        cuts = (cut.within(start, shape[dim]) for start, shape in zip(starts, sizes))
        return Way(tuple(cuts), (cut,))
    if op is aten.slice:
        if (stretch := _stretch(step, sizes[0][dim])).step != 1:
            return None
        return Way((cut.within(-stretch.start, sizes[0][dim]),), (cut,), _same)
    if (stretch := _stretch(step, size)).step != 1:
        return None
    own = cut.within(stretch.start, len(stretch))

    def put_back(span: range, *parts: Tensor) -> Tensor:
        shape = cut.shape(step.form.results[0].shape, span)
        whole = parts[0] if len(parts) > 1 else parts[0].new_zeros(shape)
        start = max(stretch.start - cut.places(span).start, 0)
        if not (length := parts[-1].size(dim)):
            return whole
        return whole.slice_scatter(parts[-1], dim, start, start + length)

    return Way((cut, own)[-len(sizes) :], (cut,), put_back)


def _indices(step: Step) -> int:
    """How many dimensions it indexes, if they come first and have like indices."""
    indices = step.args[1]
    if not indices or any(index is None for index in indices):
        return 0
    shapes = {index.meta.shape for index in indices}
    is_plain = all(index.meta.dtype in (torch.int32, torch.int64) for index in indices)
    return len(indices) * (is_plain and len(shapes) == 1)


def _nearest(index: Tensor, size: int, places: range) -> tuple[Tensor, Tensor]:
    """The index within those places, and whether it really is among them."""
    # This counts negative indices from the end, and rejects those that are too large.
    index = torch.arange(size, device=index.device)[index] - places.start
    own = index.clamp(0, len(places) - 1)
    return own, own == index


def _only(is_inside: Tensor, values: Tensor, rank: int) -> Tensor:
    is_inside = is_inside.to(values.device)
    mask = is_inside.reshape(*is_inside.shape, *[1] * rank)
    return torch.where(mask, values, values.new_zeros(()))


def _index(step: Step, slot: int | None, cut: Cut) -> Way | None:
    count, source, dim = _indices(step), step.operands[0].meta, cut.dim
    rank, whole = step.operands[1].meta.dim(), (None,) * count
    if slot == 0 and dim < count and cut.is_simple:

        def pick(span: range, part: Tensor, *indices: Tensor) -> Tensor:
            own, is_inside = _nearest(indices[dim], source.size(dim), cut.places(span))
            picked = part[(*indices[:dim], own, *indices[dim + 1 :])]
            return _only(is_inside, picked, source.dim() - count)

        return Way((cut, *whole), (cut._replace(dim=SUM),), pick)
    if slot is not None:
        return None
    if dim >= rank:
        return Way((cut._replace(dim=dim - rank + count), *whole), (cut,))
    if cut.counts is None or cut.counts is not step.counts or cut.outer * cut.inner > 1:
        return Way((None, *[cut] * count), (cut,))
    rows = cut._replace(dim=cut.counts.dim, counts=None)

    def pick_rows(span: range, part: Tensor, *indices: Tensor) -> Tensor:
        own = indices[rows.dim] - rows.places(span).start
        return part[(*indices[: rows.dim], own, *indices[rows.dim + 1 :])]

    return Way((rows, *[cut] * count), (cut,), pick_rows)


def _index_put(step: Step, slot: int | None, cut: Cut) -> Way | None:
    count, dim, accumulates = (
        _indices(step),
        cut.dim,
        argument(step.form.node, "accumulate"),
    )
    target, values, index = (step.operands[n].meta for n in (0, -1, 1))
    trailing, whole = target.dim() - count, (None,) * count
    has_rows = values.shape[: values.dim() - trailing] == index.shape
    if slot == count + 1 and accumulates and has_rows and dim < index.dim():
        return _adding(step, cut, (cut,) * (count + 1))
    if slot is not None:
        return None
    if dim >= count:
        own = dim - target.dim() + values.dim()
        is_cut = own >= 0 and values.size(own) > 1
        return Way((cut, *whole, cut._replace(dim=own) if is_cut else None), (cut,))
    is_masked = step.counts is not None and step.counts.dim == dim
    if not (cut.is_simple and (is_masked or accumulates)):
        return None

    def put(span: range, part: Tensor, *rest: Tensor) -> Tensor:
        (*indices, given), places = rest, cut.places(span)
        if not places:
            return part
        if is_masked:
            indices[dim] = indices[dim] - places.start
        else:
            indices[dim], is_inside = _nearest(indices[dim], target.size(dim), places)
            given = _only(is_inside, given, trailing)
        return part.index_put(tuple(indices), given, bool(accumulates))

    rows = cut._replace(dim=0, counts=step.counts) if is_masked else None
    return Way((cut, *[rows] * count, rows if has_rows else None), (cut,), put)


def _adding(step: Step, cut: Cut, others: tuple[Cut, ...]) -> Way:
    """The way for an op that adds to its first operand, one slice after another."""
    return Way((None, *others), (cut._replace(dim=SUM),), adds_to_the_first=True)


def _scatter(step: Step, cut: Cut) -> Way:
    """The way for a scatter. Other slices' values go to a spare place, then cut off."""
    dim, size = cut.dim, step.form.results[0].size(cut.dim)

    def scatter(span: range, part: Tensor, index: Tensor, *source: Tensor) -> Tensor:
        if not (places := cut.places(span)):
            return part
        own, is_inside = _nearest(index, size, places)
        part = torch.cat([part, part.narrow(dim, 0, 1)], dim)
        args, kwargs = step.arguments(
            (part, own.where(is_inside, len(places)), *source)
        )
        return step.op(*args, **kwargs).narrow(dim, 0, len(places))

    return Way((cut, *[None] * (len(step.operands) - 1)), (cut,), scatter)


def _gather(step: Step, cut: Cut) -> Way:
    size = step.operands[0].meta.size(cut.dim)

    def gather(span: range, part: Tensor, index: Tensor) -> Tensor:
        own, is_inside = _nearest(index, size, cut.places(span))
        return _only(is_inside, part.gather(cut.dim, own), 0)

    return Way((cut, None), (cut._replace(dim=SUM),), gather)


def _by_class(step: Step, cut: Cut) -> Way:
    """The way to cut a class loss's gradient by class, ignoring other labels."""
    has_weights = step.args[3] is not None

    def gradient(span: range, *operands: Tensor) -> Tensor:
        args, places = step.arguments(operands)[0], cut.places(span)
        own = args[2].long() - places.start
        is_inside = (args[2] != args[5]) & (own >= 0) & (own < len(places))
        args[2], args[5] = own.where(is_inside, -1), -1
        return step.op(*args)

    weights = [cut._replace(dim=0)] * has_weights
    return Way((None, cut, None, *weights, None), (cut,), gradient)


def _own_way(step: Step, slot: int | None, cut: Cut) -> Way | None:
    op, node = step.op.overloadpacket, step.form.node
    if op in (aten.index, aten.index_put) and _indices(step):
        return (_index if op is aten.index else _index_put)(step, slot, cut)
    rank = step.form.results[0].dim()
    if op in CLASS_LOSS_GRADIENTS and slot is None and cut.dim == 1 and cut.is_simple:
        return _by_class(step, cut)
    if not rank or not isinstance(dim := argument(node, "dim"), int):
        return None
    if dim % rank != cut.dim:
        return None
    if slot == 2 and op is aten.index_add and step.operands[1].meta.dim():
        return _adding(step, cut, (cut._replace(dim=0), cut))
    if slot == 2 and op is aten.scatter_add:
        is_alike = step.operands[1].meta.shape == step.operands[2].meta.shape
        return _adding(step, cut, (cut, cut)) if is_alike else None
    if slot is None and op in (aten.scatter, aten.scatter_add) and cut.is_simple:
        return _scatter(step, cut)
    if slot == 0 and op is aten.gather and cut.is_simple:
        return _gather(step, cut)
    is_stretch = op in (aten.cat, aten.slice, aten.slice_backward, aten.slice_scatter)
    is_known = is_stretch and slot is None and cut.is_simple
    return _along_its_dim(step, cut) if is_known else None


def way_for(step: Step, slot: int | None, cut: Cut) -> Way | None:
    """The way that gives ``cut`` to operand ``slot``; for None, to the first result."""
    if (way := _own_way(step, slot, cut)) is not None:
        return way
    # The table would take a dimension of size 1 for a broadcast, though most slices
    # have no part of it.
    if slot is None and step.form.results[0].size(cut.dim) == 1:
        return None
    rules, axis = step.form.rules, Axis(cut.dim, cut.outer, cut.inner)
    if (slot, axis) not in rules:
        rules[slot, axis] = rule_for(step.form.node, slot, axis)
    if (rule := rules[slot, axis]) is None:
        return None
    if any(
        axis.front or axis.back for axis in filter(None, rule.operands + rule.results)
    ):
        return None  # a shift that ``_along_its_dim`` does not know
    cuts = (
        tuple(a and cut._replace(dim=a.dim, outer=a.outer, inner=a.inner) for a in axes)
        for axes in rule
    )
    return Way(*cuts)  # type: ignore[arg-type]


def has_a_way(step: Step) -> bool:
    """Whether it can run in slices at all."""
    tensors = [(slot, each.meta) for slot, each in enumerate(step.operands)]
    return any(
        way_for(step, slot, Cut(dim, size))
        for slot, tensor in [(None, step.form.results[0]), *tensors]
        for dim, size in enumerate(tensor.shape)
        if size > 1
    )
