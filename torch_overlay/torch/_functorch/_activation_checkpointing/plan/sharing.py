"""Choose a plan for each graph, so that every moment of the step fits.

This is a multiple-choice knapsack with one capacity for each moment. It is solved
greedily, by time saved per byte. Each graph fills what is left when it recompiles.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..memory_model.plan import Footprint, Plan
from .measured import Moment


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
        """Of an average call."""
        return self.mean(lambda plan: plan.time)


class Outside(NamedTuple):
    """What is held at a moment beside the calls' own memory."""

    size: int
    # How far the running pass went over its forecast. Only a forecast is charged this.
    model_error: int = 0
    gradients: int = 0  # among ``size``
    # What an optimizer adds to ``size`` if there is room for it to step whole.
    optional: int = 0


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
        self._moments, self.shares, self._limit = moments, dict(shares), limit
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

    def _error(self, role: _Role, moment: Moment, is_exact: bool) -> int:
        return self._moments[moment].model_error * (role.is_running and not is_exact)

    def _bytes(self, role: _Role, moment: Moment, share: Share) -> int:
        size = role.bytes_of(share.plan.footprint, share.mix)
        return size + self._error(role, moment, share.plan.is_exact)

    def _count(self, graph: str, share: Share, sign: int) -> None:
        for role, moments in self._roles[graph].items():
            for moment in moments:
                self._used[moment] += sign * self._bytes(role, moment, share)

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

    def level_at(self, moment: Moment) -> int:
        return self._used.get(moment, 0)

    def fullest(self) -> Moment:
        return max(self._used, key=self._used.__getitem__)

    def other_calls(self, graph: str) -> int:
        """The most calls of ``graph`` that wait while it runs."""
        return max((r.waiting for r in self._roles[graph] if r.is_running), default=0)

    def _others(self, graph: str, is_exact: bool) -> dict[_Role, int]:
        """For each role of ``graph``, the most bytes that are not its own."""
        now = self.shares[graph]
        return {
            role: max(
                self._used[m]
                - self._bytes(role, m, now)
                + self._error(role, m, is_exact)
                for m in moments
            )
            for role, moments in self._roles[graph].items()
        }

    def _over(self, others: Mapping[_Role, int], *call: Any) -> int:
        used = (size + role.bytes_of(*call) for role, size in others.items())
        return max(used, default=0) - self._limit

    def excess(
        self, graph: str, is_exact: bool, mix: Mix | None
    ) -> Callable[[Footprint], int]:
        """By how much a footprint of ``graph`` passes the limit, if the others stay."""
        others = self._others(graph, is_exact)
        return lambda footprint: self._over(others, footprint, mix)

    def _excesses(self, graph: str, shares: Sequence[Share]) -> list[int]:
        kinds = {share.plan.is_exact for share in shares}
        others = {is_exact: self._others(graph, is_exact) for is_exact in kinds}
        return [
            self._over(others[s.plan.is_exact], s.plan.footprint, s.mix) for s in shares
        ]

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
        live = self.other_calls(graph) + 1
        counts = range(live - 1, 0, -1)
        self.improve(
            graph, ([Share(p, Mix(n, live, first)) for n in counts] for p in plans)
        )

    def improve(self, graph: str, ladders: Iterable[Sequence[Share]]) -> None:
        """Take the fastest share that fits, if it is faster than the present one.

        Along each of the ``ladders``, shares get slower and smaller.
        """
        others = {flag: self._others(graph, flag) for flag in (False, True)}

        def fits(share: Share) -> bool:
            plan, mix = share
            return self._over(others[plan.is_exact], plan.footprint, mix) <= 0

        best = self.shares[graph]
        for ladder in ladders:
            if ladder and ladder[0].time < best.time:
                index = bisect.bisect_left(ladder, True, key=fits)
                best = min([best, *ladder[index : index + 1]], key=lambda s: s.time)
        self.choose(graph, best)
