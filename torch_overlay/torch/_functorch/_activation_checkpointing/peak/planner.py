"""Choose the saved values by the graph's peak memory, rather than by their own size.

The knapsack solvers bound the bytes that are saved. At a low budget they drop the
residual stream, the first backward op rebuilds every layer, and the peak can end up
higher than with no budget at all. ``search`` scores plans by their peak instead.
"""

import functools
import logging
import math

from torch._functorch import config
from torch.fx import Node

from ..graphs.planning_graph import PlanningGraph
from ..graphs.size_ranges import SizeRange
from ..graphs.sizes import GUESSED_SIZE
from ..memory_model.plan import Plan
from ..peak_limit import format_peak_limit, PeakLimitError
from ..rewrites.constants import remake_constants
from ..warn import warn_once
from .decision import decide_by_budget, Decision
from .ranks import first_error_of_any_rank
from .refusal import describe_floor
from .space import PlanSpace


log = logging.getLogger(__name__)

# How many sizes are tried in search of the largest that fit.
_SIZE_TRIES = 4


class PeakPlanner:
    def __init__(self, joint: PlanningGraph) -> None:
        self.joint = joint
        self.plans_for_peak = joint.settings.plans_for_peak

    def prepare(self) -> None:
        """Edit the graph where that lowers every plan, and costs next to nothing."""
        if self.plans_for_peak:
            remake_constants(self.joint)

    @functools.cached_property
    def range(self) -> SizeRange:
        return SizeRange(self.joint.graph)

    @functools.cached_property
    def space(self) -> PlanSpace:
        """The plans at the sizes that are planned for: at first, the current ones."""
        limit = self.joint.settings.peak_limit
        return PlanSpace(self.joint, self.range.current, limit or math.inf)

    def _for_share(self, share: float) -> Plan:
        space = self.space
        lean = space.lean(quick=share > 0)
        limit = lean.peak + int(share * (space.default.peak - lean.peak))
        return (share and space.best_under(limit)) or lean

    def _for_budget(self) -> Decision:
        settings = self.joint.settings
        if settings.solver != "peak" or settings.budget == 1:
            return decide_by_budget(self.joint, settings.budget)
        return self.space.decide(self._for_share(settings.budget))

    def _fit(self, space: PlanSpace, limit: int) -> Plan:
        """The fastest plan that fits, or else the lowest."""
        fitting = space.fit(
            lambda margin: space.best_under(limit - margin),
            lambda footprint: footprint.peak() - limit,
            limit,
        )
        return fitting or space.lowest_or_fitting(limit)

    def _fit_or_remeasure(self, limit: int) -> Plan:
        """Like ``_fit``, but measure every kernel before the limit is refused.

        A kernel that is larger than the limit is at first only estimated. Without this,
        the lowest peak that a refusal names would depend on the limit that it refuses.
        """
        space = self.space
        if space.best_under(limit) or space.frontier()[0].peak <= 2 * limit:
            plan = self._fit(space, limit)
            if space.measure(plan).peak <= limit:
                return plan
        self.space = PlanSpace(self.joint, self.range.current)
        return self._fit(self.space, limit)

    def _widen(self, limit: int, floor: int) -> None:
        """Plan for larger sizes if they fit too, so that the graph seldom recompiles.

        ``floor`` is the lowest estimated peak at the current sizes.
        """
        # Interpolate between sizes that fit and sizes that do not. Each is given as a
        # fraction of the way to the next powers of two, with its lowest peak.
        low, high, share = (0.0, floor), None, 1.0
        for _ in range(_SIZE_TRIES):
            sizes = self.range.grown(share)
            if sizes is None or sizes.values == self.space.sizes.values:
                return
            space = PlanSpace(self.joint, sizes, limit)
            floor = space.measure(self._fit(space, limit)).peak
            if floor <= limit:
                self.space = space
                if high is None:
                    return
                low = share, space.frontier()[0].peak
            else:
                high = share, floor
            rise = max(limit - low[1], 0) / max(high[1] - low[1], 1)
            share = low[0] + min(rise, 1) * (high[0] - low[0])

    def warn_of_guesses(self) -> None:
        if self.space.sizes.guessed:
            warn_once(
                "A size in this graph depends on its data and has no known bound, so "
                f"the memory plan takes it to be {GUESSED_SIZE}. If it is larger, the "
                "limit can be passed. Bound it with torch._check(size <= LARGEST)."
            )
        if self.range.unguarded():
            warn_once(
                "A size was given to mark_dynamic with a min but no max, so the memory "
                "plan cannot guard it, and a larger batch can pass the limit. Add one."
            )

    def _fits_with_little_data(self, limit: int) -> bool:
        """Whether only the worst case of a data-dependent size is over the limit."""
        sizes = self.space.sizes.with_little_data()
        if sizes is None:
            return False
        return PlanSpace(self.joint, sizes, limit).frontier()[0].peak <= limit

    def _for_limit(self, limit: int) -> Decision:
        decision, plan = None, None
        if self.joint.settings.budget != config.activation_memory_budget:
            # The graph is annotated with a budget of its own, which stands if it fits.
            decision = self._for_budget()
            plan = self.space.plan_of(decision)
        if decision is None or plan is None or self.space.measure(plan).peak > limit:
            if self.range.is_dynamic and self.space.default.peak * 2 > limit:
                self._widen(limit, self.space.frontier()[0].peak)
            plan = self._fit_or_remeasure(limit)
            decision = self.space.decide(plan)
        peak = decision.peak = self.space.measure(plan).peak
        log.info("Planned a peak of %d bytes for a limit of %d", peak, limit)
        self.warn_of_guesses()
        if peak > limit and self._fits_with_little_data(limit):
            warn_once(
                "A size in this graph depends on its data. At its largest possible "
                f"value the lowest peak is {format_peak_limit(peak)}, so the "
                "limit can be passed. Bound it with torch._check(size <= LARGEST)."
            )
        elif peak > limit:
            details = describe_floor(self.space, plan)
            decision.error = PeakLimitError(limit, peak, details)
        if self.range.is_dynamic and decision.error is None:
            self.range.guard_above(self.space.sizes, peak, max(limit - peak, 0))
            if plan != self.space.default:
                self.range.guard_below()
        decision.error = first_error_of_any_rank(self.joint, decision.error)
        return decision

    def choose(self) -> Decision:
        """The plan for the peak limit if one is set, and else for the budget."""
        limit = self.joint.settings.peak_limit
        return self._for_budget() if limit is None else self._for_limit(limit)

    def check_agreed_plan(self, own: Decision, agreed: list[Node]) -> None:
        """Warn if the plan that the ranks agreed on passes the limit on this rank."""
        limit = self.joint.settings.peak_limit
        if limit is None or set(agreed) <= set(own.saved):
            return
        plan = self.space.plan_of(Decision(self.joint, agreed))
        own.peak = self.space.measure(plan).peak
        if own.peak > limit:
            log.warning(
                "_sync_decision_cross_ranks chose another rank's plan, which peaks at "
                "%d bytes here, over activation_memory_peak_limit. Give every rank the "
                "same sizes to plan for, with mark_dynamic(..., hint_override=).",
                own.peak,
            )
