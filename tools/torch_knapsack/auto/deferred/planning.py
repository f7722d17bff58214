"""Choose the axis along which a recipe runs, and the number of its slices.

Both depend only on the shapes and the limit, so that two runs give the same bits.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .cuts import Cut, possible_cuts
from .steps import Leaf, Operand, Step, Value
from .ways import SUM, Way, way_for


# A step, and the cut of its first result.
Part = tuple[Step, Cut]
# Slicing by rows changes the order of sums only in the weights' own gradients, and not
# in all that follows. So it is preferred, unless it reads this many times as much.
_FAVOUR = 4


class Route(NamedTuple):
    """One sink's way, and that of each step behind it, the earliest first."""

    sink: Step
    way: Way
    # The length of the axis.
    length: int
    ways: dict[Part, Way]
    # The operands that are needed whole.
    whole: set[Operand]

    @property
    def whole_bytes(self) -> int:
        """What every slice reads or writes in full."""
        results = zip(self.sink.form.results, self.way.results)
        sums = sum(result.nbytes for result, cut in results if cut.dim == SUM)
        return sum(operand.meta.nbytes for operand in self.whole) + 2 * sums


# No function here is a closure that calls itself. That would be a cycle, and would keep
# the recipe's tensors alive until the garbage collector ran.
def _visit(step: Step, found: dict[Step, None]) -> None:
    for operand in step.operands:
        if isinstance(operand, Value) and operand.step not in found:
            _visit(operand.step, found)
    found[step] = None


def steps_behind(sinks: Iterable[Step]) -> list[Step]:
    """The steps that the sinks need, and the sinks themselves, the earliest first."""
    found: dict[Step, None] = {}
    for sink in sinks:
        _visit(sink, found)
    return list(found)


def leaves_behind(sinks: Iterable[Step]) -> list[Leaf]:
    """The leaves that the sinks need, each once, the earliest first."""
    operands = (o for step in steps_behind(sinks) for o in step.operands)
    return list(dict.fromkeys(o for o in operands if isinstance(o, Leaf)))


def peak_if_whole(sinks: list[Step]) -> int:
    """The most bytes that the steps behind the sinks would hold at once."""
    steps, changes = steps_behind(sinks), dict[Step, int]()
    last_users = {o.step: s for s in steps for o in s.operands if isinstance(o, Value)}
    level = peak = 0
    for step in steps:
        size = sum(result.nbytes for result in step.form.results)
        if step.op.is_view and isinstance(step.operands[0], Value):
            size = min(size, step.operands[0].meta.nbytes)  # it keeps its base alive
        # A kernel may first copy its operands into the widest of their types.
        metas = [operand.meta for operand in step.operands]
        widest = max(meta.itemsize for meta in (*metas, step.form.results[0]))
        casts = sum(meta.numel() * widest for meta in metas if meta.itemsize < widest)
        peak = max(peak, (level := level + size) - size * step.op.is_view + casts)
        user = last_users.get(step, step)
        changes[user] = changes.get(user, 0) + size
        level -= changes.get(step, 0)
    return peak


def _follow(step: Step, way: Way, route: Route, budget: float) -> bool:
    for operand, cut in zip(step.operands, way.operands):
        if cut is None:
            route.whole.add(operand)
        if isinstance(operand, Leaf):
            continue
        if cut is None:
            if operand.meta.nbytes > budget:
                return False
        elif (operand.step, cut) not in route.ways:
            own = way_for(operand.step, None, cut)
            if not (own and own.results[operand.index] == cut):
                return False
            if not _follow(operand.step, own, route, budget):
                return False
            route.ways[operand.step, cut] = own
    return True


def route_of(sink: Step, way: Way, length: int, budget: float) -> Route | None:
    """The route that gives the sink that way; None if a large value cannot follow."""
    route = Route(sink, way, length, {}, set())
    return route if _follow(sink, way, route, budget) else None


def _routes(sink: Step, behind: list[Step], budget: float) -> Iterator[Route]:
    shapes = {tuple(result.shape) for step in behind for result in step.form.results}
    masks = list(dict.fromkeys(step.counts for step in behind if step.counts))
    tensors = [(n, o.meta) for n, o in enumerate(sink.operands) if isinstance(o, Value)]
    seen = set()
    for slot, tensor in [(None, sink.form.results[0]), *tensors]:
        for cut in possible_cuts(tensor.shape, shapes, masks):
            way = way_for(sink, slot, cut)
            if way is not None and way[:2] not in seen:
                seen.add(way[:2])
                if route := route_of(sink, way, cut.high, budget):
                    yield route


def _cuts_a_weight(route: Route) -> bool:
    ways = [(route.sink, route.way), *((s, way) for (s, _), way in route.ways.items())]
    return any(
        cut is not None and isinstance(operand, Leaf) and operand.is_parameter
        for step, way in ways
        for operand, cut in zip(step.operands, way.operands)
    )


def plan(sinks: list[Step], budget: int, grid: Any = None) -> tuple[list[Route], int]:
    """Routes along one axis, for the first sink and those that can share its slices.

    Also returns the number of slices. There are no routes if the first sink has none.
    With a ``ties.Grid``, the slices are that one's.
    """
    behind, peak = steps_behind(sinks), peak_if_whole(sinks)

    def cost(route: Route) -> tuple[int, int, int]:
        # Runs of rows have to be copied together, so a plain stretch is the better.
        runs = sum(cut.outer > 1 for _, cut in route.ways)
        whole = route.whole_bytes * (_FAVOUR if _cuts_a_weight(route) else 1)
        return max(peak // route.length, budget), whole, runs

    found = _routes(sinks[0], behind, budget)
    found = filter(grid.allows, found) if grid else found
    if (first := min(found, key=cost, default=None)) is None:
        return [], 1
    routes = [first]
    for sink in sinks[1:]:
        alike = (r for r in _routes(sink, behind, budget) if r.length == first.length)
        shared = {len(route.ways.keys() & first.ways.keys()): route for route in alike}
        if max(shared, default=0):
            routes.append(shared[max(shared)])
    return routes, grid.count if grid else min(-(-peak // budget), first.length)
