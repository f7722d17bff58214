"""All the plans for one graph at one set of sizes, and the real memory of each."""

from __future__ import annotations

import functools
import logging
import math
from typing import NamedTuple, TYPE_CHECKING

from torch._functorch import config

from .backends.from_fx import GraphModel
from .backends.inductor_schedule import InductorSchedule
from .call_checks import warn_once
from .memory_model.graph import Phase
from .ranks import exchanges_plans
from .search.frontier import PeakSearch
from .slicing.variants import Variants


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch.fx import Node

    from .graphs.joint import JointGraph
    from .graphs.plan import Plan
    from .graphs.sizes import Sizes
    from .memory_model.graph import Buffers
    from .memory_model.simulator import Footprint
    from .search.frontier import ScoredPlan


log = logging.getLogger(__name__)

# Under Inductor the model is usually within this factor of the real schedule.
_MODEL_ERROR = 1.15
# Each check of a real schedule lowers the graph once more. So there are few, and they
# stop at a plan that leaves no more than this share of the limit unused.
_CHECKS = 3
_UNUSED_SHARE = 0.05


class Option(NamedTuple):
    """One plan, for the graph that ``model`` describes."""

    model: GraphModel
    saved: Buffers
    footprint: Footprint
    # The time of a forward and a backward, in the estimator's unit.
    time: float


