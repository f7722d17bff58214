"""Run a recipe, in slices if it is large."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._functorch._activation_checkpointing.memory.addresses import pinning_address
from torch._functorch._activation_checkpointing.memory.pager import this_thread
from torch._functorch._activation_checkpointing.memory.pages import Place
from torch._functorch._activation_checkpointing.session import session
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..process import pager_of
from .cuts import Cut
from .planning import Part, peak_if_whole, plan, Route, route_of, steps_behind
from .softmax import taken_apart
from .steps import Leaf, Operand, Step, Value
from .ways import sliced_call, SUM, Way, way_for


aten = torch.ops.aten
# The slices that are alive at once take at most this share of the target.
_SHARE = 1 / 8
# Under "lowest" they take this share of the recipe's leaves, or this many bytes.
_LOWEST_SHARE, _LEAST_BYTES = 1 / 2, 2**17
# A slice has a multiple of this many places, if it is large enough, for the matmuls.
_ALIGNMENT = 64


class _Running(threading.local):
    is_on = False


running = _Running()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Only the pager sees these ops, whichever modes the script has on."""
    if running.is_on:
        yield
        return
    batching = DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, this_thread, "tape", this_thread.tape)
        stack.callback(setattr, running, "is_on", False)
        this_thread.tape, running.is_on = None, True
        stack.enter_context(_disable_current_modes())
        if (current := session.current()) is not None:
            stack.enter_context(current.mode.again())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(batching))
        yield


def _budget(sinks: list[Step]) -> int:
    """A power of two, so that a little more or less free memory changes no bits."""
    behind = steps_behind(sinks)
    pager = pager_of(behind[0].device)
    if pager is None or pager.policy.limit in (None, "lowest"):
        leaves = (o for s in behind for o in s.operands if isinstance(o, Leaf))
        size = sum({leaf.key: leaf.size for leaf in leaves}.values())
        size = max(int(size * _LOWEST_SHARE), _LEAST_BYTES)
    else:
        size = int(pager.limit.target * _SHARE) + 1
    return 1 << size.bit_length() - 1


def _leaf(leaf: Leaf) -> Tensor:
    pager = pager_of((tensor := leaf.tensor).device)
    if pager is not None and pager.link.has_several_streams:
        pager.share([tensor])
    return tensor


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor


def _run_slice(
    step: Step, way: Way, span: range, operands: list[Tensor]
) -> list[Tensor]:
    if way.run is not None:
        return [way.run(span, *operands)]
    op, args, kwargs = sliced_call(step, way, span, operands)
    return pytree.tree_leaves(op(*args, **kwargs))


def _add_slice(
    step: Step, way: Way, span: range, operands: list[Tensor], total: Tensor | None
) -> Tensor:
    """For a step whose one result is a sum over the slices. Returns the total so far.

    A part is not rounded to 16 bits, since the whole sum would not be.
    """
    is_product, is_narrow = step.op is aten.mm.default, _is_narrow(step.form.results[0])
    if is_product and is_narrow and operands[0].is_cuda:
        part = torch.mm(*operands, out_dtype=torch.float32)  # type: ignore[call-overload]
        return part if total is None else total.add_(part)
    operands = list(map(_widened, operands)) if is_narrow else operands
    if total is not None and is_product:
        return total.addmm_(*operands)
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
    """Every slice uses those tensors, so they stay on the device while there is room.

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


def _run_routes(routes: list[Route], count: int, outs: dict[Step, list[Any]]) -> None:
    needed = {o for route in routes for o in route.whole if isinstance(o, Value)}
    # In a fixed order, which a set does not have.
    values = (o for s in steps_behind(r.sink for r in routes) for o in s.operands)
    whole = {o: computed(o) for o in dict.fromkeys(values) if o in needed}
    # Each sink comes right after the last step that it needs.
    order: dict[Part | Step, Way] = {}
    for route in routes:
        order |= {**route.ways, route.sink: route.way}  # type: ignore[dict-item]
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
                if part is step:
                    deliver(step, way, operands)
                else:
                    parts[part] = _run_slice(step, way, span, operands)
                del operands
    for (sink, index), total in sums.items():
        if total is not outs[sink][index]:
            outs[sink][index].copy_(total)


def _run_whole(steps: list[Step], known: dict[Value, Tensor]) -> list[Tensor]:
    """The last one's results."""
    uses = Counter(o for step in steps for o in step.operands if isinstance(o, Value))

    def operand_of(operand: Operand) -> Tensor:
        if isinstance(operand, Leaf):
            return _leaf(operand)
        uses[operand] -= 1
        return known[operand] if uses[operand] else known.pop(operand)

    for step in steps:
        args, kwargs = step.arguments(map(operand_of, step.operands))
        results = pytree.tree_leaves(step.op(*args, **kwargs))
        known.update((Value(step, index), r) for index, r in enumerate(results))
        del args, kwargs
    return results


def run(outs: dict[Step, list[Tensor]]) -> list[Step]:
    """Fill the tensors of the first sink, and of those that can share its slices.

    Returns the sinks that have run.
    """
    sinks = list(outs)
    with computing():
        budget, first = _budget(sinks), sinks[0]
        if peak_if_whole([first]) <= budget:
            results = _run_whole(steps_behind([first]), {})
        elif (found := plan(sinks, budget))[0]:
            _run_routes(*found, outs)
            return [route.sink for route in found[0]]
        elif (found := plan(others := taken_apart(sinks), budget))[0]:
            _run_routes(*found, dict(zip(others, outs.values())))
            return [sinks[others.index(route.sink)] for route in found[0]]
        else:  # its operands are computed whole, though each perhaps in slices
            is_copy = first.op is aten.alias.default
            step = first.operands[0].step if is_copy else first  # type: ignore[union-attr]
            values = {o for o in step.operands if isinstance(o, Value)}
            known = {value: computed(value) for value in values}
            results = _run_whole(list(dict.fromkeys([step, first])), known)
        for out, result in zip(outs[first], results):
            out.copy_(result)
    return [first]


def as_a_sink(value: Value) -> Step:
    """A step whose one result is that value."""
    if len(value.step.form.results) == 1:
        return value.step
    return Step.of(aten.alias.default, value.step.device, value).step


def empty_like(meta: Tensor, device: torch.device) -> Tensor:
    with computing():
        return torch.empty_like(meta, device=device)


def computed(value: Value) -> Tensor:
    run({as_a_sink(value): [out := empty_like(value.meta, value.step.device)]})
    return out


def narrowed(value: Value, dim: int, span: range) -> Value | None:
    """A recipe that computes only that stretch of ``value``, if there is one."""
    sink = Step.of(aten.alias.default, value.step.device, value).step
    cut = Cut(dim, value.meta.size(dim))
    way = way_for(sink, None, cut)
    route = way and route_of(sink, way, cut.high, float("inf"))
    if not route or any(way.run for way in route.ways.values()):
        return None
    if not all(own.places(span) for _, own in route.ways):  # a part of a ``cat``
        return None
    parts: dict[Part, Step] = {}

    def operand_of(operand: Operand, cut: Cut | None) -> Operand:
        if cut is None:
            return operand
        if isinstance(operand, Leaf):
            return Leaf(cut.take(operand.tensor, span))
        return Value(parts[operand.step, cut], operand.index)

    with computing():
        for (step, own), way in route.ways.items():
            operands = list(map(operand_of, step.operands, way.operands))
            op, args, kwargs = sliced_call(step, way, span, operands)
            parts[step, own] = Step.of(op, step.device, *args, **kwargs).step
            parts[step, own].seed = step.seed
    return operand_of(value, cut)  # type: ignore[return-value]
