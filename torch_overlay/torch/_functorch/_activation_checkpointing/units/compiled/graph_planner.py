"""Plan one graph under ``step_memory_limit``: by a guess, and later to its share."""

import dataclasses
import functools
import hashlib
import inspect

import torch
from torch.utils.checkpoint import CheckpointPolicy

from ...graphs.nodes import is_collective
from ...graphs.planning_graph import PlanningGraph
from ...graphs.size_ranges import bytes_by_growth, SizeRange
from ...graphs.sizes import limited_device, Sizes, tensors_of
from ...memory_model.plan import Footprint, Plan
from ...peak.decision import decide_by_budget, Decision
from ...peak.inference import fit_inference
from ...peak.planner import PeakPlanner
from ...peak.refusal import input_shapes
from ...peak.space import MANY_CALLS, PlanSpace
from ...plan.planning import StepPlan
from ...plan.sharing import Share
from ...warn import logging_failure, warn_once, warnings_so_far
from .controller import Controller
from .graphs import Compile, StepGraph
from .request import current_request, GraphFacts, StepRequest


# Gradients and Adam's two moments, which the first step has yet to allocate.
_COPIES_TO_COME = 3
# A first compile, or a probe, takes at most this share of the room that seems free.
_CAUTION = 0.4
# A graph that returns no loss may be a block, with this many calls waiting at once.
_MOST_BLOCKS = 32
# Slicing a graph that peaks under this share of the limit makes no room worth having.
_SMALL = 0.05


def _identity(graph: torch.fx.Graph) -> str:
    def name(target: object) -> str:  # a function's text has its address
        return target.__name__ if inspect.isfunction(target) else str(target)

    nodes = [
        (name(node.target), [(value.shape, value.dtype) for value in tensors_of(node)])
        for node in graph.nodes
    ]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()


