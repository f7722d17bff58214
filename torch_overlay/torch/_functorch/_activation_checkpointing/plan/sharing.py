"""Choose a plan for each graph, so that every moment of the step fits.

This is a multiple-choice knapsack with one capacity for each moment. It is solved
greedily, by time saved per byte. Each graph fills what is left when it recompiles.
"""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..memory_model.plan import Footprint, Plan
from .measured import Moment, Outside


class Mix(NamedTuple):
    """Of ``live`` calls that wait at once, all but the first ``calls`` run ``first``.

    One plan for all of a model's n blocks could only move the peak n tensors at a time.
    """

    calls: int
    live: int
    first: Plan


class Share(NamedTuple):
    plan: Plan
    mix: Mix | None = None

    def mean(self, of: Callable[[Plan], float]) -> float:
        """The average over the graph's calls."""
        if self.mix is None:
            return of(self.plan)
        part = self.mix.calls / self.mix.live
        return part * of(self.plan) + (1 - part) * of(self.mix.first)

    @property
    def time(self) -> float:
        """The time of an average call."""
        return self.mean(lambda plan: plan.time)


class _Role(NamedTuple):
    """What one graph does at a moment."""

    waiting: int
    is_running: bool
    in_backward: bool

    def bytes_of(self, footprint: Footprint, mix: Mix | None) -> int:
        size = self.waiting * footprint.held
        if mix is not None and self.waiting >= mix.calls:
            held, footprint = mix.calls * footprint.held, mix.first.footprint
            size = held + (self.waiting - mix.calls) * footprint.held
        if self.is_running:
            size += footprint.backward if self.in_backward else footprint.forward
        return size


class Sharing:
    """The bytes at each moment, kept up to date while ``shares`` change."""

    def __init__(
        self, moments: Mapping[Moment, Outside], shares: Mapping[str, Share], limit: int
    ) -> None:
        self.shares, self._limit = dict(shares), limit
        self._roles: dict[str, dict[_Role, list[Moment]]] = {g: {} for g in shares}
        self._used = {moment: outside.size for moment, outside in moments.items()}
        for moment in moments:
            waiting = dict(moment.waiting)
            for graph in moment.graphs():
                runs = graph == moment.running
                role = _Role(waiting.get(graph, 0), runs, runs and moment.in_backward)
                self._roles[graph].setdefault(role, []).append(moment)
        for graph, share in shares.items():
            self._count(graph, share, 1)

    def _count(self, graph: str, share: Share, sign: int) -> None:
        for role, moments in self._roles[graph].items():
            size = role.bytes_of(share.plan.footprint, share.mix)
            for moment in moments:
                self._used[moment] += sign * size

    def choose(self, graph: str, share: Share) -> None:
        self._count(graph, self.shares[graph], -1)
        self._count(graph, share, 1)
        self.shares[graph] = share

    def peak(self) -> int:
        return max(self._used.values(), default=0)

    def peak_with_calls(self) -> int:
        """The peak of the moments that a plan has any say in."""
        return max(
            (n for moment, n in self._used.items() if moment.graphs()), default=0
        )

    def other_calls(self, graph: str) -> int:
        """The most calls of ``graph`` that wait while it runs."""
        return max((r.waiting for r in self._roles[graph] if r.is_running), default=0)

    def excess(self, graph: str) -> Callable[[Footprint, Mix | None], int]:
        """A function that gives the bytes over the limit if only ``graph`` changes."""
        plan, mix = self.shares[graph]
        others = {
            role: max(map(self._used.__getitem__, moments))
            - role.bytes_of(plan.footprint, mix)
            for role, moments in self._roles[graph].items()
        }

        def excess(footprint: Footprint, mix: Mix | None) -> int:
            used = (n + role.bytes_of(footprint, mix) for role, n in others.items())
            return max(used, default=0) - self._limit

        return excess

    def _excesses(self, graph: str, shares: Sequence[Share]) -> list[int]:
        excess = self.excess(graph)
        return [excess(plan.footprint, mix) for plan, mix in shares]

    def lower(self, options: Mapping[str, Sequence[Share]]) -> None:
        """Give each graph in turn the plan that makes its own fullest moment lowest."""
        for _ in range(3):  # a graph's best plan depends little on the others'
            for graph, shares in options.items():
                shares = [self.shares[graph], *shares]
                excesses = self._excesses(graph, shares)
                self.choose(graph, shares[excesses.index(min(excesses))])

    def _best_upgrade(self, graph: str, shares: Sequence[Share]) -> tuple[float, int]:
        """The most time saved per byte by a share that fits, and its index."""
        now = self.shares[graph]
        before, *after = self._excesses(graph, [now, *shares])
        rates = (
            ((now.time - share.time) / max(excess - before, 1), index)
            for index, (share, excess) in enumerate(zip(shares, after))
            if excess <= 0 and share.time < now.time
        )
        return max(rates, default=(0.0, -1))

    def spend(
        self, options: Mapping[str, Sequence[Share]], calls: Mapping[str, int]
    ) -> None:
        """Move to faster plans while they fit. ``calls`` are those of one step."""
        graphs = list(options)
        queue = [(-math.inf, number) for number in range(len(graphs))]
        while queue:
            _, number = heapq.heappop(queue)
            graph = graphs[number]
            rate, index = self._best_upgrade(graph, options[graph])
            if index < 0:
                continue
            # Rates only fall as the room shrinks, so those in the queue are bounds.
            if not queue or -rate * calls[graph] <= queue[0][0]:
                self.choose(graph, options[graph][index])
            heapq.heappush(queue, (-rate * calls[graph], number))

    def mix(self, graph: str, plans: Sequence[Plan], first: Plan) -> None:
        """Give some calls a plan that is too large for all of them, if that pays."""
        live, excess = self.other_calls(graph) + 1, self.excess(graph)
        mixes = [Mix(calls, live, first) for calls in range(live - 1, 0, -1)]
        best = self.shares[graph]
        for plan in plans:
            mix = next((m for m in mixes if excess(plan.footprint, m) <= 0), None)
            if mix is not None and Share(plan, mix).time < best.time:
                best = Share(plan, mix)
        self.choose(graph, best)
