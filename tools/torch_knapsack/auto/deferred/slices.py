"""Run the steps of a recipe, slice by slice or whole."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.memory.addresses import pinning_address
from torch._functorch._activation_checkpointing.memory.pager import this_thread
from torch._functorch._activation_checkpointing.memory.pages import Place
from torch.utils import _pytree as pytree

from ..process import pager_of
from .cuts import Cut
from .planning import Part, peak_if_whole, Route
from .steps import Leaf, Operand, Step, Value
from .ways import sliced_call, SUM, Way


aten = torch.ops.aten
# A slice has a multiple of this many places, if it is large enough, for the matmuls.
_ALIGNMENT = 64


def _leaf(leaf: Leaf) -> Tensor:
    pager = pager_of((tensor := leaf.tensor).device)
    if pager is not None and pager.link.has_several_streams:
        pager.share([tensor])
    return tensor


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor


def _has_wide_products(tensor: Tensor) -> bool:
    """Whether a matmul of its 16-bit type can return float32."""
    if not tensor.is_cuda or torch.version.hip or "dtype" not in aten.mm.overloads():
        return False
    is_old = torch.cuda.get_device_capability(tensor.device) < (8, 0)
    return tensor.dtype == torch.float16 or not is_old


def _run_slice(
    step: Step, way: Way, span: range, operands: list[Tensor]
) -> list[Tensor]:
    if way.run is not None:
        return [way.run(span, *operands)]
    op, args, kwargs = sliced_call(step, way, span, operands)
    return pytree.tree_leaves(op(*args, **kwargs))


def _add_rows(total: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Add a slice of an embedding's gradient. Its own op would make a whole table."""
    rows, indices = rows.reshape(-1, total.size(1)), indices.flatten()
    if total.is_cpu:  # each device has another op that adds in a fixed order
        total.index_add_(0, indices, rows)
    else:
        total.index_put_((indices,), rows, accumulate=True)
    if padding >= 0:
        total[padding].zero_()
    return total


def _add_slice(
    step: Step, way: Way, span: range, operands: list[Tensor], total: Tensor | None
) -> Tensor:
    """Add one slice's part to ``total``, for a step whose result is a sum over slices.

    A part is not rounded to 16 bits, since the whole sum would not be.
    """
    is_product, is_narrow = step.op is aten.mm.default, _is_narrow(step.form.results[0])
    if is_product and is_narrow and _has_wide_products(operands[0]):
        part = torch.mm(*operands, out_dtype=torch.float32)  # type: ignore[call-overload]
        return part if total is None else total.add_(part)
    operands = list(map(_widened, operands)) if is_narrow else operands
    if total is not None and is_product:
        return total.addmm_(*operands)
    if total is not None and step.op is aten.embedding_dense_backward.default:
        return _add_rows(total, operands[0], operands[1], step.args[3])
    if total is not None and way.adds_to_the_first:
        args, kwargs = step.arguments([total, *operands[1:]])
        return getattr(aten, f"{step.op.overloadpacket.__name__}_")(*args, **kwargs)
    if way.run is not None:
        part = way.run(span, *operands)
    else:
        args, kwargs = step.arguments(operands)
        if is_narrow and kwargs.get("dtype"):
            kwargs["dtype"] = torch.float32
        part = step.op(*args, **kwargs)
    return part if total is None else total.add_(part)