class StepPlanner(PeakPlanner):
    def __init__(self, joint: PlanningGraph, request: StepRequest) -> None:
        super().__init__(joint)
        self._request, self._target = request, 0
        tags = (node.meta.get("recompute") for node in joint.graph.nodes)
        self._has_checkpoint = CheckpointPolicy.PREFER_RECOMPUTE in tags
        if request.has_limit:
            self.plans_for_peak, joint.keeps_default_plan = True, False

    @functools.cached_property
    def _facts(self) -> GraphFacts:
        graph = self.joint.graph
        return GraphFacts(_identity(graph), limited_device(graph), self._has_checkpoint)

    def _without_results(self, plan: Plan) -> Plan:
        """``plan`` less the results that the caller keeps: the step counts those."""
        graph, footprint = self.space.models[plan.variant].graph, plan.footprint
        kept = graph.bytes_of(graph.results) * graph.caller_keeps_results
        footprint = footprint._replace(backward=footprint.backward - kept)
        return plan._replace(footprint=footprint)

    def _candidates(self, first: Plan | None = None) -> list[Plan]:
        """The frontier's plans. To save time, it stops at the variant of ``first``."""
        variants, is_large = [], self.space.default.peak > _SMALL * self._target
        for variant in self.space.variants():
            variants.append(variant)
            if first is not None and variant >= max(first.variant, is_large):
                break
        plans = self.space.frontier(0, variants)
        if not self.space.returns_a_loss():
            plans += self.space.frontier(MANY_CALLS, variants)
        return list(dict.fromkeys(plans))

    def _describe(self, graph: StepGraph, plan: Plan) -> None:
        """Store the frontier on ``graph``, if it lacks the variant of ``plan``."""
        if graph.reaches(plan.variant):
            return
        space, sizes = self.space, self.space.sizes
        totals = bytes_by_growth(self.joint.graph, sizes)
        graph.growth = {expr: size / sizes.of(expr) for expr, size in totals.items()}
        graph.sizes, graph.input_shapes = sizes.values, input_shapes(space.model)
        candidates = self._candidates(plan if self._request.has_limit else None)
        graph.plans = list(map(self._without_results, candidates))
        graph.forward_flops, graph.default_time = (
            space.forward_flops,
            space.default.time,
        )
        graph.gradient_bytes = space.model.parameter_gradient_bytes()

    def _compile(self, graph: StepGraph, plan: Plan) -> Compile:
        self._describe(graph, plan)
        # The frontier's times are scaled by the load, which is only roughly right. This
        # plan's time is scaled alike, or an equal plan could seem worth a recompile.
        sizes, slowdown = (
            self.space.sizes.values,
            plan.time / (self.space.default.time or 1),
        )
        time = (
            slowdown * graph.default_time * graph.load(sizes) / graph.load(graph.sizes)
        )
        return Compile(graph, self._without_results(plan)._replace(time=time), sizes)

    def _plan_at(self, controller: Controller, sizes: Sizes) -> PlanSpace:
        pager, known = controller.pager, controller.plans.known
        self._target = 0 if pager.policy.limit == "lowest" else pager.target
        # Probes run kernels, which a device that is paging has no room for.
        room = max(pager.limit.target - pager.level, 0) * _CAUTION
        if room < (wanted := _CAUTION * _CAUTION * pager.target) and pager.may_move:
            room += _CAUTION * pager.evict(int((wanted - room) / _CAUTION))
        self.space = PlanSpace(self.joint, sizes, room, False, known)
        return self.space

    def _for_its_share(
        self,
        controller: Controller,
        step_plan: StepPlan,
        graph: StepGraph,
        sizes: Sizes,
    ) -> Compile:
        space, sharing = self._plan_at(controller, sizes), step_plan.sharing()
        _, mix = step_plan.shares[graph.name]
        excess_of = step_plan.excess_of(graph.name)
        calls = (
            sharing.other_calls(graph.name),
            0 if space.returns_a_loss() else MANY_CALLS,
        )

        def excess(footprint: Footprint) -> int:
            return excess_of(graph.charged(footprint))

        def pick(margin: int) -> Plan | None:
            return space.best_within(lambda f: excess(f) + margin, sorted(set(calls)))

        plan = space.fit(pick, excess, step_plan.target + step_plan.paged) or min(
            self._candidates(), key=lambda plan: excess(plan.footprint)
        )
        compile = self._compile(graph, space.measure(plan))
        compile.has_share, compile.mix = True, mix
        controller.plans.revise(graph.name, Share(graph.scaled(compile.plan, 1), mix))
        return compile

    def _first(self, controller: Controller, graph: StepGraph) -> Compile:
        room = controller.first_room()
        space = self._plan_at(controller, self.range.current)
        is_followed, plan = not space.returns_a_loss(), space.default
        to_come = _COPIES_TO_COME * space.model.parameter_gradient_bytes()
        calls = _MOST_BLOCKS if is_followed else 1
        ample = (
            plan.peak + (calls - 1) * plan.footprint.held + calls * to_come
        ) / _CAUTION
        if room < ample:
            plan = space.lean(
                _CAUTION * max(room - to_come, 0), is_followed=is_followed
            )
        compile = self._compile(graph, plan)
        compile.room, compile.ample_room = room, ample
        return compile

    def _shared(self, controller: Controller, graph: StepGraph) -> Compile:
        step_plan, wanted = controller.plans.current, graph.shared_sizes
        if step_plan is None or wanted is None or graph.name not in step_plan.shares:
            # The graph has resumed a share that does not serve this call.
            compile = self._first(controller, graph)
            compile.has_share = True
            return compile
        sizes = self.range.at(wanted) or self.range.at(graph.largest)
        return self._for_its_share(
            controller, step_plan, graph, sizes or self.range.current
        )

    def _within_the_limit(self, controller: Controller) -> Decision:
        graph, warnings = self._request.join(controller, self._facts), warnings_so_far()
        if self.joint.settings.peak_limit is not None:
            warn_once(
                "step_memory_limit is set, so activation_memory_peak_limit is ignored."
            )
        # Ranks plan apart, so none may redo a collective, even inside a checkpoint.
        for node in self.joint.node_info.required_fw_nodes:
            if is_collective(node.target):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        compile = (self._shared if graph.runs_share else self._first)(controller, graph)
        self._request.answer = controller, compile
        # A compile from the cache would not repeat a warning.
        is_planned = controller.plans.current is not None or not compile.has_share
        record = self._request.record
        if record and is_planned and warnings_so_far() == warnings:
            record.facts = self._facts
            record.compile = dataclasses.replace(compile, graph=graph.detached())
        decision = self.space.decide(compile.plan)
        decision.step_graph = graph.name
        decision.peak = compile.plan.peak if compile.has_share else None
        return decision

    def choose(self) -> Decision:
        request, controller = self._request, None
        # A nested region keeps its default plan: the graph around it redoes it or not.
        is_nested = "desc" not in self.joint.graph.output_node().meta
        request.is_set_aside = request.is_hooked
        if not (is_nested or request.is_hooked):
            controller = request.controller_for(limited_device(self.joint.graph))
        if request.has_limit:
            if controller is None:
                return decide_by_budget(self.joint, 1.0)
            return self._within_the_limit(controller)
        decision = super().choose()
        if controller is not None:  # the step is only measured, for its report
            with logging_failure():
                graph = request.join(controller, self._facts)
                plan = self.space.plan_of(decision)
                request.answer = controller, self._compile(graph, plan)
        return decision


def plan_inference_graph(module: torch.fx.GraphModule) -> None:
    """A graph with no backward never reaches the partitioner, so it is planned here."""
    if (request := current_request.get()) is None:
        return
    device, controller = limited_device(module.graph), None
    # Beside an accelerator, one on the CPU is more likely a helper than the model.
    if device.type != "cpu" or not torch.accelerator.is_available():
        controller = request.controller_for(device)
    if controller is not None and request.has_limit:
        fit_inference(
            module, SizeRange(module.graph).current, _CAUTION * controller.first_room()
        )


def planner_for_the_step(joint: PlanningGraph) -> PeakPlanner | None:
    request = current_request.get()
    return None if request is None else StepPlanner(joint, request)
