"""A plan for the step, and the evidence that it is made from. ``choosing`` makes one.

All of it is pure functions on plain data. Nothing is compiled or measured here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..memory_model.plan import Footprint, Plan
from .measured import keep_fullest, MeasuredStep, Moment, Outside
from .sharing import Share, Sharing


class Frontier(NamedTuple):
    """The plans that one graph could run, at the largest sizes to plan for."""

    plans: Sequence[Plan]
    # What its largest calls run now, and so can run without a recompile.
    running: Share
    # The plan of its first compile, if that could take some of its calls.
    first: Plan | None = None
    forward_flops: float = 0


class Evidence(NamedTuple):
    """All that a step's plan depends on, but for the target."""

    steps: Sequence[MeasuredStep]
    frontiers: Mapping[str, Frontier]
    # The resident bytes to plan for. They may have changed since those steps.
    resident: int
    # What a byte adds to a step by being evicted and fetched. Infinite with moves off.
    seconds_per_byte: float = math.inf


class StepPlan(NamedTuple):
    target: int
    shares: dict[str, Share]
    moments: dict[Moment, Outside]
    calls: dict[str, int]
    # The bytes beyond the target that the compiled calls leave to the pager.
    paged: int = 0

    def sharing(self) -> Sharing:
        return Sharing(self.moments, self.shares, self.target + self.paged)

    def excess_of(self, graph: str) -> Callable[[Footprint], int]:
        """By how much a footprint is too large to stand for the graph's share."""
        excess, mix = self.sharing().excess(graph), self.shares[graph].mix
        return lambda footprint: excess(footprint, mix)

    def peak(self) -> int:
        """The highest demand. An optimizer steps whole as far as the target allows."""
        updates = (min(o.size + o.optional, self.target) for o in self.moments.values())
        return max(self.sharing().peak(), max(updates, default=0))

    def freed_by_pieces(self) -> int:
        """By how much an optimizer that stepped whole would pass the target."""
        sizes = (o.size + o.optional for o in self.moments.values() if o.optional)
        return max(max(sizes, default=0) - max(self.target, self.sharing().peak()), 0)

    def time(self) -> float:
        """The time of all the compiled calls of one step."""
        return sum(self.calls[g] * share.time for g, share in self.shares.items())

    def moved(self) -> int:
        """The most bytes that are off the device at once."""
        return max(self.sharing().peak() - self.target, 0)

    def paging_time(self, seconds_per_byte: float) -> float:
        """The time to page what the calls have no room for, in each micro-batch."""
        sharing = self.sharing()
        if (over := sharing.peak_with_calls() - self.target) <= 0:
            return 0
        rounds = (n / (sharing.other_calls(g) + 1) for g, n in self.calls.items())
        return over * seconds_per_byte * max(rounds, default=1)

    def share_redone(self, frontiers: Mapping[str, Frontier]) -> float:
        """The share of the compiled forward's FLOPs that the backward runs again."""
        redone = total = 0.0
        for graph, share in self.shares.items():
            redone += self.calls[graph] * share.mean(lambda plan: plan.flops_redone)
            total += self.calls[graph] * frontiers[graph].forward_flops
        return redone / (total or 1)


def as_running(evidence: Evidence, target: int) -> StepPlan:
    """The plan in which every graph stays as it is compiled now."""
    moments: dict[Moment, Outside] = {}
    calls: dict[str, int] = {}
    for step in evidence.steps:
        growth = evidence.resident - step.resident
        for moment, (size, optional) in step.moments.items():
            keep_fullest(moments, moment, Outside(size + growth, optional))
            for graph in moment.graphs():
                calls[graph] = max(calls.get(graph, 1), step.calls[graph])
    shares = {graph: evidence.frontiers[graph].running for graph in calls}
    return StepPlan(target, shares, moments, calls)
