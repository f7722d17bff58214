"""All the plans for one graph at one set of sizes, and the real memory of each."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator

from torch._functorch import config
from torch.fx import Node

from ..graphs.partitioner import choose_saved, is_primal
from ..graphs.planning_graph import PlanningGraph
from ..graphs.sizes import Sizes, tensors_of
from ..inductor.schedule import InductorSchedule
from ..memory_model.graph import Buffers, Phase
from ..memory_model.plan import Footprint, Plan
from ..memory_model.simulator import Estimate
from ..rewrites import enabled_rewrites
from ..rewrites.base import Variant
from ..search.frontier import PeakSearch
from ..search.known import KnownPlans
from ..warn import warn_once
from .decision import Decision
from .graph_model import GraphModel
from .ranks import exchanges_plans


log = logging.getLogger(__name__)

# Under Inductor, the real peak is usually within this factor of the estimate.
_MODEL_ERROR = 1.15
# Checking a plan's real peak lowers the graph once more. So few plans are checked, and
# checking stops at one that leaves no more than this fraction of the limit unused.
_CHECKS = 3
_UNUSED_SHARE = 0.05
# The search runs this many times longer under Inductor, where lowering costs far more.
_INDUCTOR_EFFORT = 4
# The number of blocks that a model is assumed to have, where that is not known.
MANY_CALLS = 8
# Similar plans have similar errors in their estimates. Adding this fraction of a plan's
# saved bytes to its peak leads the search to a different plan, which may measure lower.
_SOME_CALLS = 0.1
# If saving nothing peaks within this factor of the lowest plan, the graph is taken to
# be a single block. Recomputing several blocks at once would peak higher.
_BLOCK_PEAK = 2.5
# A quick search accepts a peak this far from the lower bound towards the default plan.
_QUICK_LEEWAY = 0.05
# A plan that takes at most this many times its graph's own time redoes next to nothing.
_LITTLE_REDONE = 1.01


class PlanSpace:
    """``Plan.variant`` numbers the graph's variants. 0 is the graph as it is."""

    def __init__(
        self,
        joint: PlanningGraph,
        sizes: Sizes,
        room: float = math.inf,
        caller_keeps_results: bool = True,
        known: KnownPlans | None = None,
    ) -> None:
        """``room`` is the most bytes that measuring a kernel may take."""
        self.joint, self.sizes, self._known = joint, sizes, known
        self._enabled_rewrites = enabled_rewrites()
        # The shape guards that each variant needs. Only ``decide`` adds any.
        self._guards: dict[int, list[Callable[[], object]]] = {0: []}
        self.model = GraphModel(joint, sizes, room, caller_keeps_results)
        # The model of each variant that has been built.
        self.models = {0: self.model}
        self._searches: dict[tuple[int, float], PeakSearch] = {}
        self._measured: dict[tuple[int, Buffers], Plan] = {}
        graph = self.model.graph
        forward = graph.ops_in(Phase.FORWARD)
        self.forward_flops = sum(graph.ops[index].flops for index in forward)
        self.default = self.plan_of(Decision(joint, joint.default_plan()))

    @functools.cached_property
    def _leanest_min_cut(self) -> list[Node]:
        with config.patch(aggressive_recomputation=True):
            return choose_saved(self.joint.graph, self.joint.node_info, 1.0)

    def search(self, variant: int, other_calls: float = 0) -> PeakSearch:
        """One variant's search, while ``other_calls`` await their backward."""
        if (variant, other_calls) not in self._searches:
            model = self.models[variant]
            fastest = model.buffers(model.joint.default_plan())
            if variant:  # a variant's backward may read an output, such as the logits
                fastest |= model.graph.results & model.graph.savable
            self._searches[variant, other_calls] = PeakSearch(
                model.graph,
                fastest,
                lambda: model.buffers(model.joint.named(self._leanest_min_cut)),
                other_calls,
                _INDUCTOR_EFFORT if self.joint.inductor else 1,
                self._known,
            )
        return self._searches[variant, other_calls]

    def _labelled(self, variant: int, plan: Plan) -> Plan:
        """Record the plan's variant, and the FLOPs that the variant itself repeats."""
        flops = plan.flops_redone + self.models[variant].flops - self.model.flops
        is_exact = not self.joint.inductor
        return plan._replace(variant=variant, flops_redone=flops, is_exact=is_exact)

    def plan_of(self, decision: Decision) -> Plan:
        """The plan that saves the decision's nodes, which are matched by name."""
        models = self.models.items()
        variant = next((i for i, m in models if m.joint is decision.joint), 0)
        model = self.models[variant]
        saved = model.buffers(model.joint.named(decision.saved))
        return self._labelled(variant, self.search(variant).score(saved))

    def _nodes(self, plan: Plan) -> list[Node]:
        if (plan.variant, plan.saved) == (0, self.default.saved):
            return self.joint.default_plan()
        return self.models[plan.variant].saved_values(plan.saved)

    def decide(self, plan: Plan) -> Decision:
        """Turn the plan that will run into a decision. This adds the plan's guards."""
        for add_guard in self._guards[plan.variant]:
            add_guard()
        joint, nodes = self.models[plan.variant].joint, self._nodes(plan)
        if nodes is self.joint.default_plan():
            return Decision(joint, nodes, reason="the default plan fits the limit")
        return Decision(joint, nodes, "peak")

    def estimate(self, plan: Plan) -> Estimate:
        return self.search(plan.variant).estimate(plan.saved)

    @functools.cached_property
    def _rewrites(self) -> list[Variant]:
        if exchanges_plans(self.joint):  # the ranks compare their nodes by name
            return []
        with self.sizes.deferring_guards() as self._guards_of_all:
            found = (find(self.joint, self.sizes) for find in self._enabled_rewrites)
            return list(itertools.chain(*found))

    def variants(
        self, last_only: bool = False, to_beat: Callable[[], float] = lambda: math.inf
    ) -> Iterator[int]:
        """The graph as it is, and then its variants, the fastest first.

        Each is built on demand. They stop at one no faster than ``to_beat()``.
        """
        yield 0
        room, keeps = self.model.room, self.model.graph.caller_keeps_results
        try:
            numbered = list(enumerate(self._rewrites, 1))
            for index, variant in numbered[-1 if last_only else 0 :]:
                if self.model.time_with(variant.repeated_ops()) >= to_beat():
                    return
                if index not in self.models:
                    with self.sizes.deferring_guards() as guards:
                        joint = variant.build()
                    self._guards[index] = self._guards_of_all + guards
                    self.models[index] = GraphModel(joint, self.sizes, room, keeps)
                yield index
        except Exception as error:
            # Only a copy of the graph was touched, so the plans so far still stand.
            log.debug("A graph cannot be rewritten", exc_info=True)
            warn_once(
                f"A graph could not be sliced ({type(error).__name__}; TORCH_LOGS=+aot "
                "shows more), so its lowest peak is higher than it might be."
            )

    def frontier(
        self, other_calls: float = 0, variants: Iterable[int] = ()
    ) -> list[Plan]:
        """Peaks ascending and times descending, up to the default plan.

        It covers every variant, unless some ``variants`` are named.
        """
        plans = [
            self._labelled(variant, plan)
            for variant in variants or self.variants()
            for plan in self.search(variant, other_calls).frontier()
        ]
        highest = self.default.footprint.peak(other_calls)
        plans = [plan for plan in plans if plan.footprint.peak(other_calls) < highest]
        plans.sort(key=lambda plan: (plan.footprint.peak(other_calls), plan.time))
        frontier: list[Plan] = []
        for plan in plans:
            if not frontier or plan.time < frontier[-1].time:
                frontier.append(plan)
        return [*frontier, self.default]

    def _fastest(self, best_of: Callable[[int], Plan | None]) -> Plan | None:
        """The fastest of the plans that ``best_of`` gives for each variant."""
        best: Plan | None = None

        def best_time() -> float:
            return math.inf if best is None else best.time

        for variant in self.variants(to_beat=best_time):
            if self.models[variant].time >= best_time():
                break
            if plan := best_of(variant):
                if plan.time >= best_time():
                    break  # a later variant would be slower still
                best = self._labelled(variant, plan)
                if variant and plan.time <= _LITTLE_REDONE * self.models[variant].time:
                    break  # finer slices could only make room to redo less
        return best

    def best_under(self, limit: int) -> Plan | None:
        """The fastest plan found whose estimated peak is at most ``limit``."""
        if self.default.peak <= limit:
            return self.default
        return self._fastest(lambda variant: self.search(variant).best_under(limit))

    def best_within(
        self, excess: Callable[[Footprint], int], other_calls: Iterable[float]
    ) -> Plan | None:
        """The fastest plan found whose estimate has no ``excess``.

        The excess may come from a plan's peak or from what it holds between its
        passes, so the search is repeated for each number of ``other_calls``.
        """
        if excess(self.default.footprint) <= 0:
            return self.default

        def fits(plan: Plan | None) -> bool:
            return plan is not None and excess(plan.footprint) <= 0

        def best_of(variant: int) -> Plan | None:
            found: list[Plan] = []
            for search in (self.search(variant, calls) for calls in other_calls):
                for plan in list(filter(fits, search.frontier()))[-1:]:
                    room = search.peak(plan) - excess(plan.footprint)
                    filled = search.best_under(room)
                    found += [plan, filled] if filled and fits(filled) else [plan]
            return min(found, key=lambda plan: plan.time, default=None)

        return self._fastest(best_of)

    def measure(self, plan: Plan) -> Plan:
        """``plan`` with its real footprint. Without Inductor, that is the estimate."""
        key, model = (plan.variant, plan.saved), self.models[plan.variant]
        if not plan.is_exact and key not in self._measured:
            try:
                with self.sizes.deferring_guards():  # the real lowering adds its own
                    schedule = InductorSchedule(model.joint, self._nodes(plan))
                footprint = schedule.footprint(model.graph, self.sizes, model.room)
            except Exception as error:
                log.debug("Inductor's schedule cannot be followed", exc_info=True)
                warn_once(
                    "A memory plan could not be checked against Inductor's schedule "
                    f"({type(error).__name__}; TORCH_LOGS=+aot shows more), so its "
                    "real peak may pass the limit. Leave about 15% of room."
                )
                footprint = plan.footprint
            self._measured[key] = plan._replace(footprint=footprint)
        footprint = self._measured.get(key, plan).footprint
        return plan._replace(footprint=footprint, is_exact=True)

    def lowest_or_fitting(self, limit: int) -> Plan:
        """The lowest plan, unless a faster one that was measured fits too."""
        lowest = self.lowest()
        fitting = (plan for plan in self._measured.values() if plan.peak <= limit)
        return min(fitting, key=lambda plan: plan.time, default=lowest)

    def lowest(self) -> Plan:
        """The plan with the lowest real peak, among the lowest few by estimate."""
        frontier = self.frontier()
        if not self.joint.inductor:
            return frontier[0]
        close = [p for p in frontier if p.peak <= _MODEL_ERROR * frontier[0].peak]
        unlike = min(
            self.frontier(_SOME_CALLS, [close[0].variant]),
            key=lambda plan: (plan.peak, plan.time),
        )
        plans = close[0], close[-1], unlike
        return min(plans, key=lambda plan: (self.measure(plan).peak, plan.time))

    def returns_a_loss(self) -> bool:
        results = (v for node in self.joint.results() if node for v in tensors_of(node))
        return any(value.dim() == 0 and value.is_floating_point() for value in results)

    def _passes_activations_on(self) -> bool:
        """Whether it takes activations and returns no loss, as a model's block does."""
        info = self.joint.node_info
        pairs = zip(filter(is_primal, info.inputs), self.joint.gradients())
        static = info.static_lifetime_input_nodes
        takes_activations = any(g is not None and x not in static for x, g in pairs)
        return takes_activations and not self.returns_a_loss()

    def lean(
        self, room: float = 0, quick: bool = False, is_followed: bool = False
    ) -> Plan:
        """The lowest plan; or for one block of many, the plan that saves nothing.

        Blocks' saved tensors add up, and their peaks do not.
        The search stops at the first variant whose peak is within ``room``. A ``quick``
        search tries only the last variant, and may miss the lowest plan. If the graph
        ``is_followed`` by others, its saved bytes are added to its peak.
        """
        plans, may_be_block = [], self._passes_activations_on()
        floor = self.model.graph.floor()
        room = max(room, floor + quick * _QUICK_LEEWAY * (self.default.peak - floor))
        for variant in self.variants(last_only=quick):
            search = self.search(variant)
            plan = search.low() if quick else search.frontier()[0]
            bare = search.score(frozenset())
            if may_be_block and bare.peak <= _BLOCK_PEAK * plan.peak:
                plan = bare
            elif is_followed and search.graph.ops_in(Phase.FORWARD):
                plan = min(plan, search.sparest(), key=lambda p: p.footprint.peak(1))
            plans.append(self._labelled(variant, plan))
            if plan.peak <= room:
                break
        calls = MANY_CALLS if may_be_block else 0
        return min(plans, key=lambda plan: plan.footprint.peak(calls))

    def fit(
        self,
        pick: Callable[[int], Plan | None],
        excess: Callable[[Footprint], int],
        limit: int,
    ) -> Plan | None:
        """The fastest plan found whose real footprint has no ``excess`` over ``limit``.

        ``pick(margin)`` is the fastest plan whose estimate stays that many bytes under.
        Each try uses the error in the previous plan's estimate as its margin.
        """
        best, margin, default = None, 0, self.default
        doubt = (_MODEL_ERROR - 1) * default.peak * self.joint.inductor
        if excess(default.footprint) <= doubt:
            if (over := excess(self.measure(default).footprint)) <= 0:
                return default
            margin = over - excess(default.footprint)
        for _ in range(_CHECKS):
            plan = pick(margin)
            if plan is None or (best is not None and plan.time >= best.time):
                break
            if (over := excess(self.measure(plan).footprint)) <= 0:
                best = plan
                if over >= -_UNUSED_SHARE * limit:
                    break
            elif best is not None:
                break
            margin = over - excess(plan.footprint)
        return best
