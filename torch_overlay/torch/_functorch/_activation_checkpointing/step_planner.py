"""Plan one graph under ``step_memory_limit``: lean at first, and later to its share."""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Any, TYPE_CHECKING

import torch
from torch._guards import CompileContext, TracingContext
from torch.utils.checkpoint import CheckpointPolicy

from .call_checks import warn_once
from .graphs.nodes import is_collective
from .graphs.size_ranges import bytes_by_growth
from .graphs.sizes import limited_device, tensors_of
from .memory_model.at_peak import at_peak
from .peak_limit import format_peak_limit
from .plan_space import MANY_CALLS, PlanSpace
from .refusal import describe_floor, input_shapes
from .report.files import logging_failure
from .step.census import take_census
from .step.graphs import Compile, StepGraph
from .step.messages import describe_residents
from .step.planning import StepLimitError
from .step.sharing import Choice


if TYPE_CHECKING:
    from .graphs.joint import JointGraph
    from .graphs.plan import Plan
    from .memory_model.simulator import Footprint
    from .peak_planner import PeakPlanner
    from .plan_space import Option
    from .step.census import Census
    from .step.controller import Controller


# A key of the joint module's ``meta``, for the ``StepRequest``.
STEP_REQUEST = "step_request"
# Gradients and Adam's two moments, which the first compile cannot see yet.
_COPIES_TO_COME = 3
# A lean plan, or a probe, takes at most this share of the room that seems to be free.
_CAUTION = 0.4
# A lean plan serves batches up to this many times larger than that of its compile.
_LEAN_GROWTH = 2


def _identity(joint: JointGraph) -> str:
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