class PlanSpace:
    def __init__(
        self,
        joint: JointGraph,
        sizes: Sizes,
        room: float = math.inf,
        caller_keeps_results: bool = True,
    ) -> None:
        self.joint, self.sizes = joint, sizes
        self.model = GraphModel(joint, sizes, room, caller_keeps_results)
        self._rewritten: dict[object, GraphModel] = {}
        self._searches: dict[tuple[GraphModel, float], PeakSearch] = {}
        self._measured: dict[tuple[GraphModel, Buffers], Footprint] = {}
        graph = self.model.graph
        self.forward_flops = sum(
            graph.ops[i].flops for i in graph.ops_in(Phase.FORWARD)
        )
        self.default = self.option(joint.default_plan())

    @functools.cached_property
    def _leanest_min_cut(self) -> list[Node]:
        with config.patch(aggressive_recomputation=True):
            return self.joint.plan_at(1.0).saved

    def search(self, model: GraphModel, other_calls: float = 0) -> PeakSearch:
        """``other_calls`` of the graph await their backward while one runs."""
        if (model, other_calls) not in self._searches:
            self._searches[model, other_calls] = PeakSearch(
                model.graph,
                model.buffers(model.joint.default_plan()),
                lambda: model.buffers(model.joint.named(self._leanest_min_cut)),
                other_calls,
            )
        return self._searches[model, other_calls]

    def _scored(self, model: GraphModel, plan: ScoredPlan) -> Option:
        return Option(model, plan.saved, plan.footprint, model.time + plan.cost)

    def option(self, saved: list[Node], model: GraphModel | None = None) -> Option:
        model = model or self.model
        return self._scored(model, self.search(model).score(model.buffers(saved)))

    def nodes(self, option: Option) -> list[Node]:
        if option == self.default:
            return self.joint.default_plan()
        return option.model.saved_values(option.saved)

    def flops_redone(self, option: Option) -> int:
        ops = option.model.graph.ops
        redone = self.search(option.model).estimate(option.saved).redone
        return option.model.flops - self.model.flops + sum(ops[i].flops for i in redone)

    def models(self) -> Iterator[GraphModel]:
        """The graph as it is, and then any rewrites of it. They are made on demand."""
        yield self.model
        if self.joint.settings.slicing and not exchanges_plans(self.joint):
            yield from self._sliced_models()

    @functools.cached_property
    def _slicings(self) -> Variants:
        return Variants(self.joint, self.sizes)

    def _sliced_models(self) -> Iterator[GraphModel]:
        room, keeps = self.model.room, self.model.graph.caller_keeps_results
        for counts in self._slicings.counts:
            if counts not in self._rewritten:
                joint = self._slicings.build(counts)
                self._rewritten[counts] = GraphModel(joint, self.sizes, room, keeps)
            yield self._rewritten[counts]

    def model_of(self, plan: Plan) -> GraphModel:
        models = self._rewritten.values()
        return next((m for m in models if m.joint is plan.joint), self.model)

    def frontier(self, other_calls: float = 0) -> list[Option]:
        """Peaks ascending and times descending, up to the default plan."""
        options = [
            self._scored(model, plan)
            for model in self.models()
            for plan in self.search(model, other_calls).frontier()
        ]
        highest = self.default.footprint.peak(other_calls)
        options = [o for o in options if o.footprint.peak(other_calls) < highest]
        options.sort(key=lambda o: (o.footprint.peak(other_calls), o.time))
        frontier: list[Option] = []
        for option in options:
            if not frontier or option.time < frontier[-1].time:
                frontier.append(option)
        return [*frontier, self.default]

    def best_under(self, limit: int, other_calls: float = 0) -> Option | None:
        """The fastest plan found whose estimated peak is at most ``limit``."""
        if self.default.footprint.peak(other_calls) <= limit:
            return self.default
        best = None
        for model in self.models():
            if plan := self.search(model, other_calls).best_under(limit):
                option = self._scored(model, plan)
                if best is not None and option.time >= best.time:
                    break  # a later one would be slower still
                best = option
        return best

    def measure(self, option: Option) -> Footprint:
        """The plan's real footprint. Only Inductor's differs from the estimate."""
        key = option.model, option.saved
        if self.joint.inductor and key not in self._measured:
            try:
                schedule = InductorSchedule(option.model.joint, self.nodes(option))
                self._measured[key] = schedule.footprint(option.model)
            except Exception as error:
                log.debug("Inductor's schedule cannot be followed", exc_info=True)
                warn_once(
                    "A memory plan could not be checked against Inductor's schedule "
                    f"({type(error).__name__}; TORCH_LOGS=+aot shows more), so its "
                    "real peak may pass the limit. Leave about 15% of room."
                )
                self._measured[key] = option.footprint
        return self._measured.get(key, option.footprint)

    def lowest(self, other_calls: float = 0) -> Option:
        """The plan with the lowest real peak, among the lowest few by estimate."""
        frontier = self.frontier(other_calls)
        if not self.joint.inductor:
            return frontier[0]
        near = _MODEL_ERROR * frontier[0].footprint.peak(other_calls)
        close = [o for o in frontier if o.footprint.peak(other_calls) <= near]
        candidates = close[0], close[len(close) // 2], close[-1]
        return min(
            candidates, key=lambda o: (self.measure(o).peak(other_calls), o.time)
        )

    def fit(
        self, excess: Callable[[Footprint], int], limit: int, other_calls: float = 0
    ) -> Option:
        """The fastest plan whose real footprint has no ``excess``; else the lowest.

        ``limit`` is the peak at which that is expected.
        """
        inexact = _MODEL_ERROR if self.joint.inductor else 1
        may_fit = self.default.footprint.peak(other_calls) <= limit * inexact
        if may_fit and excess(self.measure(self.default)) <= 0:
            return self.default
        # The estimates between which the best plan lies.
        low, high = 0, self.default.footprint.peak(other_calls) - 1
        best, target = None, limit
        for _ in range(_CHECKS):
            target = min(target, high)
            option = (
                self.best_under(target, other_calls) or self.frontier(other_calls)[0]
            )
            estimate = option.footprint.peak(other_calls)
            if not low < estimate <= high:
                break
            if (over := excess(self.measure(option))) > 0:
                high = estimate - 1
            else:
                best, low = option, estimate
                if over >= -_UNUSED_SHARE * limit:
                    break
            target = estimate - over
        return best or self.lowest(other_calls)
