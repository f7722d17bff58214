"""From measured steps, the graphs' frontiers and a target to a plan for the step.

All of it is pure functions on plain data. Nothing is compiled or measured here.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..memory_model.plan import Plan
from .errors import StepLimitError  # noqa: F401  (users import it from here)
from .measured import MeasuredStep, Moment
from .sharing import Outside, Share, Sharing


# Eager code's memory is scaled up from a smaller batch's by at most this. Beyond it,
# the part that does not grow with the batch would be overstated too far.
_MOST_SCALING = 2
# A recompile has to save at least this share of the graphs' time.
_LEAST_GAIN = 0.002
# How much to offload is chosen among this many equal steps.
_OFFLOAD_STEPS = 256
# Eager mode is taken to need at most this many times the memory of the richest plans.
_EAGER_FACTOR = 1.5


class Frontier(NamedTuple):
    """The plans that one graph could run, at the largest sizes to plan for."""

    plans: Sequence[Plan]
    # What its largest calls run now, and so can run without a recompile.
    running: Share
    # The lean plan of a compile that could take some of its calls.
    lean: Plan | None = None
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


class EagerNeeds(NamedTuple):
    """Estimates for a step whose graphs run eagerly instead."""

    step: float  # its peak
    call: float  # the most that one call adds


class StepPlan(NamedTuple):
    target: int
    shares: dict[str, Share]
    moments: dict[Moment, Outside]
    calls: dict[str, int]
    # Of the ``movable`` bytes that eager code saves, ``allowance`` stay on the device.
    movable: int
    allowance: float

    def sharing(self) -> Sharing:
        return Sharing(self.moments, self.shares, self.target)

    def peak(self) -> int:
        return self.sharing().peak()

    def time(self) -> float:
        """Of the compiled calls."""
        return sum(self.calls[g] * share.time for g, share in self.shares.items())

    def moved(self) -> int:
        """The most bytes that are off the device at once."""
        return int(max(self.movable - self.allowance, 0))

    def room_to_grow(self, resident: int) -> float:
        """How many times larger the batch could be, within half of the free room.

        What eager code holds may grow as the square of a length, as attention does.
        """
        peak = self.sharing().peak_with_calls()
        busy = (outside for moment, outside in self.moments.items() if moment.graphs())
        eager = max(max((o.size - o.gradients - resident for o in busy), default=0), 1)
        linear = max(peak - resident - eager, 0)
        room = eager + linear + max(self.target - peak, 0) / 2
        # The positive root of eager * x**2 + linear * x = room.
        return (math.sqrt(linear**2 + 4 * eager * room) - linear) / (2 * eager)

    def eager_needs(self, evidence: Evidence) -> EagerNeeds:
        plans = (plan for f in evidence.frontiers.values() for plan in f.plans)
        call = max((plan.footprint.peak() for plan in plans), default=0)
        rise = self.sharing().peak_with_calls() + self.moved() - evidence.resident
        step = evidence.resident + _EAGER_FACTOR * rise
        return EagerNeeds(step, _EAGER_FACTOR * max(call, 1))

    def share_redone(self, frontiers: Mapping[str, Frontier]) -> float:
        """Of the compiled forward's FLOPs."""
        redone = total = 0.0
        for graph, share in self.shares.items():
            redone += self.calls[graph] * share.mean(lambda plan: plan.flops_redone)
            total += self.calls[graph] * frontiers[graph].forward_flops
        return redone / (total or 1)


def as_running(
    evidence: Evidence, target: int, allowance: float = math.inf
) -> StepPlan:
    """The plan in which every graph stays as it is compiled now."""
    moments: dict[Moment, Outside] = {}
    calls: dict[str, int] = {}
    most_movable = 0
    for step in evidence.steps:
        growth = evidence.resident - step.resident
        for moment, samples in step.samples.items():
            graphs = moment.graphs()
            calls.update({g: max(calls.get(g, 1), step.calls[g]) for g in graphs})
            for sample in samples:
                size, movable = sample.outside + growth, sample.movable
                if sample.graph is not None and graphs:
                    # One call may be small in a step that is not, as an expert's is.
                    load = step.loads.get(sample.graph, sample.load)
                    ratio = evidence.frontiers[sample.graph].load / load
                    ratio = min(ratio, _MOST_SCALING)
                    eager = max(sample.outside - step.resident - sample.gradients, 0)
                    size, movable = (
                        size + int(eager * (ratio - 1)),
                        int(movable * ratio),
                    )
                most_movable = max(most_movable, movable)
                size += int(min(movable, allowance))
                new = Outside(size, sample.overrun, sample.gradients)
                known = moments.get(moment, new)
                error = max(known.model_error, new.model_error)
                moments[moment] = max(known, new)._replace(model_error=error)
    shares = {graph: evidence.frontiers[graph].running for graph in calls}
    return StepPlan(target, shares, moments, calls, most_movable, allowance)


def _options(evidence: Evidence, running: StepPlan) -> dict[str, list[Share]]:
    return {
        graph: [share, *map(Share, evidence.frontiers[graph].plans)]
        for graph, share in running.shares.items()
    }


def _lowest(evidence: Evidence, running: StepPlan) -> Sharing:
    sharing = running.sharing()
    sharing.lower(_options(evidence, running))
    return sharing


def _offloading_least(evidence: Evidence, target: int) -> StepPlan:
    """``as_running``, with as little offloaded as lets the lowest plans fit.

    Recomputing comes first, since a device computes far faster than it transfers.
    """
    unmoved = as_running(evidence, target)

    def moving(steps: int) -> StepPlan:
        allowance = unmoved.movable * (1 - steps / _OFFLOAD_STEPS)
        return as_running(evidence, target, allowance) if steps else unmoved

    def fits(steps: int) -> bool:
        return _lowest(evidence, moving(steps)).peak_with_calls() <= target

    if not unmoved.movable:
        return unmoved
    return moving(bisect.bisect_left(range(_OFFLOAD_STEPS), True, key=fits))


def plan_step(evidence: Evidence, target: int) -> StepPlan:
    """The fastest plan that was found to fit ``target``, or else the lowest."""
    running = _offloading_least(evidence, target)
    sharing, options = _lowest(evidence, running), _options(evidence, running)
    sharing.spend(options, running.calls)
    for graph, shares in options.items():
        if lean := evidence.frontiers[graph].lean:
            sharing.mix(graph, [s.plan for s in shares if s.mix is None], lean)
    best = running._replace(shares=sharing.shares)
    is_as_fast = running.time() * (1 - _LEAST_GAIN) <= best.time()
    highest = max(target, sharing.peak_with_calls())
    fits = running.sharing().peak_with_calls() <= highest
    return running if is_as_fast and fits else best
