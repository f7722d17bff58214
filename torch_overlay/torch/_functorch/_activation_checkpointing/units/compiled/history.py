"""Keep the steps to plan from, and decide when the step needs another plan."""

import math
from collections import deque

from ...plan.measured import MeasuredStep


# A plan is made from at most this many steps. The resident bytes that it counts on are
# the highest of as many.
_MOST_STEPS = 8
# A step gets a new plan once _USUAL steps have differed from the plan, each within
# _BETWEEN steps of the one before. Rarer differences are left to the pager.
_USUAL, _BETWEEN = 3, 32


class History:
    def __init__(self) -> None:
        # The latest steps that differed from their plan, or had none.
        self.measured: list[MeasuredStep] = []
        self.steps = self._plans = 0
        # The numbers of the step that was last planned, and that last differed.
        self._planned_at = self._differed_at = 0
        self._differing = 0
        self._residents: deque[int] = deque(maxlen=_MOST_STEPS)
        self._planned_resident = 0

    @property
    def resident(self) -> int:
        return max(self._residents, default=self.measured[-1].resident)

    def add(self, step: MeasuredStep, is_planned: bool) -> None:
        """A step with a compile is kept only until the next step that differs.

        Memory that is allocated only once, such as the trial workspaces of
        ``cudnn.benchmark``, falls in such a step, and must not shape the plan.
        """
        self.steps += 1
        if self.steps > 1:  # the first step starts without the optimizer's state
            self._residents.append(step.resident)
        if not is_planned:
            is_recent = self.steps - self._differed_at < _BETWEEN
            self._differing = self._differing * is_recent + 1
            self._differed_at = self.steps
            settled = [other for other in self.measured if not other.has_compile]
            self.measured = [*settled, step][-_MOST_STEPS:]

    def _is_too_soon(self) -> bool:
        """Each plan doubles the wait, so the number of compiles is logarithmic."""
        return self.steps < self._planned_at + 2**self._plans // 2

    def needs_a_plan(self, step: MeasuredStep, has_none: bool) -> bool:
        """Call this after a ``step`` that did not go as planned."""
        if self.steps == 1 or self._is_too_soon():
            return False
        if step.has_compile:  # some scripts compile in every step
            return self._differing >= _MOST_STEPS
        return has_none or self._differing >= _USUAL

    def has_freed(self, size: float) -> bool:
        """Whether all recent steps began with ``size`` bytes less than was planned."""
        recent = max(self._residents, default=math.inf)
        return recent + size < self._planned_resident and not self._is_too_soon()

    def note_plan(self) -> None:
        self._plans, self._differing, self._planned_at = self._plans + 1, 0, self.steps
        self._planned_resident = self.resident
