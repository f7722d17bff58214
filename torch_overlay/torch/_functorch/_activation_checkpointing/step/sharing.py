"""Choose a plan for each graph, so that every moment of the step fits the limit.

This is a multiple-choice knapsack with one capacity for each moment. It is solved
greedily, by time spared per byte. Each graph then fills what is left when it
recompiles.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from ..memory_model.simulator import Footprint


class Mix(NamedTuple):
    """Only the first ``calls`` of those ``live`` take a plan. The rest stay lean.

    One plan for all of a model's blocks moves the peak in steps of as many tensors.
    """

    calls: int
    live: int
    lean: Choice


class Choice(NamedTuple):
    """One plan for one graph."""

    footprint: Footprint
    time: float
    flops_redone: float
    # Whether the footprint is the backend's own, and not the model's estimate of it.
    is_exact: bool = True
    mix: Mix | None = None

    def mean(self, field: str) -> float:
        """The time or the FLOPs of an average call."""
        if self.mix is None:
            return getattr(self, field)
        share = self.mix.calls / self.mix.live
        return share * getattr(self, field) + (1 - share) * getattr(
            self.mix.lean, field
        )


class Moment(NamedTuple):
    """Which calls take memory at some point of the step."""

    # Each graph with calls that await their backward, and how many.
    waiting: tuple[tuple[Hashable, int], ...] = ()
    # The graph that is running, if one is, and which of its passes.
    running: Hashable = None
    in_backward: bool = False

    def bytes_of(self, graph: Hashable, footprint: Footprint, mix: Mix | None) -> int:
        waiting = dict(self.waiting).get(graph, 0)
        size = waiting * footprint.held
        if mix is not None and waiting >= mix.calls:
            held, footprint = mix.calls * footprint.held, mix.lean.footprint
            size = held + (waiting - mix.calls) * footprint.held
        if graph == self.running:
            size += footprint.backward if self.in_backward else footprint.forward
        return size

    def graphs(self) -> list[Hashable]:
        running = [] if self.running is None else [self.running]
        return list(dict.fromkeys([*(graph for graph, _ in self.waiting), *running]))


class Outside(NamedTuple):
    """What is held at a moment beside the calls' own memory."""

    size: int
    # How far the running pass went over its estimate.
    model_error: int = 0


class Sharing:
    def __init__(
        self, moments: dict[Moment, Outside], chosen: dict[Hashable, Choice], limit: int
    ) -> None:
        self.moments, self.chosen, self.limit = moments, dict(chosen), limit
        # For each graph, the moments that it is part of, by what it does in them.
        self._roles: dict[Hashable, dict[Moment, list[Moment]]] = {
            g: {} for g in chosen
        }
        self._used = {moment: outside.size for moment, outside in moments.items()}
        for moment in moments:
            waiting = dict(moment.waiting)
            for graph in moment.graphs():
                role = Moment(((graph, waiting.get(graph, 0)),))
                if graph == moment.running:
                    role = moment._replace(waiting=role.waiting)
                self._roles[graph].setdefault(role, []).append(moment)
        for graph, choice in chosen.items():
            self._count(graph, choice, 1)

    def _bytes(
        self, role: Moment, moment: Moment, graph: Hashable, choice: Choice
    ) -> int:
        unsure = role.running is not None and not choice.is_exact
        error = self.moments[moment].model_error if unsure else 0
        return role.bytes_of(graph, choice.footprint, choice.mix) + error

    def _count(self, graph: Hashable, choice: Choice, sign: int) -> None:
        for role, moments in self._roles[graph].items():
            for moment in moments:
                self._used[moment] += sign * self._bytes(role, moment, graph, choice)

    def choose(self, graph: Hashable, choice: Choice) -> None:
        self._count(graph, self.chosen[graph], -1)
        self._count(graph, choice, 1)
        self.chosen[graph] = choice

    def peak(self) -> int:
        return max(self._used.values(), default=0)

    def fullest(self) -> Moment:
        return max(self._used, key=self._used.__getitem__)

    def other_calls(self, graph: Hashable) -> int:
        """The most calls of ``graph`` that wait while it runs."""
        return max(
            (r.waiting[0][1] for r in self._roles[graph] if r.running), default=0
        )

    def excess(
        self, graph: Hashable, exact: bool, mix: Mix | None = None
    ) -> Callable[[Footprint], int]:
        """By how much a footprint of ``graph`` passes the limit, if the others stay."""
        now, unsure = self.chosen[graph], not exact
        others = {
            role: max(
                self._used[m]
                - self._bytes(role, m, graph, now)
                + self.moments[m].model_error * (unsure and role.running is not None)
                for m in moments
            )
            for role, moments in self._roles[graph].items()
        }

        def excess(footprint: Footprint) -> int:
            used = (
                size + role.bytes_of(graph, footprint, mix)
                for role, size in others.items()
            )
            return max(used, default=0) - self.limit

        return excess

    def _excesses(self, graph: Hashable, choices: list[Choice]) -> list[int]:
        kinds = {(choice.is_exact, choice.mix) for choice in choices}
        functions = {kind: self.excess(graph, *kind) for kind in kinds}
        return [functions[c.is_exact, c.mix](c.footprint) for c in choices]

    def lower(self, options: dict[Hashable, list[Choice]]) -> None:
        """Give each graph in turn the plan that makes its own fullest moment lowest."""
        for _ in range(3):  # a graph's best plan depends little on the others'
            for graph, choices in options.items():
                choices = [self.chosen[graph], *choices]
                excesses = self._excesses(graph, choices)
                self.choose(graph, choices[excesses.index(min(excesses))])

    def _best_upgrade(
        self, graph: Hashable, choices: list[Choice]
    ) -> tuple[float, int]:
        """The most time per byte that a choice that fits spares, and its index."""
        now = self.chosen[graph]
        before, *after = self._excesses(graph, [now, *choices])
        rates = (
            ((now.mean("time") - choice.mean("time")) / max(excess - before, 1), index)
            for index, (choice, excess) in enumerate(zip(choices, after))
            if excess <= 0 and choice.mean("time") < now.mean("time")
        )
        return max(rates, default=(0.0, -1))

    def spend(
        self, options: dict[Hashable, list[Choice]], calls: dict[Hashable, int]
    ) -> None:
        """Move to faster plans while they fit. ``calls`` are those of one step."""
        graphs = list(options)
        queue = [(-float("inf"), number) for number in range(len(graphs))]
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

    def mix(self, graph: Hashable, choices: list[Choice], lean: Choice) -> None:
        """Give some calls a plan that is too large for all of them, if that pays."""
        live = self.other_calls(graph) + 1
        mixes = [Mix(calls, live, lean) for calls in range(1, live)]
        mixed = [c._replace(mix=mix) for mix in mixes for c in choices if c.mix is None]
        fitting = [
            c for c, over in zip(mixed, self._excesses(graph, mixed)) if over <= 0
        ]
        self.choose(
            graph, min([self.chosen[graph], *fitting], key=lambda c: c.mean("time"))
        )
