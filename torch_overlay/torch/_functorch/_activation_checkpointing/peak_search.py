"""Search for the plans that trade peak memory against recomputation best.

The search does not look at the limit. It builds one frontier for the graph, and a limit
then picks from it, so a lower limit can never give a higher peak. The frontier comes
from four sources, each plan scored by ``PeakEstimator``:

1. The partitioner's default plan, which is the frontier's upper end.
2. A ladder of peaks. At each rung the knapsack fills the room above two plans: the cut
   points of the lowest peak, and the partitioner's leanest min-cut, pared down to fit.
3. Single changes to the plans found so far, while a fixed allowance of work lasts.
   On a small graph this runs until nothing improves; a large one gets few or none.
4. The plan that saves every matmul and nothing else, pared down in small steps. The
   knapsack solvers' plans are of this kind.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple, TYPE_CHECKING

from .peak_cuts import CutPoints
from .peak_estimate import PeakEstimator
from .peak_fill import accept_offers, find_offers


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .peak_estimate import Estimate
    from .peak_graph import PeakGraph


# Cuts are made for these multiples of the lowest peak that cuts alone can reach.
_CUT_PEAKS = (1, 1.02, 1.05, 1.1, 1.2, 1.4, 1.7, 2, 3, 5)
_FILL_ROUNDS = 3
_SHED_ROUNDS = 4
_BISECTIONS = 5
# Divided by the number of ops, these give the rungs, the steps and the single changes.
_LADDER_WORK = 32_000
_PARING_WORK = 128_000
_POLISH_WORK = 1_000_000


class Plan(NamedTuple):
    peak: int
    cost: float
    saved: frozenset[int]


class PeakSearch:
    def __init__(
        self,
        graph: PeakGraph,
        default_plan: frozenset[int],
        lean_plan: Callable[[], frozenset[int]],
    ) -> None:
        self.graph = graph
        self._lean_plan = lean_plan
        self.estimate = PeakEstimator(graph)
        self.default = self._as_plan(self.estimate(default_plan))
        # Peaks ascending and costs descending; all peaks are below the default's.
        self._frontier: list[Plan] = []
        self._searched = False

    @staticmethod
    def _as_plan(estimate: Estimate) -> Plan:
        return Plan(estimate.peak, estimate.cost, estimate.saved)

    def _consider(self, estimate: Estimate) -> None:
        frontier, plan = self._frontier, self._as_plan(estimate)
        end = bisect.bisect_right(frontier, plan.peak, key=lambda p: p.peak)
        if plan.peak >= self.default.peak or (
            end and frontier[end - 1].cost <= plan.cost
        ):
            return
        start = end - 1 if end and frontier[end - 1].peak == plan.peak else end
        while end < len(frontier) and frontier[end].cost >= plan.cost:
            end += 1
        frontier[start:end] = [plan]

    def _fill(self, estimate: Estimate, limit: int) -> Estimate:
        """Use the room under ``limit``. Each round sees the room that the last made."""
        for flops_only in (True, False):
            margin = 0
            for _ in range(_FILL_ROUNDS):
                offers = find_offers(self.graph, estimate, flops_only)
                if not (taken := accept_offers(offers, estimate, limit - margin)):
                    break
                filled = self.estimate(
                    estimate.saved.union(*(o.buffers for o in taken))
                )
                if filled.peak > limit:
                    margin += filled.peak - limit
                else:
                    estimate = filled
        return estimate

    def _shed(self, estimate: Estimate, limit: int) -> Estimate | None:
        """Get under ``limit`` by giving up what is cheapest to rebuild, per byte."""
        sizes = self.graph.sizes
        for _ in range(_SHED_ROUNDS):
            memory, order = estimate.backward.memory, estimate.backward.order
            if (excess := estimate.peak - limit) <= 0 or not order:
                break
            # Dropping what is read before the peak would only have it rebuilt by then.
            before = order[: memory.index(max(memory)) + 1]
            read = self.graph.pinned.union(*(self.graph.ops[i].inputs for i in before))
            prices = {
                buffer: self.estimate.rebuild_cost(estimate, buffer) / sizes[buffer]
                for buffer in sorted(estimate.saved - read)
                if sizes[buffer]
            }
            dropped = []
            for buffer in sorted(prices, key=prices.__getitem__):
                dropped.append(buffer)
                if (excess := excess - sizes[buffer]) <= 0:
                    break
            estimate = self.estimate(estimate.saved.difference(dropped))
        return estimate if estimate.peak <= limit else None

    def _climb(self) -> None:
        cuts = CutPoints(self.estimate)
        lowest = cuts.lowest_peak()
        plans = dict.fromkeys(cuts.plan(lowest * factor) for factor in _CUT_PEAKS)
        bases = [self.estimate(plan) for plan in plans if plan is not None]
        base = min(bases, key=lambda base: base.peak)
        lean = self.estimate(self._lean_plan())
        # The min-cut redoes costly ops that it does not know, such as CPU attention.
        offers = find_offers(self.graph, lean, flops_only=True)
        no_flops = self.estimate(lean.saved.union(*(o.buffers for o in offers)))
        for estimate in (*bases, lean, no_flops):
            self._consider(estimate)
        rungs = min(max(_LADDER_WORK // len(self.graph.ops), 4), 16)
        span = max(self.default.peak - 1 - base.peak, 0)
        limits = {base.peak + int(span * (i / rungs) ** 1.5) for i in range(rungs + 1)}
        pared: Estimate | None = lean
        for limit in sorted(limits | {lean.peak, no_flops.peak}, reverse=True):
            pared = pared and self._shed(pared, limit)
            for start in filter(None, (base, pared)):
                self._consider(self._fill(start, limit))

    def _pare_matmuls(self) -> None:
        graph = self.graph
        matmuls = (b for op in graph.ops if op.flops for b in op.outputs)
        everything = self.estimate(graph.savable.intersection(matmuls))
        step = everything.peak * len(graph.ops) // _PARING_WORK + 1
        pared: Estimate | None = everything
        while pared is not None:
            self._consider(pared)
            pared = self._shed(pared, pared.peak - step)

    def _changes(self, plan: Plan) -> Iterator[frozenset[int]]:
        """Drop one op's results, add another's, or move a saved result one op on."""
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

    def _polish(self) -> None:
        allowance = _POLISH_WORK // len(self.graph.ops)
        if allowance < len(self.default.saved):
            return  # too few to go once round a plan
        tried: set[frozenset[int]] = set()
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

    def frontier(self) -> list[Plan]:
        """From the lowest peak that was found up to the default plan."""
        if not self._searched and any(op.in_forward for op in self.graph.ops):
            self._searched = True
            self._climb()
            self._polish()
            self._pare_matmuls()
        return [*self._frontier, self.default]

    def best_under(self, limit: int) -> Plan | None:
        """The cheapest plan found whose peak is at most ``limit``."""
        if limit >= self.default.peak:
            return self.default
        frontier = self.frontier()
        place = bisect.bisect_right(frontier, limit, key=lambda plan: plan.peak)
        if place == 0:
            return None
        # Bisect the gap to the next plan. The probes depend on the limit only through
        # the side taken, which keeps the peak monotone in the limit.
        below, above = (self.estimate(p.saved) for p in frontier[place - 1 : place + 1])
        floor = below.peak
        for _ in range(_BISECTIONS):
            probe = (floor + above.peak) // 2
            starts = filter(None, (below, self._shed(above, probe)))
            found = [self._fill(start, probe) for start in starts]
            best = min(
                (e for e in (below, *found) if e.peak >= below.peak),
                key=lambda e: e.cost,
            )
            if best.peak <= limit:
                below, floor = best, probe
            else:
                above, floor = best, min(floor, best.peak - 1)
        return self._as_plan(below)
