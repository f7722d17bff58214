"""Plan one graph under ``step_memory_limit``: lean at first, and later to its share."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch._guards import CompileContext, TracingContext
from torch.utils.checkpoint import CheckpointPolicy

from ..graphs.nodes import is_collective
from ..graphs.planning_graph import PlanningGraph
from ..graphs.size_ranges import bytes_by_growth
from ..graphs.sizes import limited_device, Sizes, tensors_of
from ..memory_model.at_peak import at_peak
from ..memory_model.plan import Plan
from ..peak.decision import decide_by_budget, Decision
from ..peak.planner import PeakPlanner
from ..peak.refusal import describe_floor, input_shapes
from ..peak.space import MANY_CALLS, PlanSpace
from ..peak_limit import format_peak_limit
from ..warn import logging_failure, warn_once
from .census import Census, take_census
from .controller import Controller
from .graphs import Compile, StepGraph
from .messages import describe_residents
from .planning import StepLimitError, StepPlan
from .sharing import Mix, Share


# Gradients and Adam's two moments, which the first compile cannot see yet.
_COPIES_TO_COME = 3
# A lean plan, or a probe, takes at most this share of the room that seems to be free.
_CAUTION = 0.4
# A lean plan serves batches up to this many times larger than that of its compile.
_LEAN_GROWTH = 2


@dataclass
class StepRequest:
    """One graph's way through the compiler, under a step limit or a step's report."""

    has_limit: bool
    # The arguments of the call that is being compiled.
    args: Sequence[object]
    controller_for: Callable[[torch.device], Controller | None]
    # The planner's answer, if the graph is part of the step.
    answer: tuple[Controller, Compile] | None = None


current_request: ContextVar[StepRequest | None] = ContextVar("request", default=None)


def _identity(joint: PlanningGraph) -> str:
    """The same whenever Dynamo traces the same graph again."""
    nodes = [
        (str(node.target), [(value.shape, value.dtype) for value in tensors_of(node)])
        for node in joint.graph.nodes
    ]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()


def _device_has_room(device: torch.device, size: int) -> bool:
    with torch.utils._python_dispatch._disable_current_modes():
        try:
            torch.empty(size, dtype=torch.uint8, device=device)
        except RuntimeError:
            return False
    return True


class StepPlanner(PeakPlanner):
    def __init__(self, joint: PlanningGraph, request: StepRequest) -> None:
        super().__init__(joint)
        self._request = request
        if request.has_limit:
            self.plans_for_peak, joint.keeps_default_plan = True, False

    def _join(self, controller: Controller) -> StepGraph:
        name = str(CompileContext.current_compile_id() or "unknown")
        names = [graph.name.split("#")[0] for graph in controller.graphs.values()]
        if name in names:  # under DDP, one compile makes several graphs
            name += f"#{names.count(name)}"
        graph = controller.graphs.setdefault(_identity(self.joint), StepGraph(name))
        is_ddp = getattr(TracingContext.try_get(), "ddp_optimizer_ctx", None)
        graph.can_mix &= is_ddp is None and self._request.has_limit
        return graph

    def _without_results(self, plan: Plan) -> Plan:
        """The step measures what the caller keeps, so a plan must not count it too."""
        graph, footprint = self.space.models[plan.variant].graph, plan.footprint
        kept = graph.bytes_of(graph.results) * graph.caller_keeps_results
        footprint = footprint._replace(backward=footprint.backward - kept)
        return plan._replace(footprint=footprint)

    def _candidates(self, lean: Plan | None = None) -> list[Plan]:
        """With a ``lean`` plan that is known to fit, later variants are not built."""
        variants = []
        for variant in self.space.variants():
            variants.append(variant)
            if lean is not None and variant >= max(lean.variant, 1):
                break
        plans = self.space.frontier(0, variants)
        if not self.space.returns_a_loss():
            plans += self.space.frontier(MANY_CALLS, variants)
        return list(dict.fromkeys(plans))

    def _compile(
        self, graph: StepGraph, plan: Plan, has_share: bool, mix: Mix | None = None
    ) -> Compile:
        space, sizes = self.space, self.space.sizes
        if not graph.plans:
            totals = bytes_by_growth(self.joint.graph, sizes)
            graph.growth = {e: size / sizes.of(e) for e, size in totals.items()}
            graph.sizes, graph.input_shapes = sizes.values, input_shapes(space.model)
            candidates = self._candidates(plan if self._request.has_limit else None)
            graph.plans = list(map(self._without_results, candidates))
            graph.forward_flops = space.forward_flops
            graph.gradient_bytes = space.model.parameter_gradient_bytes()
        memory = space.models[plan.variant].graph
        alive = at_peak(memory, space.estimate(plan)).roles.keys()
        gradients = min(memory.bytes_of(memory.gradients & alive), graph.gradient_bytes)
        plan = self._without_results(plan)
        return Compile(graph, plan, sizes.values, has_share, mix, gradients)

    def _for_its_share(self, step_plan: StepPlan, name: str) -> Share:
        space, sharing = self.space, step_plan.sharing()
        mix = step_plan.shares[name].mix
        excess = sharing.excess(name, True, mix)
        calls = {sharing.other_calls(name), 0 if space.returns_a_loss() else MANY_CALLS}

        def pick(margin: int) -> Plan | None:
            return space.best_within(lambda f: excess(f) + margin, sorted(calls))

        plan = space.fit(pick, excess, step_plan.target) or min(
            self._candidates(), key=lambda plan: excess(plan.footprint)
        )
        plan = space.measure(plan)
        if self.range.is_dynamic:
            self.range.guard_above(space.sizes, plan.peak, 0)
        return Share(plan, mix)

    def _lean(self, controller: Controller, census: Census, level: int) -> Plan:
        space, is_dynamic = self.space, self.range.is_dynamic
        copies = _COPIES_TO_COME if controller.steps == 0 else 1
        free = controller.target - level - copies * census.trainable_bytes
        controller.expect_room(free)
        growth = _LEAN_GROWTH if is_dynamic else 1
        lean = functools.partial(space.lean, is_followed=not space.returns_a_loss())
        plan = lean(free * _CAUTION / growth)
        if is_dynamic and plan != lean(0):
            self.range.guard_above(space.sizes, plan.peak, plan.peak * (growth - 1))
        return plan

    def _refusal(
        self, controller: Controller, census: Census, level: int, plan: Plan
    ) -> StepLimitError | None:
        """An error, if neither the limit nor the device has room for ``plan``."""
        if level + plan.peak <= (limit := controller.limit or 0):
            return None
        if _device_has_room(controller.device, plan.peak):
            warn_once(
                "step_memory_limit cannot be met. The step goes on for now, to "
                "measure the lowest limit that would do."
            )
            return None
        details = (
            f" That counts only what exists so far:{describe_residents(census)}"
            f"\n  this graph's least activations: {format_peak_limit(plan.peak)}"
            f"{describe_floor(self.space, plan)}"
        )
        needed = math.ceil((level + plan.peak) / (1 - controller.reserve))
        return StepLimitError(limit, needed, details)

    def _shared_sizes(self, graph: StepGraph) -> Sizes | None:
        """The sizes of the graph's share, if the call that is compiling may run it."""
        if graph.shared_sizes is None or not graph.takes_share_now():
            return None
        sizes = self.range.at(graph.shared_sizes) or self.range.at(graph.seen)
        if sizes is not None and not self.range.is_within(sizes):
            self.range.guard_beyond(sizes)
            return None
        return sizes

    def _within_the_limit(self, controller: Controller, graph: StepGraph) -> Decision:
        if self.joint.settings.peak_limit is not None:
            warn_once(
                "step_memory_limit is set, so activation_memory_peak_limit is ignored."
            )
        # Ranks plan apart, so none may redo a collective, even inside a checkpoint.
        for node in self.joint.node_info.required_fw_nodes:
            if is_collective(node.target):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        census = take_census(controller.device.type, self._request.args)
        is_cpu = controller.device.type == "cpu"
        level = census.total if is_cpu else controller.meter.level()
        room, sizes = max(controller.target - level, 0), self._shared_sizes(graph)
        self.space = PlanSpace(
            self.joint, sizes or self.range.current, room * _CAUTION, False
        )
        if sizes is not None and controller.plan is not None:
            share = self._for_its_share(controller.plan, graph.name)
            controller.revise(graph.name, share)
            compile = self._compile(graph, share.plan, True, share.mix)
            decision = self.space.decide(share.plan)
            decision.peak = share.plan.peak
        else:
            plan = self._lean(controller, census, level)
            compile, decision = (
                self._compile(graph, plan, False),
                self.space.decide(plan),
            )
            decision.error = self._refusal(controller, census, level, plan)
        self.warn_of_guesses()
        self._request.answer, decision.step_graph = (controller, compile), graph.name
        return decision

    def choose(self) -> Decision:
        request, controller = self._request, None
        # A nested region keeps its default plan: the graph around it redoes it or not.
        if "desc" in self.joint.graph.output_node().meta:
            controller = request.controller_for(limited_device(self.joint.graph))
        if request.has_limit:
            if controller is None:
                return decide_by_budget(self.joint, 1.0)
            return self._within_the_limit(controller, self._join(controller))
        decision = super().choose()
        if controller is not None:  # the step is only measured, for its report
            with logging_failure():
                plan, graph = self.space.plan_of(decision), self._join(controller)
                request.answer = controller, self._compile(graph, plan, False)
        return decision


def planner_for_the_step(joint: PlanningGraph) -> PeakPlanner | None:
    request = current_request.get()
    return None if request is None else StepPlanner(joint, request)
