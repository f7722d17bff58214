"""Choose the cheapest mix of recomputing, moving saved tensors, and parking state.

Parked state frees the same bytes at every moment, and an allowance caps the loose
tensors at every moment. So each pair of those leaves one knapsack over the graphs'
plans, which ``sharing`` solves. A few pairs are tried, and the fastest is kept.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from ..memory_model.plan import Plan
from .planning import as_running, Evidence, StepPlan
from .prices import LinkRates
from .sharing import Moves, Share


# A recompile has to save at least this share of the graphs' time.
_LEAST_GAIN = 0.002
# The price of a copy is a rough one, so a needless move has to save this much.
_LEAST_GAIN_OF_A_MOVE = 0.03
# How much to offload is chosen among this many equal steps.
_OFFLOAD_STEPS = 256


def _moving(link: LinkRates, plan: Plan, live: int) -> Iterator[list[Share]]:
    """``plan``, with what more and more of its ``live`` calls hold moved away."""
    for is_ahead in (False, True) if link.overlaps else (False,):
        if plan.footprint.held and (counts := range(1, live + 1 - is_ahead)):
            seconds = link.of_saved(plan.footprint.held, plan.time * is_ahead)
            yield [Share(plan, None, Moves(n, live, is_ahead, seconds)) for n in counts]


class _Knapsack:
    """The graphs' plans, beside one allowance and one amount of parked state."""

    def __init__(self, evidence: Evidence, running: StepPlan, moves_held: bool) -> None:
        self._evidence, self._running = evidence, running
        self._sharing = running.sharing()
        self._plain = {
            graph: [share, *map(Share, evidence.frontiers[graph].plans)]
            for graph, share in running.shares.items()
        }
        self._movable = [
            g for g in self._plain if moves_held and evidence.frontiers[g].can_move
        ]
        self._options = {graph: list(shares) for graph, shares in self._plain.items()}
        for graph in self._movable:
            live = self._sharing.other_calls(graph) + 1
            for plan in self._plans(graph):
                ladders = _moving(evidence.link, plan, live)
                self._options[graph] += [ladder[-1] for ladder in ladders]

    def _plans(self, graph: str) -> Sequence[Plan]:
        return [share.plan for share in self._plain[graph] if share.mix is None]

    def lowest(self) -> StepPlan:
        """Or any plan that fits."""
        sharing = self._sharing
        sharing.lower(self._plain)
        if self._movable and sharing.peak_with_calls() > self._running.target:
            sharing.lower(self._options)
        return self._running._replace(shares=dict(sharing.shares))

    def fastest(self) -> StepPlan:
        """The fastest that was found to fit, or else the lowest."""
        self.lowest()
        sharing, running, evidence = self._sharing, self._running, self._evidence
        sharing.spend(self._options, running.calls)
        for graph in self._options:
            plans, live = self._plans(graph), sharing.other_calls(graph) + 1
            if lean := evidence.frontiers[graph].lean:
                sharing.mix(graph, plans, lean)
            if graph in self._movable:
                ladders = (_moving(evidence.link, plan, live) for plan in plans)
                sharing.improve(graph, itertools.chain.from_iterable(ladders))
        best = running._replace(shares=sharing.shares)
        is_as_fast = running.time() * (1 - _LEAST_GAIN) <= best.time()
        highest = max(running.target, sharing.peak_with_calls())
        fits = running.sharing().peak_with_calls() <= highest
        return running if is_as_fast and fits else best


def _excess(plan: StepPlan) -> int:
    return plan.sharing().peak() - plan.target


def _changed(evidence: Evidence, plan: StepPlan, steps: int, parked: int) -> StepPlan:
    """``plan``'s shares, with ``steps`` of the loose tensors moved."""
    allowance = plan.movable * (1 - steps / _OFFLOAD_STEPS) if steps else math.inf
    changed = as_running(evidence, plan.target, allowance, parked)
    return changed._replace(shares=plan.shares)


def _fewest_steps(evidence: Evidence, plan: StepPlan, most: int) -> int:
    """That let the calls of ``plan`` fit."""

    def fits(steps: int) -> bool:
        changed = _changed(evidence, plan, steps, plan.parked)
        return changed.sharing().peak_with_calls() <= plan.target

    return bisect.bisect_left(range(most * bool(plan.movable)), True, key=fits)


def _least_parked(evidence: Evidence, plan: StepPlan, steps: int) -> int:
    """That lets ``plan`` fit, or else all of the state."""
    if _excess(_changed(evidence, plan, steps, 0)) <= 0:
        return 0
    # With any state parked, the optimizer's step needs room for its copies too.
    return min(1 + max(_excess(_changed(evidence, plan, steps, 1)), 0), evidence.state)


def _candidates(
    evidence: Evidence, unmoved: StepPlan, seconds: float
) -> Iterator[StepPlan]:
    """Plans that may move something. Each moves no more than its shares need.

    Those whose copies are sure to take more than ``seconds`` are of no interest.
    """
    link, plain = evidence.link, _Knapsack(evidence, unmoved, False).lowest()
    state = int(min(evidence.state, seconds / link.of_state(1)))
    loose = min(unmoved.movable, seconds / link.of_saved(1, math.inf, calls=0))
    everything = math.ceil(_OFFLOAD_STEPS * loose / (unmoved.movable or 1))
    least = _fewest_steps(evidence, plain, everything)
    for steps in sorted({0, least, (least + everything) // 2, everything}):
        running = _changed(evidence, unmoved, steps, 0)
        lowest = _Knapsack(evidence, running, True).lowest()
        needed = [_least_parked(evidence, plan, steps) for plan in (lowest, plain)]
        for parked in sorted({*needed, (needed[1] + state) // 2, state}):
            running = _changed(evidence, unmoved, steps, parked)
            plan = _Knapsack(evidence, running, True).fastest()
            plan = _changed(evidence, plan, steps, _least_parked(evidence, plan, steps))
            fewest = _fewest_steps(evidence, plan, steps)
            yield _changed(evidence, plan, fewest, plan.parked)


def _least_time(evidence: Evidence, plan: StepPlan) -> float:
    """Of its calls, with all the room that they could use."""
    total = 0.0
    for graph, share in plan.shares.items():
        plans = [share.plan, *evidence.frontiers[graph].plans]
        total += plan.calls[graph] * min(option.time for option in plans)
    return total


def plan_step(evidence: Evidence, target: int) -> StepPlan:
    """The fastest plan that was found to fit ``target``, or else the lowest."""
    unmoved, link = as_running(evidence, target), evidence.link
    best = _Knapsack(evidence, unmoved, False).fastest()
    to_beat = (1 - _LEAST_GAIN_OF_A_MOVE) * best.time()
    to_gain = math.inf if _excess(best) > 0 else to_beat - _least_time(evidence, best)
    if to_gain <= link.overhead:
        return best

    def rank(plan: StepPlan) -> tuple[float, ...]:
        """If eager code alone passes the target, the calls should still stay within."""
        calls = plan.sharing().peak_with_calls() - target
        fills_the_host = plan.moved() + plan.parked > link.room
        seconds = to_beat if plan is best else plan.seconds(link)
        return max(_excess(plan), 0), max(calls, 0), fills_the_host, seconds

    return min([best, *_candidates(evidence, unmoved, to_gain)], key=rank)
