"""Search for the plans that trade peak memory against recomputation best.

The search builds one frontier for the graph without looking at the limit. A limit then
picks from it, so a lower limit never gives a higher peak. Plans come from four sources:

1. The partitioner's default plan, which is the frontier's upper end.
2. A sweep of target peaks. Two plans are filled up to each target: the cut points with
   the lowest peak, and the ``aggressive_recomputation`` min-cut, evicted to fit.
3. Local search: single changes to the plans found so far, while an allowance of work
   lasts. On a small graph this runs until nothing improves.
4. The plan that saves every matmul and nothing else, evicted a little at a time. The
   knapsack solvers' plans are of this kind.

A limit that falls between two plans bisects the gap, filling the lower plan and
evicting from the higher. On a large graph no single choice matters much, so it is
enough to bisect between the cut points and the default plan. Sources 2 to 4 then run
only for a limit that the cut points do not meet.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..memory_model.graph import Buffers, MemoryGraph, Phase
from ..memory_model.plan import Plan
from ..memory_model.simulator import Estimate, Simulator
from .cuts import CutPoints
from .fill import accept_candidates, CandidateFinder
from .known import KnownPlans


# ``CutPoints`` estimates peaks only roughly, so make cuts for these multiples of its
# lowest peak, and simulate each. The true lowest is nearly always in the first group.
_LOW_CUT_PEAKS, _HIGH_CUT_PEAKS = (1, 1.02, 1.05), (1.1, 1.2, 1.4, 1.7, 2, 3, 5)
# A fill or an eviction moves the peak, which the next round sees. Each round costs one
# simulation, and later ones seldom change anything.
_FILL_ROUNDS = 3
_EVICTION_ROUNDS = 4
# These narrow the gap between two plans of the frontier to 3% of itself.
_BISECTIONS = 5
# A graph of this many ops is large. Bisection there ends at this share of the peak.
_LARGE_GRAPH, _NARROW_GAP = 2500, 0.04
# Cost falls steeply just above the lowest peak, so this power crowds the targets there.
_SWEEP_SKEW = 1.5
# A simulation takes time linear in the graph. Dividing these by the number of ops gives
# sources 2 to 4 about the same time on any graph. A clock would make plans vary.
_SWEEP_WORK = 32_000
_LOCAL_SEARCH_WORK = 300_000
_EVICTION_WORK = 128_000


class _Gap(NamedTuple):
    """Two plans. Bisection tries the peaks from ``floor`` up to that of ``above``."""

    below: Estimate
    above: Estimate
    floor: int


class PeakSearch:
    def __init__(
        self,
        graph: MemoryGraph,
        default_plan: Buffers,
        aggressive_plan: Callable[[], Buffers],
        other_calls: float = 0,
        effort: int = 1,
        known: KnownPlans | None = None,
    ) -> None:
        """``effort`` multiplies the local search's allowance of work.

        A frontier that is ``known`` for a like graph is scored anew, and not searched.
        """
        self._known = known
        self.graph, self._effort = graph, effort
        self._aggressive_plan = aggressive_plan
        self._time = sum(op.cost for op in graph.ops)  # with nothing redone
        self.estimate = Simulator(graph, other_calls)
        self._candidates = CandidateFinder(graph)
        self.default = self.score(default_plan)
        # Peaks ascending and costs descending; all peaks are below the default's.
        self._frontier: list[Plan] = []
        self._searched = False
        self._has_forward = bool(graph.ops_in(Phase.FORWARD))
        self._is_large = self._has_forward and len(graph.ops) >= _LARGE_GRAPH
        # On a large graph every limit bisects the same gap, so cache the halves. Evict
        # from the default plan: with no sweep, no other plan comes from a min-cut.
        self._halve_wide = functools.cache(
            lambda gap: self._halve(gap, self._whole_range.above)
        )

    def _as_plan(self, estimate: Estimate) -> Plan:
        flops = sum(self.graph.ops[index].flops for index in estimate.redone)
        time = self._time + estimate.cost
        return Plan(estimate.saved, estimate.footprint, time, flops)

    def score(self, saved: Buffers) -> Plan:
        return self._as_plan(self.estimate(saved))

    def peak(self, plan: Plan) -> int:
        """The peak that this search minimizes, which counts the other calls too."""
        return plan.footprint.peak(self.estimate.other_calls)

    def _consider(self, estimate: Estimate) -> None:
        """Add a plan to the frontier, unless one there is as low and as fast."""
        frontier, peak, time = self._frontier, estimate.peak, self._time + estimate.cost
        start = bisect.bisect_left(frontier, peak, key=self.peak)
        end = bisect.bisect_right(frontier, peak, key=self.peak)
        if peak >= self.peak(self.default) or (end and frontier[end - 1].time <= time):
            return
        while end < len(frontier) and frontier[end].time >= time:
            end += 1
        frontier[start:end] = [self._as_plan(estimate)]

    def _fill(self, estimate: Estimate, limit: int) -> Estimate:
        """Save more, up to ``limit``. Ops with FLOPs get the room first."""
        other_calls = self.estimate.other_calls
        for flops_only in (True, False):
            margin = 0
            for _ in range(_FILL_ROUNDS):
                candidates = self._candidates(estimate, flops_only)
                room = limit - margin
                taken = accept_candidates(candidates, estimate, room, other_calls)
                if not taken:
                    break
                saved = estimate.saved.union(*(c.buffers for c in taken))
                filled = self.estimate(saved)
                if filled.peak > limit:
                    margin += filled.peak - limit
                else:
                    estimate = filled
        return estimate

    def _evict(self, estimate: Estimate, limit: int) -> Estimate | None:
        """Get under ``limit`` by giving up what is cheapest to rebuild, per byte."""
        sizes, other_calls = self.graph.sizes, self.estimate.other_calls
        for _ in range(_EVICTION_ROUNDS):
            memory, order = estimate.backward.memory, estimate.backward.order
            if (excess := estimate.peak - limit) <= 0 or not order:
                break
            # A buffer that is read before the peak would be recomputed by then, so
            # evicting it does not help, unless other calls hold it too.
            before = [] if other_calls else order[: memory.index(max(memory)) + 1]
            read = self.graph.pinned.union(*(self.graph.ops[i].inputs for i in before))
            prices = {
                buffer: self.estimate.rebuild_cost(estimate, buffer) / sizes[buffer]
                for buffer in sorted(estimate.saved - read)
                if sizes[buffer]
            }
            dropped = []
            for buffer in sorted(prices, key=prices.__getitem__):
                dropped.append(buffer)
                if (excess := excess - int(sizes[buffer] * (1 + other_calls))) <= 0:
                    break
            estimate = self.estimate(estimate.saved.difference(dropped))
        return estimate if estimate.peak <= limit else None

    @functools.cached_property
    def _cuts(self) -> CutPoints:
        return CutPoints(self.estimate)

    def _bases(self, *factors: float) -> list[Estimate]:
        """Plans that save only cut points, the lowest first."""
        lowest = self._cuts.lowest_peak
        plans = [self._cuts.plan(lowest * factor) for factor in factors] + [frozenset()]
        bases = (self.estimate(p) for p in dict.fromkeys(plans) if p is not None)
        return sorted(bases, key=lambda base: base.peak)

    def _sweep(self) -> None:
        base, *_ = bases = self._bases(*_LOW_CUT_PEAKS, *_HIGH_CUT_PEAKS)
        min_cut = self.estimate(self._aggressive_plan())
        # The min-cut recomputes costly ops that it does not list, like CPU attention.
        candidates = self._candidates(min_cut, flops_only=True)
        costly = (candidate.buffers for candidate in candidates)
        no_flops = self.estimate(min_cut.saved.union(*costly))
        for estimate in (*bases, min_cut, no_flops):
            self._consider(estimate)
        targets = min(max(_SWEEP_WORK // len(self.graph.ops), 4), 16)
        span = max(self.peak(self.default) - 1 - base.peak, 0)
        limits = {
            base.peak + int(span * (i / targets) ** _SWEEP_SKEW)
            for i in range(targets + 1)
        }
        evicted: Estimate | None = min_cut
        for limit in sorted(limits | {min_cut.peak, no_flops.peak}, reverse=True):
            evicted = evicted and self._evict(evicted, limit)
            for start in filter(None, (base, evicted)):
                self._consider(self._fill(start, limit))

    def _evict_from_matmuls(self) -> None:
        graph = self.graph
        matmuls = (b for op in graph.ops if op.flops for b in op.outputs)
        everything = self.estimate(graph.savable.intersection(matmuls))
        decrement = everything.peak * len(graph.ops) // _EVICTION_WORK + 1
        evicted: Estimate | None = everything
        while evicted is not None:
            self._consider(evicted)
            evicted = self._evict(evicted, evicted.peak - decrement)

    def _changes(self, plan: Plan) -> Iterator[Buffers]:
        """Neighbouring plans: drop or add one op's results, or move them by one op."""
        graph = self.graph
        redone = self.estimate(plan.saved).redone
        for op in (graph.ops[index] for index in redone):
            if added := graph.savable.intersection(op.outputs):
                yield plan.saved | added
                if not plan.saved.isdisjoint(op.inputs):
                    yield plan.saved.difference(op.inputs) | added
        for buffer in sorted(plan.saved - graph.pinned):
            op = graph.ops[graph.makers[buffer]]
            rest = plan.saved.difference(op.outputs)
            yield rest
            if not (earlier := graph.savable.intersection(op.inputs)) <= rest:
                yield rest | earlier

    def _local_search(self) -> None:
        allowance = self._effort * _LOCAL_SEARCH_WORK // len(self.graph.ops)
        if allowance < len(self.default.saved):
            return  # too few tries to change each saved buffer once
        tried: set[Buffers] = set()
        explored: set[Plan] = set()
        while plan := next(
            (p for p in (*self._frontier, self.default) if p not in explored), None
        ):
            explored.add(plan)
            for saved in self._changes(plan):
                if len(tried) >= allowance:
                    return
                if saved not in tried:
                    tried.add(saved)
                    self._consider(self.estimate(saved))

    def _halve(self, gap: _Gap, richer: Estimate) -> tuple[_Gap, _Gap]:
        """Find a plan for the middle of ``gap``, and return the gaps on either side."""
        below, above, floor = gap
        probe = (floor + above.peak) // 2
        starts = filter(None, (below, self._evict(richer, probe)))
        found = [self._fill(start, probe) for start in starts]
        best = min(
            (e for e in (below, *found) if e.peak >= below.peak), key=lambda e: e.cost
        )
        return _Gap(below, best, min(floor, best.peak - 1)), _Gap(best, above, probe)

    @functools.cached_property
    def _low_base(self) -> Estimate:
        return self._bases(*_LOW_CUT_PEAKS)[0]

    @functools.cached_property
    def _whole_range(self) -> _Gap:
        base, default = self._low_base, self.estimate(self.default.saved)
        lowest = self._fill(base, base.peak) if base.peak < default.peak else default
        return _Gap(lowest, default, lowest.peak)

    def sparest(self) -> Plan:
        """The lowest plan that saves only cut points, with no fill."""
        return self._as_plan(self._low_base)

    def low(self) -> Plan:
        """The lowest plan that is quick to find. A large graph may have a lower one."""
        if self._is_large:
            return self._as_plan(self._whole_range.below)
        return self.frontier()[0]

    def _search(self) -> None:
        known, other_calls = self._known, self.estimate.other_calls
        if plans := known and known.for_graph(self.graph, other_calls):
            for saved in plans:
                self._consider(self.estimate(saved))
            return
        self._sweep()
        self._local_search()
        self._evict_from_matmuls()
        if known is not None:
            known.add(self.graph, other_calls, (p.saved for p in self._frontier))

    def frontier(self) -> list[Plan]:
        """From the lowest peak that was found up to the default plan."""
        if not self._searched and self._has_forward:
            self._searched = True
            self._search()
        return [*self._frontier, self.default]

    def best_under(self, limit: int) -> Plan | None:
        """The cheapest plan found whose peak is at most ``limit``."""
        if limit >= self.peak(self.default):
            return self.default
        # The limit only picks which half to enter, never the peaks that are tried. That
        # keeps the peak monotone in the limit.
        if self._is_large and limit >= self.peak(self.low()):
            gap = self._whole_range
            while gap.above.peak - gap.floor > max(_NARROW_GAP * gap.floor, 1):
                lower, upper = self._halve_wide(gap)
                gap = upper if upper.below.peak <= limit else lower
            return self._as_plan(gap.below)
        frontier = self.frontier()
        place = bisect.bisect_right(frontier, limit, key=self.peak)
        if place == 0:
            return None
        below, above = (self.estimate(p.saved) for p in frontier[place - 1 : place + 1])
        gap = _Gap(below, above, below.peak)
        for _ in range(_BISECTIONS):
            lower, upper = self._halve(gap, gap.above)
            gap = upper if upper.below.peak <= limit else lower
        return self._as_plan(gap.below)
