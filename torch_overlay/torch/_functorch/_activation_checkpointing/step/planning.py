"""A plan for the step, and the evidence that it is made from. ``choosing`` makes one.

All of it is pure functions on plain data. Nothing is compiled or measured here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..memory_model.plan import Footprint, Plan
from .errors import StepLimitError  # noqa: F401  (users import it from here)
from .measured import MeasuredStep, Moment
from .prices import LinkRates
from .sharing import Outside, Share, Sharing


# Eager code's memory is scaled up from a smaller batch's by at most this. Beyond it,
# the part that does not grow with the batch would be overstated too far.
_MOST_SCALING = 2
# Eager mode is taken to need at most this many times the memory of the richest plans.
_EAGER_FACTOR = 1.5
# A graph's real plan may move this many times the bytes that its share was priced for.
_MORE_MOVED = 1.2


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
    # Whether what its calls hold can be moved off the device.
    can_move: bool = False


class Evidence(NamedTuple):
    """All that a step's plan depends on, but for the target."""

    steps: Sequence[MeasuredStep]
    frontiers: Mapping[str, Frontier]
    # It may have changed since the steps were measured.
    resident: int
    # The optimizer state among ``resident`` that can be parked.
    state: int = 0
    link: LinkRates = LinkRates()


class EagerNeeds(NamedTuple):
    """Estimates for a step whose graphs run eagerly instead."""

    step: float  # its peak
    call: float  # the most that one call adds


class StepPlan(NamedTuple):
    target: int
    shares: dict[str, Share]
    moments: dict[Moment, Outside]
    calls: dict[str, int]
    # Of the ``movable`` bytes of loose tensors, ``allowance`` stay on the device.
    movable: int
    allowance: float
    # The bytes of optimizer state that wait on the host between its steps.
    parked: int = 0

    def sharing(self) -> Sharing:
        return Sharing(self.moments, self.shares, self.target)

    def excess_of(self, graph: str) -> Callable[[Footprint], int]:
        """By how much a footprint is too large to stand for the graph's share."""
        planned, mix, moves = self.shares[graph]
        over = self.sharing().excess(graph, True, mix, moves)
        if moves is None:
            return over
        # Bytes that are moved take no room, but more of them would take more time.
        most = int(_MORE_MOVED * planned.footprint.held)
        return lambda footprint: max(over(footprint), footprint.held - most)

    def peak(self) -> int:
        """An optimizer takes the room that there is, up to what a whole step needs."""
        updates = (min(o.size + o.optional, self.target) for o in self.moments.values())
        return max(self.sharing().peak(), max(updates, default=0))

    def freed_by_pieces(self) -> int:
        """By how much an optimizer that stepped whole would pass the target."""
        sizes = (o.size + o.optional for o in self.moments.values() if o.optional)
        return max(max(sizes, default=0) - max(self.target, self.sharing().peak()), 0)

    def time(self) -> float:
        """Of the compiled calls, with the copies of what they hold."""
        return sum(self.calls[g] * share.time for g, share in self.shares.items())

    def compute_time(self) -> float:
        """The same, without the copies."""
        shares = self.shares.items()
        return sum(self.calls[g] * s.mean(lambda plan: plan.time) for g, s in shares)

    def loose_moved(self) -> int:
        return int(max(self.movable - self.allowance, 0))

    def moved(self) -> int:
        """The most bytes of saved tensors that are off the device at once."""
        return self.loose_moved() + sum(share.moved() for share in self.shares.values())

    def loose_seconds(self, link: LinkRates) -> float:
        """Each micro-batch moves them anew."""
        if not (moved := self.loose_moved()):
            return 0
        sharing = self.sharing()
        live = {graph: sharing.other_calls(graph) + 1 for graph in self.calls}
        rounds = max((self.calls[graph] / live[graph] for graph in live), default=1)
        calls, share = max(sum(live.values()), 1), moved / self.movable
        # To be copied beside the compute, one call's part has to stay on the device.
        is_hidden = self.allowance >= self.movable / calls
        compute = self.time() / rounds * share * is_hidden
        return rounds * link.of_saved(moved, compute, math.ceil(calls * share))

    def seconds(self, link: LinkRates) -> float:
        """Of the compiled calls, and of all copies."""
        return self.time() + self.loose_seconds(link) + link.of_state(self.parked)

    def room_to_grow(self, resident: int) -> float:
        """How many times larger the batch could be, within half of the free room.

        What eager code holds may grow as the square of a length, as attention does.
        """
        peak, resident = self.sharing().peak_with_calls(), resident - self.parked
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
        rise += self.parked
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
    evidence: Evidence, target: int, allowance: float = math.inf, parked: int = 0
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
                size += int(min(movable, allowance)) - parked
                whole, size = (
                    size + sample.if_whole,
                    size + sample.if_parked * bool(parked),
                )
                new = Outside(size, sample.overrun, sample.gradients, whole - size)
                known = moments.get(moment, new)
                error = max(known.model_error, new.model_error)
                whole = max(whole, known.size + known.optional)
                fuller = max(known, new)
                optional = max(whole - fuller.size, 0)
                moments[moment] = fuller._replace(model_error=error, optional=optional)
    shares = {graph: evidence.frontiers[graph].running for graph in calls}
    return StepPlan(target, shares, moments, calls, most_movable, allowance, parked)
