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
from .graphs.partitioner import is_primal
from .graphs.sizes import tensors_of
from .memory_model.graph import Phase
from .ranks import exchanges_plans
from .search.frontier import PeakSearch
from .slicing.variants import Variants


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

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
# Beside those checks, a longer search costs little. It gains most at low limits.
_INDUCTOR_EFFORT = 4
# Stands for the number of blocks in a model, where that is not known.
MANY_CALLS = 8
# Plans that are alike share the model's error. This much weight on what a plan holds
# leads the search to others, for when Inductor's schedule passes the limit.
_SOME_CALLS = 0.1
# Rebuilding a single block all at once takes at most this many times its lowest peak.
_BLOCK_PEAK = 2.5
# A quick search for the lowest peak ends this share of the way up from the floor.
_QUICK_LEEWAY = 0.05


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
            fastest = model.buffers(model.joint.default_plan())
            if model is not self.model:  # its loops may read a result
                fastest |= model.graph.results & model.graph.savable
            self._searches[model, other_calls] = PeakSearch(
                model.graph,
                fastest,
                lambda: model.buffers(model.joint.named(self._leanest_min_cut)),
                other_calls,
                _INDUCTOR_EFFORT if self.joint.inductor else 1,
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

    def models(
        self, finest_only: bool = False, to_beat: Callable[[], float] = lambda: math.inf
    ) -> Iterator[GraphModel]:
        """The graph as it is, and then any rewrites of it, the fastest first.

        They are made on demand, and end at one that cannot take less than
        ``to_beat()``.
        """
        yield self.model
        if self.joint.settings.slicing and not exchanges_plans(self.joint):
            yield from self._sliced_models(finest_only, to_beat)

    @functools.cached_property
    def _slicings(self) -> Variants:
        return Variants(self.joint, self.sizes)

    def _sliced_models(
        self, finest_only: bool, to_beat: Callable[[], float]
    ) -> Iterator[GraphModel]:
        room, keeps = self.model.room, self.model.graph.caller_keeps_results
        try:
            for variant in self._slicings.all[-1 if finest_only else 0 :]:
                if self.model.time_with(self._slicings.rebuilt(variant)) >= to_beat():
                    return
                if variant not in self._rewritten:
                    joint = self._slicings.build(variant)
                    self._rewritten[variant] = GraphModel(
                        joint, self.sizes, room, keeps
                    )
                yield self._rewritten[variant]
        except Exception as error:
            # Only a copy of the graph was touched, so the plans so far still stand.
            log.debug("A graph cannot be sliced", exc_info=True)
            warn_once(
                f"A graph could not be sliced ({type(error).__name__}; TORCH_LOGS=+aot "
                "shows more), so its lowest peak is higher than it might be."
            )

    def model_of(self, plan: Plan) -> GraphModel:
        models = self._rewritten.values()
        return next((m for m in models if m.joint is plan.joint), self.model)

    def frontier(
        self, other_calls: float = 0, models: Iterable[GraphModel] = ()
    ) -> list[Option]:
        """Peaks ascending and times descending, up to the default plan.

        It covers every form of the graph, unless some ``models`` are named.
        """
        options = [
            self._scored(model, plan)
            for model in models or self.models()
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

        def best_of(model: GraphModel) -> Option | None:
            plan = self.search(model, other_calls).best_under(limit)
            return plan and self._scored(model, plan)

        return self._fastest(best_of)

    def _fastest(self, best_of: Callable[[GraphModel], Option | None]) -> Option | None:
        best: Option | None = None

        def best_time() -> float:
            return math.inf if best is None else best.time

        for model in self.models(to_beat=best_time):
            if model.time >= best_time():
                break
            if option := best_of(model):
                if option.time >= best_time():
                    break  # a later form would be slower still
                best = option
        return best

    def best_within(
        self, excess: Callable[[Footprint], int], other_calls: Iterable[float]
    ) -> Option | None:
        """The fastest plan found whose estimate has no ``excess``.

        That may bind its peak or what it holds, so a few ``other_calls`` are tried.
        """
        if excess(self.default.footprint) <= 0:
            return self.default

        def best_of(model: GraphModel) -> Option | None:
            found = []
            for calls in other_calls:
                search = self.search(model, calls)
                if plans := [p for p in search.frontier() if excess(p.footprint) <= 0]:
                    filled = search.best_under(
                        plans[-1].peak - excess(plans[-1].footprint)
                    )
                    found += [
                        p for p in (plans[-1], filled) if p and excess(p.footprint) <= 0
                    ]
            return (
                self._scored(model, min(found, key=lambda p: p.cost)) if found else None
            )

        return self._fastest(best_of)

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

    def lowest(self) -> Option:
        """The plan with the lowest real peak, among the lowest few by estimate."""
        frontier = self.frontier()
        if not self.joint.inductor:
            return frontier[0]
        near = _MODEL_ERROR * frontier[0].footprint.peak()
        close = [option for option in frontier if option.footprint.peak() <= near]
        unlike = min(
            self.frontier(_SOME_CALLS, [close[0].model]),
            key=lambda option: (option.footprint.peak(), option.time),
        )
        options = close[0], close[-1], unlike
        return min(options, key=lambda o: (self.measure(o).peak(), o.time))

    def returns_a_loss(self) -> bool:
        results = (v for node in self.joint.results() if node for v in tensors_of(node))
        return any(value.dim() == 0 and value.is_floating_point() for value in results)

    def _is_a_link(self) -> bool:
        """Whether the graph passes activations on, as one of many blocks would."""
        info = self.joint.node_info
        pairs = zip(filter(is_primal, info.inputs), self.joint.gradients())
        static = info.static_lifetime_input_nodes
        takes_activations = any(g is not None and x not in static for x, g in pairs)
        return takes_activations and not self.returns_a_loss()

    def lean(
        self, room: float = 0, quick: bool = False, is_followed: bool = False
    ) -> Option:
        """The lowest plan, unless the graph may be one of many that are alive at once.

        It then holds nothing that it need not. The search for a lower peak stops at the
        first form of the graph that comes within ``room``. A ``quick`` one may miss it.
        If the graph ``is_followed`` by others, what it holds counts beside its peak.
        """
        options, is_a_link = [], self._is_a_link()
        floor = self.model.graph.floor()
        leeway = quick * _QUICK_LEEWAY * (self.default.footprint.peak() - floor)
        room = max(room, floor + leeway)
        for model in self.models(finest_only=quick):
            search = self.search(model)
            lowest = self._scored(
                model, search.low() if quick else search.frontier()[0]
            )
            bare = self._scored(model, search.score(frozenset()))
            is_block = bare.footprint.peak() <= _BLOCK_PEAK * lowest.footprint.peak()
            if is_block and is_a_link:
                lowest = bare
            elif is_followed and model.graph.ops_in(Phase.FORWARD):
                sparest = self._scored(model, search.sparest())
                lowest = min(lowest, sparest, key=lambda o: o.footprint.peak(1))
            options.append(lowest)
            if options[-1].footprint.peak() <= room:
                break
        calls = MANY_CALLS if is_a_link else 0
        return min(options, key=lambda option: option.footprint.peak(calls))

    def fit(
        self,
        pick: Callable[[int], Option | None],
        excess: Callable[[Footprint], int],
        limit: int,
    ) -> Option | None:
        """The fastest plan that was found whose real footprint has no ``excess``.

        ``pick(margin)`` is the fastest whose estimate stays that far under the
        ``limit``.
        """
        doubt = (_MODEL_ERROR - 1) * self.default.footprint.peak() * self.joint.inductor
        may_fit = excess(self.default.footprint) <= doubt
        if may_fit and excess(self.measure(self.default)) <= 0:
            return self.default
        best, margin = None, 0
        if may_fit:
            margin = excess(self.measure(self.default)) - excess(self.default.footprint)
        for _ in range(_CHECKS):
            option = pick(margin)
            if option is None or (best is not None and option.time >= best.time):
                break
            if (over := excess(self.measure(option))) <= 0:
                best = option
                if over >= -_UNUSED_SHARE * limit:
                    break
            elif best is not None:
                break
            margin = over - excess(option.footprint)
        return best
