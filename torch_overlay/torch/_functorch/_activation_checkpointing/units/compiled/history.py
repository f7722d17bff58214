"""What the steps so far have shown, and when that calls for another plan."""

import itertools
import math
from collections import deque
from collections.abc import Mapping

import sympy

from ...plan.measured import MeasuredStep
from ...plan.planning import Evidence
from .graphs import SizeValues, StepGraph


# Steps of one kind still differ by their data, so a few of each are kept.
_STEPS_OF_A_KIND, _MOST_STEPS = 3, 32
# If so many steps differ from the plan, with fewer than so many between each two, that
# is the usual step now, and it gets a plan.
_USUAL, _BETWEEN = 3, 32
# If every step compiles something, plan after this many all the same.
_MOST_COMPILING_STEPS = 8
# The resident bytes are taken as the highest of this many steps.
_RECENT_STEPS = 8


def _kind(step: MeasuredStep) -> object:
    loads = {graph: round(math.log2(load)) for graph, load in step.loads.items()}
    return set(step.samples), loads


def _largest(steps: list[MeasuredStep], graph: str) -> tuple[float, SizeValues]:
    calls = (call for step in steps for call in step.largest_calls(graph))
    return max(calls, key=lambda call: call[0], default=(0, {}))


class History:
    def __init__(self) -> None:
        # The steps that the next plan will be made from.
        self.measured: list[MeasuredStep] = []
        self.steps = self.plans = 0
        # The step of the last plan, and the last that differed from it.
        self._planned_at = self._differed_at = 0
        # The steps that have differed from the plan of late.
        self._differing = 0
        self._residents: deque[int] = deque(maxlen=_RECENT_STEPS)
        self.planned_resident = 0

    def inherit(self, measured: list[MeasuredStep], resident: int) -> None:
        """Go on from an earlier run's plan, which was made for ``resident`` bytes."""
        self.measured, self.plans = list(measured), 1
        self.steps = self._planned_at = 1
        self.planned_resident = resident

    def add(self, step: MeasuredStep, is_planned: bool) -> None:
        self.steps += 1
        if not is_planned:
            is_recent = self.steps - self._differed_at < _BETWEEN
            self._differing = self._differing * is_recent + 1
            self._differed_at = self.steps
        # A run's first step lacks the optimizer's state.
        if self.steps == 1:
            self.measured = [step]
        elif self._residents or not is_planned or self.steps > 2:
            self._residents.append(step.resident)
            if not is_planned:
                self._keep(step)

    def _keep(self, new: MeasuredStep) -> None:
        """A step with a compile is kept only until its like is seen without one.

        What is allocated just once, such as the trial workspaces of
        ``cudnn.benchmark``, falls in such a step. The sizes of a step that is dropped
        are still planned for, since they will come again.
        """
        kind, steps = _kind(new), self.measured if self.steps > 2 else []
        others = [step for step in steps if _kind(step) != kind]
        alike = [step for step in (*steps, new) if _kind(step) == kind]
        kept = ([s for s in alike if not s.has_compile] or [new])[-_STEPS_OF_A_KIND:]
        kept[-1].replaced = {graph: _largest(alike, graph) for graph in new.loads}
        self.measured = [*others, *kept][-_MOST_STEPS:]

    def _is_too_soon(self) -> bool:
        """Each plan doubles the wait, so the number of compiles is logarithmic."""
        return self.steps < self._planned_at + 2**self.plans // 2

    def needs_a_plan(self, step: MeasuredStep, is_urgent: bool) -> bool:
        """After a measured ``step`` that did not go as planned."""
        if self.steps == 1 or self._is_too_soon():
            return False
        if step.has_compile:
            return self._differing >= _MOST_COMPILING_STEPS
        return is_urgent or self._differing >= _USUAL

    def has_freed(self, size: float) -> bool:
        """Whether ``size`` bytes that the plan allowed for have been free of late."""
        recent = max(self._residents, default=math.inf)
        return recent + size < self.planned_resident and not self._is_too_soon()

    def planned(self) -> None:
        self.plans, self._differing, self._planned_at = self.plans + 1, 0, self.steps
        self.planned_resident = max(self._residents)

    def resident(self, target: int) -> int:
        """To plan for. If it grows at every step, it is taken to go on growing."""
        residents = list(self._residents) or [self.measured[-1].resident]
        rises = [b - a for a, b in itertools.pairwise(residents[-_USUAL:])]
        ahead = max(min(rises, default=0), 0) * 4 * 2**self.plans
        return max(residents) + min(ahead, max(target - max(residents), 0) // 4)

    def largest_sizes(self, graph: str) -> SizeValues:
        return _largest(self.measured, graph)[1]

    def varying(self, graph: str) -> set[sympy.Symbol]:
        """Those of its symbols that have had several values."""
        calls = (call for step in self.measured for call in step.largest_calls(graph))
        largest = self.largest_sizes(graph)
        return {s for _, sizes in calls for s in sizes if sizes[s] != largest.get(s)}

    def evidence(
        self, graphs: Mapping[str, StepGraph], target: int, must_fit: bool
    ) -> Evidence:
        frontiers = {
            graph.name: graph.frontier(self.largest_sizes(graph.name), must_fit)
            for graph in graphs.values()
            if graph.compiles
        }
        # An earlier run's step may have a graph that this run has not come to.
        steps = [s for s in self.measured if frontiers.keys() >= s.calls.keys()]
        return Evidence(steps, frontiers, self.resident(target))
