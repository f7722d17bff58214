"""A plan for the step, and the evidence that it is made from. ``choosing`` makes one.

All of it is pure functions on plain data. Nothing is compiled or measured here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..memory_model.plan import Footprint, Plan
from .measured import MeasuredStep, Moment
from .sharing import Outside, Share, Sharing


# Eager code's memory is scaled up from a smaller batch's by at most this. Beyond it,
# the part that does not grow with the batch would be overstated too far.
_MOST_SCALING = 2


class Frontier(NamedTuple):
    """The plans that one graph could run, at the largest sizes to plan for."""

    plans: Sequence[Plan]
    # What its largest calls run now, and so can run without a recompile.
    running: Share
    # The plan of its first compile, if that could take some of its calls.
    first: Plan | None = None
    load: float = 1
    forward_flops: float = 0
    # The parameters' gradients among what is alive at its backward's peak.
    gradients_at_peak: int = 0


class Evidence(NamedTuple):
    """All that a step's plan depends on, but for the target."""

    steps: Sequence[MeasuredStep]
    frontiers: Mapping[str, Frontier]
    # It may have changed since the steps were measured.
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
        return self.sharing().excess(graph, True, self.shares[graph].mix)

    def peak(self) -> int:
        """Its demand. An optimizer takes the room that there is, if it can use it."""
        updates = (min(o.size + o.optional, self.target) for o in self.moments.values())
        return max(self.sharing().peak(), max(updates, default=0))

    def freed_by_pieces(self) -> int:
        """By how much an optimizer that stepped whole would pass the target."""
        sizes = (o.size + o.optional for o in self.moments.values() if o.optional)
        return max(max(sizes, default=0) - max(self.target, self.sharing().peak()), 0)

    def time(self) -> float:
        """Of the compiled calls."""
        return sum(self.calls[g] * share.time for g, share in self.shares.items())

    def moved(self) -> int:
        """The most bytes that are off the device at once."""
        return max(self.sharing().peak() - self.target, 0)

    def paging_time(self, seconds_per_byte: float) -> float:
        """Each micro-batch pages anew what its calls have no room for."""
        sharing = self.sharing()
        if (over := sharing.peak_with_calls() - self.target) <= 0:
            return 0
        rounds = (n / (sharing.other_calls(g) + 1) for g, n in self.calls.items())
        return over * seconds_per_byte * max(rounds, default=1)

    def share_redone(self, frontiers: Mapping[str, Frontier]) -> float:
        """Of the compiled forward's FLOPs."""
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
        for moment, samples in step.samples.items():
            graphs = moment.graphs()
            calls.update({g: max(calls.get(g, 1), step.calls[g]) for g in graphs})
            for sample in samples:
                size = sample.outside + growth
                if sample.graph is not None and graphs:
                    # One call may be small in a step that is not, as an expert's is.
                    load = step.loads.get(sample.graph, sample.load)
                    ratio = evidence.frontiers[sample.graph].load / load
                    ratio = min(ratio, _MOST_SCALING)
                    eager = max(sample.outside - step.resident - sample.gradients, 0)
                    size += int(eager * (ratio - 1))
                whole = size + sample.if_whole
                new = Outside(size, sample.overrun, sample.gradients, sample.if_whole)
                known = moments.get(moment, new)
                error = max(known.model_error, new.model_error)
                whole = max(whole, known.size + known.optional)
                fuller = max(known, new)
                optional = max(whole - fuller.size, 0)
                moments[moment] = fuller._replace(model_error=error, optional=optional)
    shares = {graph: evidence.frontiers[graph].running for graph in calls}
    return StepPlan(target, shares, moments, calls)