def _spans(length: int, count: int) -> Iterator[range]:
    size = -(-length // count)
    size -= size % _ALIGNMENT if size > 4 * _ALIGNMENT else 0
    return (range(start, min(start + size, length)) for start in range(0, length, size))


@contextlib.contextmanager
def _as_one_op(outs: list[Tensor], leaves: list[Tensor], size: int) -> Iterator[None]:
    """Pin the tensors that every slice uses, as far as there is room.

    ``size`` is what the slices themselves take.
    """
    pins, before = [], this_thread.is_slicing
    if (pager := pager_of(outs[0].device)) is not None:
        with pager.lock:
            pages, left = pager.pages_of([*outs, *leaves]), pager.target - size
            if pager.guide is not None:
                pager.guide.use(pages)
            for page in sorted(pages, key=lambda page: page.place is Place.EVICTED):
                if not pager.is_lowest and page.size <= left and pager.fetch(page):
                    pins.append(pinning_address(0, page))
                    left -= page.size
    this_thread.is_slicing = True
    try:
        yield
    finally:
        this_thread.is_slicing = before
        pins.clear()


def run_in_slices(
    routes: list[Route], count: int, outs: dict[Step, Any], whole: dict[Value, Tensor]
) -> None:
    """Fill each sink's ``outs``. ``whole`` has the values that are not sliced."""
    # Each sink comes right after the last step that it needs.
    order: dict[Part | Step, Way] = {}
    for route in routes:
        order.update(route.ways.items())
        order[route.sink] = route.way
    work = [(p[0] if isinstance(p, tuple) else p, p, way) for p, way in order.items()]
    uses = Counter(
        (operand.step, cut)
        for step, _, way in work
        for operand, cut in zip(step.operands, way.operands)
        if isinstance(operand, Value) and cut is not None
    )
    leaves = {o: _leaf(o) for s, *_ in work for o in s.operands if isinstance(o, Leaf)}
    sums: dict[tuple[Step, int], Tensor] = {}

    def operand_of(operand: Operand, cut: Cut | None) -> Tensor:
        if isinstance(operand, Leaf):
            return leaves[operand] if cut is None else cut.take(leaves[operand], span)
        if cut is None:
            return whole[operand]
        left[part := (operand.step, cut)] -= 1
        return (parts[part] if left[part] else parts.pop(part))[operand.index]

    def deliver(sink: Step, way: Way, operands: list[Tensor]) -> None:
        if len(way.results) == 1 and way.results[0].dim == SUM:
            out, total = outs[sink][0], sums.get((sink, 0))
            if total is None and sink.op is aten.mm.default and not _is_narrow(out):
                total = torch.mm(*operands, out=out)
            else:
                total = _add_slice(sink, way, span, operands, total)
            is_apart = total is not out and total.dtype == out.dtype
            sums[sink, 0] = out.copy_(total) if is_apart else total
            return
        results = _run_slice(sink, way, span, operands)
        for index, (cut, result) in enumerate(zip(way.results, results)):
            if cut.dim != SUM:
                target = cut.view(outs[sink][index], span)
                target.copy_(result.reshape(target.shape))
            elif (total := sums.get((sink, index))) is None:
                sums[sink, index] = _widened(result)
            else:
                total.add_(result)

    sinks = [route.sink for route in routes]
    size = 2 * peak_if_whole(sinks) // count
    filled = [out for sink in sinks for out in outs[sink]]
    with _as_one_op(filled, [*leaves.values(), *whole.values()], size):
        for span in _spans(routes[0].length, count):
            left, parts = uses.copy(), dict[Any, list[Tensor]]()
            for step, part, way in work:
                operands = list(map(operand_of, step.operands, way.operands))
                with step.settings.restored():
                    if part is step:
                        deliver(step, way, operands)
                    else:
                        parts[part] = _run_slice(step, way, span, operands)
                del operands
    for (sink, index), total in sums.items():
        if total is not outs[sink][index]:
            outs[sink][index].copy_(total)


def run_whole(steps: list[Step], known: dict[Value, Tensor]) -> list[Tensor]:
    """Run the steps with no slicing, and return the results of the last."""
    uses = Counter(o for step in steps for o in step.operands if isinstance(o, Value))

    def operand_of(operand: Operand) -> Tensor:
        if isinstance(operand, Leaf):
            return _leaf(operand)
        uses[operand] -= 1
        return known[operand] if uses[operand] else known.pop(operand)

    for step in steps:
        args, kwargs = step.arguments(map(operand_of, step.operands))
        with step.settings.restored():
            results = pytree.tree_leaves(step.op(*args, **kwargs))
        known.update((Value(step, index), r) for index, r in enumerate(results))
        del args, kwargs
    return results