class StepPlanner:
    def __init__(self, planner: PeakPlanner) -> None:
        self._planner, self.joint = planner, planner.joint
        self._request: Any = self.joint.module.meta.get(STEP_REQUEST)
        self._controller: Any = None
        # A nested region keeps its default plan: the graph around it redoes it or not.
        if self._request is not None and "desc" in self.joint.graph.output_node().meta:
            self._controller = self._request.open(limited_device(self.joint.graph))
        if self._controller is not None:
            name = str(CompileContext.current_compile_id() or "unknown")
            graphs = self._controller.graphs
            # Under DDP, one compile makes several graphs.
            if twins := sum(g.name.split("#")[0] == name for g in graphs.values()):
                name += f"#{twins}"
            self._graph = graphs.setdefault(_identity(self.joint), StepGraph(name))
            context = TracingContext.try_get()
            self._graph.can_mix &= getattr(context, "ddp_optimizer_ctx", None) is None

    def _choice(
        self, space: PlanSpace, option: Option, exact: Footprint | None = None
    ) -> Choice:
        footprint, graph = exact or option.footprint, option.model.graph
        if graph.caller_keeps_results:  # the step measures what the caller keeps
            backward = footprint.backward - graph.bytes_of(graph.results)
            footprint = footprint._replace(backward=backward)
        is_exact = exact is not None or not self.joint.inductor
        return Choice(footprint, option.time, space.flops_redone(option), is_exact)

    def _candidates(self, space: PlanSpace, lean: Option | None = None) -> list[Option]:
        """With a ``lean`` plan that is known to fit, finer slices are not looked at."""
        models = []
        for model in space.models():
            models.append(model)
            if lean is not None and lean.model in models and len(models) > 1:
                break
        options = space.frontier(0, models)
        if not space.returns_a_loss():
            options += space.frontier(MANY_CALLS, models)
        return list(dict.fromkeys(options))

    def _record(
        self, space: PlanSpace, option: Option, choice: Choice, has_share: bool
    ) -> None:
        graph, model = self._graph, option.model
        if not graph.options:
            sizes, lean = space.sizes, option if self._controller.limit else None
            totals = bytes_by_growth(self.joint.graph, sizes)
            graph.growth = {
                expr: size / sizes.of(expr) for expr, size in totals.items()
            }
            graph.sizes, graph.input_shapes = sizes.values, input_shapes(space.model)
            graph.options = [
                self._choice(space, o) for o in self._candidates(space, lean)
            ]
            graph.forward_flops = space.forward_flops
            graph.gradient_bytes = space.model.parameter_gradient_bytes()
        roles = at_peak(model.graph, space.search(model).estimate(option.saved)).roles
        gradients = model.graph.bytes_of(model.graph.gradients & roles.keys())
        self._request.compile = Compile(
            graph,
            choice,
            space.sizes.values,
            has_share,
            min(gradients, graph.gradient_bytes),
            self._request.on_guard,
        )

    def observe(self, plan: Plan) -> None:
        """Offer the step a plan that was chosen without it, for the report's sake."""
        if self._controller is not None and self._controller.limit is None:
            self._graph.can_mix = False  # under a limit, no call would run this plan
            with logging_failure():
                space = self._planner.space
                option = space.option(plan.saved, space.model_of(plan))
                self._record(space, option, self._choice(space, option), False)

    def _space(self, sizes: Any, room: float) -> PlanSpace:
        space = PlanSpace(self.joint, sizes, room, caller_keeps_results=False)
        self._planner.space = space
        return space

    def _to_share(self, controller: Controller, sizes: Any, room: float) -> Plan:
        space, graph, size_range = (
            self._space(sizes, room),
            self._graph,
            self._planner.range,
        )
        sharing: Any = controller.sharing
        mix = sharing.chosen[graph].mix
        excess = sharing.excess(graph, True, mix)
        weights = {sharing.other_calls(graph)} | (
            {0} if space.returns_a_loss() else {MANY_CALLS}
        )

        def pick(margin: int) -> Option | None:
            return space.best_within(lambda f: excess(f) + margin, sorted(weights))

        option = space.fit(pick, excess, controller.target) or min(
            self._candidates(space), key=lambda option: excess(option.footprint)
        )
        footprint = space.measure(option)
        choice = self._choice(space, option, footprint)._replace(mix=mix)
        sharing.choose(graph, choice)
        if size_range.is_dynamic:
            size_range.guard_above(space.sizes, footprint.peak(), 0)
        self._record(space, option, choice, True)
        return self._planner.as_plan(option, footprint.peak())

    def _lean(
        self, controller: Controller, census: Census, level: int, room: float
    ) -> Plan:
        size_range = self._planner.range
        space = self._space(size_range.current, room)
        is_first_step = controller.steps == 0
        to_come = census.trainable_bytes * (_COPIES_TO_COME if is_first_step else 1)
        growth = _LEAN_GROWTH if size_range.is_dynamic else 1
        free = controller.target - level - to_come
        controller.expect_room(free)
        lean = functools.partial(space.lean, is_followed=not space.returns_a_loss())
        option = lean(free * _CAUTION / growth)
        peak = option.footprint.peak()
        if size_range.is_dynamic and option != lean(0):
            size_range.guard_above(space.sizes, peak, peak * (growth - 1))
        self._record(space, option, self._choice(space, option), False)
        plan = self._planner.as_plan(option, None)
        limit = controller.limit or 0
        if level + peak > limit:
            if _device_has_room(controller.device, peak):
                warn_once(
                    "step_memory_limit cannot be met. The step goes on for now, to "
                    "measure the lowest limit that would do."
                )
            else:
                needed = math.ceil((level + peak) / (1 - controller.reserve))
                details = (
                    f" That counts only what exists so far:{describe_residents(census)}"
                    f"\n  this graph's least activations: {format_peak_limit(peak)}"
                    f"{describe_floor(option)}"
                )
                plan.error = StepLimitError(limit, needed, details)
        return plan

    def choose(self) -> Plan:
        controller = self._controller
        if controller is None:
            return self.joint.plan_at(1.0)
        if self.joint.settings.peak_limit is not None:
            warn_once(
                "step_memory_limit is set, so activation_memory_peak_limit is ignored."
            )
        # Ranks plan apart, so none may redo a collective, even inside a checkpoint.
        for node in self.joint.graph.nodes:
            if is_collective(node.target) and self.joint.node_info.is_required_fw(node):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        census = take_census(controller.device.type, self._request.examples)
        level = (
            census.total
            if controller.device.type == "cpu"
            else controller.meter.level()
        )
        room = max(controller.target - level, 0) * _CAUTION
        shared, size_range = self._graph.shared_sizes, self._planner.range
        sizes = None
        if shared is not None and self._graph.takes_share_now():
            sizes = size_range.at(shared) or size_range.at(self._graph.seen)
        if sizes is not None and size_range.is_within(sizes):
            plan = self._to_share(controller, sizes, room)
        else:
            if sizes is not None:
                size_range.guard_beyond(sizes)
            plan = self._lean(controller, census, level, room)
        self._planner.warn_of_guesses()
        plan.step_graph = self._graph.name
        return plan
