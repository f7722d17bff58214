"""Decide how a recipe runs, and run it."""

from typing import Any

import torch
from torch import Tensor

from ..process import pager_of
from .computing import computing, one_at_a_time
from .cuts import Cut
from .planning import (
    leaves_behind,
    Part,
    peak_if_whole,
    plan,
    Route,
    route_of,
    steps_behind,
)
from .slices import run_in_slices, run_whole
from .softmax import taken_apart
from .steps import Leaf, Operand, Step, Value
from .ties import Grid, picks_elements
from .ways import sliced_call, way_for


aten = torch.ops.aten
# The slices that are alive at once take at most this share of the target.
_SHARE = 1 / 8
# Under "lowest" they take this share of the recipe's leaves, or this many bytes.
_LOWEST_SHARE, _LEAST_BYTES = 1 / 2, 2**17


def _budget(sinks: list[Step]) -> int:
    """The bytes that the slices may take.

    It is a power of two, so that a little more or less free memory changes no bits.
    """
    pager = pager_of(steps_behind(sinks)[0].device)
    if pager is None or pager.policy.limit in (None, "lowest"):
        size = sum({leaf.key: leaf.size for leaf in leaves_behind(sinks)}.values())
        size = max(int(size * _LOWEST_SHARE), _LEAST_BYTES)
    else:
        size = int(pager.limit.target * _SHARE) + 1
    return 1 << size.bit_length() - 1


def _kept(value: Value) -> Tensor:
    """Compute a value whole. A small one is kept, since the next run needs it too."""
    if (tensor := value.step.kept.get(value.index)) is None:
        tensor = computed(value)
        if 8 * tensor.numel() <= value.step.largest:
            value.step.kept[value.index] = tensor
    return tensor


def _run_routes(routes: list[Route], count: int, outs: dict[Step, Any]) -> None:
    needed = {o for route in routes for o in route.whole if isinstance(o, Value)}
    # The earliest first, so that each finds those before it kept.
    values = (o for s in steps_behind(r.sink for r in routes) for o in s.operands)
    whole = {o: _kept(o) for o in dict.fromkeys(values) if o in needed}
    run_in_slices(routes, count, outs, whole)


def _run(outs: dict[Step, list[Tensor]], like: Grid | None, picks: bool) -> list[Step]:
    sinks = list(outs)
    budget, first = _budget(sinks), sinks[0]
    picks |= any(map(picks_elements, steps_behind([first])))
    if like.count == 1 if like else peak_if_whole([first]) <= budget:
        results = run_whole(steps_behind([first]), {})
        if picks:
            Grid(1, 1, False).note([first], [], outs[first])
    else:
        for grid in (like, None) if like else (None,):
            for is_apart in (grid.is_apart,) if grid else (False, True):
                own = taken_apart(sinks) if is_apart else sinks
                routes, count = plan(own, budget, grid)
                if routes:
                    _run_routes(routes, count, dict(zip(own, outs.values())))
                    if picks:
                        used = Grid(routes[0].length, count, is_apart)
                        used.note([first], routes, outs[first])
                    return [sinks[own.index(route.sink)] for route in routes]
        # The sink has no axis, so it runs whole. Each of its operands may still be
        # computed in slices.
        is_copy = first.op is aten.alias.default
        step = first.operands[0].step if is_copy else first  # type: ignore[union-attr]
        values = dict.fromkeys(o for o in step.operands if isinstance(o, Value))
        known = {value: computed(value, picks) for value in values}
        results = run_whole(list(dict.fromkeys([step, first])), known)
    for out, result in zip(outs[first], results):
        out.copy_(result)
    return [first]


def run(
    outs: dict[Step, list[Tensor]], like: Grid | None = None, picks: bool = False
) -> list[Step]:
    """Fill the tensors of the first sink, and of those that can share its slices.

    Returns the sinks that have run. ``like`` and ``picks`` are explained in ``ties``.
    """
    with one_at_a_time, computing():
        done = _run(outs, like, picks)
    if (pager := pager_of(steps_behind(done)[0].device)) is not None:
        with pager.lock:
            pager.link.join()  # to the script, all this was only a read
    return done


def as_a_sink(value: Value) -> Step:
    """A step whose one result is that value."""
    if len(value.step.form.results) == 1:
        return value.step
    return Step.of(aten.alias.default, value.step.device, value).step


def empty_like(meta: Tensor, device: torch.device) -> Tensor:
    with computing():
        return torch.empty_like(meta, device=device)


def computed(value: Value, picks: bool = False) -> Tensor:
    out = empty_like(value.meta, value.step.device)
    run({as_a_sink(value): [out]}, picks=picks)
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
            with step.settings.restored():
                parts[step, own] = Step.of(op, step.device, *args, **kwargs).step
            parts[step, own].seed = step.seed
    return operand_of(value, cut)  # type: ignore[return-value]
