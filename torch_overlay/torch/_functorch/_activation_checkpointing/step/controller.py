"""When a step is measured, when it is planned, and which compiles that makes stale."""

import enum
import gc
import logging
import math
from collections.abc import Callable, Iterable

import torch
from torch._functorch import config

from ..peak_limit import format_peak_limit
from ..warn import warn_once
from .boundary import in_backward, StepBoundary
from .census import take_census
from .graphs import Call, Compile, StepGraph, waiting_graphs
from .measured import MeasuredStep, Moment, Sample
from .messages import describe_lowest, describe_plan
from .meters import meter_for
from .offload import Offloader
from .planning import as_running, Evidence, plan_step, StepLimitError, StepPlan
from .recorder import Event, Recorder
from .sharing import Share


log = logging.getLogger(__name__)

# If every step compiles something, plan after this many all the same.
_MOST_MEASURED_STEPS = 8
# Larger batches run lean until the run is this many times as old as at the last plan,
# which keeps the number of compiles logarithmic.
_PATIENCE = 1.5
# Until a step is measured, eager code's saved tensors get this share of the free room.
_FIRST_EAGER_SHARE = 0.1


class State(enum.Enum):
    """Steps are measured in every state but SETTLED."""

    LEAN = "no plan yet"
    CHECKING = "graphs recompile for a new plan, which a step then has to confirm"
    SETTLED = "the plan holds"
    CHANGED = "the step is no longer the one that was planned"


class Cause(enum.Enum):
    NEW_PLAN = "a plan was made that changes what runs"
    CONFIRMED = "a measured step ran as the plan says"
    POSTPONED = "larger batches came, but it is too soon for another plan"
    SURPRISE = "a new graph, size or moment, or a peak over the limit"


# The state after each cause. A pair that is not listed leaves the state as it is.
TRANSITIONS = {
    **{(state, Cause.NEW_PLAN): State.CHECKING for state in State},
    **{(state, Cause.CONFIRMED): State.SETTLED for state in State},
    (State.CHECKING, Cause.POSTPONED): State.SETTLED,
    (State.CHANGED, Cause.POSTPONED): State.SETTLED,
    (State.SETTLED, Cause.SURPRISE): State.CHANGED,
}


class Controller:
    """There is one for the process, since the limit is the process's."""

    def __init__(
        self,
        device: torch.device,
        limit: int | None,
        reserve: float,
        on_plan: Callable[["Controller", StepPlan], None],
    ) -> None:
        """``on_plan`` gets each final plan. With no ``limit``, it only measures."""
        self.device, self.limit, self.reserve = device, limit, reserve
        self.target = int((limit or 0) * (1 - reserve))
        self.meter, self.offloader = meter_for(device), Offloader(device)
        self.state = State.LEAN
        # By a hash of what they compute.
        self.graphs: dict[str, StepGraph] = {}
        self.measured: list[MeasuredStep] = []
        self.plan: StepPlan | None = None
        self.steps = self.resident = 0
        # After a refusal, the least that a new run would take.
        self.floor = 0
        # Whether any backward has kept its graph for another.
        self.retains_graphs = False
        self._on_plan, self._boundary = on_plan, StepBoundary()
        self._recorder: Recorder | None = None
        # The step at which the last plan was made, and how many were measured by then.
        self._planned_at = self._measured_before = 0
        self._planned_peak = 0
        # The moment of each forward so far, and whether gradients were held at it.
        self._seen: set[tuple[Moment, bool]] = set()

    def _move(self, cause: Cause) -> None:
        self.state = TRANSITIONS.get((self.state, cause), self.state)

    def evidence(self) -> Evidence:
        frontiers = {g.name: g.frontier() for g in self.graphs.values() if g.compiles}
        return Evidence(self.measured, frontiers, self.resident)

    # What the hooks report, in the order of a step

    def before_guards(self) -> None:
        """Before Dynamo picks a compile to run: the last chance to change plans."""
        self._end_step_if_due()
        if "other" in self._boundary.events:  # the step has begun
            return
        self._boundary.note("other", None)
        self._measure_time_between_steps()
        if self.limit is not None and self.plan is not None:
            # Half of the reserve absorbs small changes, to spare them a compile.
            room = max((self.limit + self.target) // 2 - self._planned_peak, 0)
            if level := self.meter.grown_past(self.resident + room):
                self.resident = level
                self._make_plan()

    def expect_room(self, room: float) -> None:
        """About this much is free for activations. It matters until a plan is made."""
        if self.plan is None:
            share = _FIRST_EAGER_SHARE * max(room, 0)
            self.offloader.allowance = min(self.offloader.allowance, share)

    def compiled(self, compile: Compile) -> None:
        self.mark("compiled")
        compile.graph.compiles.append(compile)
        if compile.graph.shared_sizes is None:
            self._move(Cause.SURPRISE)

    def before_forward(self, call: Call, args: Iterable[object]) -> None:
        graph = call.compile.graph
        graph.can_mix &= call.holds
        if not in_backward():
            self.before_guards()
            if is_new := self._is_unforeseen(call):
                self._move(Cause.SURPRISE)
            is_due = self.state is not State.SETTLED and self._boundary.at_start
            if self._recorder is None and (is_new or is_due):
                self._start_measuring(args)
            elif self._recorder is not None and not self._recorder.goes_on(args):
                self._recorder = None
                self.warn_if_no_step_ended()
            is_needed = self._recorder or self.offloader.allowance < math.inf
            if is_needed and self.limit is not None and config.step_memory_offload:
                self.offloader.make_room(args)
        if self._recorder is not None and graph.is_outgrown_by(call.sizes):
            graph.grow_to(call.sizes)
        self.mark("forward", call)

    def mark(
        self, event: Event, call: Call | None = None, tensors: Iterable[object] = ()
    ) -> None:
        events = self._boundary.events
        has_compile = "compiled" in events
        if event == "backward" and has_compile and self.limit and event not in events:
            # A compile leaves cycles that hold the traced frame's tensors.
            gc.collect()
        self._boundary.note(event, call)
        self.retains_graphs |= event == "retained"
        if self._recorder is not None:
            self._recorder.step.has_compile |= "compiled" in events
            self._recorder.mark(event, call, tensors)

    def end_step(self, optimizer: object) -> None:
        for call in self._boundary.optimizer_stepped(optimizer):
            self.mark("dropped", call)
        self._end_step_if_due()

    # Measuring

    def is_measuring(self) -> bool:
        return self.meter.is_recording

    def _is_unforeseen(self, call: Call) -> bool:
        """Whether the plan knows nothing of this call's size, or of its moment."""
        graph, boundary = call.compile.graph, self._boundary
        moment = Moment(waiting_graphs(boundary.holding()), graph.name)
        key = moment, "backward" in boundary.events
        is_new = key not in self._seen or graph.is_outgrown_by(call.sizes)
        self._seen.add(key)
        return is_new and self.plan is not None and self.limit is not None

    def _start_measuring(self, args: Iterable[object]) -> None:
        if self.meter.start(args):
            trainable = take_census(self.device.type).trainable
            holding = self._boundary.holding()
            self._recorder = Recorder(self.meter, self.offloader, trainable, holding)
            if not self._boundary.at_start:
                self._recorder.step.resident = self.resident
        elif self.plan is None and self.limit is not None:
            warn_once(
                "step_memory_limit cannot measure a CPU step while a profiler runs. "
                "Until that stops, the graphs keep their leanest plans."
            )

    def stop_measuring(self) -> MeasuredStep | None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            self.meter.stop()
            return None
        if (step := recorder.stop()) is not None:
            self.measured.append(step)
            self.resident = max(self.resident, step.resident)
        return step

    def _measure_time_between_steps(self) -> None:
        """A second optimizer, or an evaluation, may run after a step has ended."""
        self.meter.mark(0)
        if readings := self.meter.stop():
            peak, last = readings[0].peak, self.measured[-1]
            last.add(Moment(), Sample(peak))
            last.peak = max(last.peak, peak)
            if self._warn_if_over(peak) and self.plan is not None:
                self._make_plan()

    def _warn_if_over(self, peak: int) -> bool:
        if self.limit is None or peak <= self.limit:
            return False
        sizes = format_peak_limit(peak), format_peak_limit(self.limit)
        log.warning("A step peaked at %s, over the step_memory_limit of %s.", *sizes)
        return True

    def warn_if_no_step_ended(self) -> None:
        if self.steps == 0 and self.limit is not None:
            warn_once(
                "step_memory_limit had no effect beyond giving each graph its leanest "
                "plan, since no step was seen to end. Use a torch.optim optimizer, or "
                "call end_step() after each update of the parameters: from "
                "torch._functorch._activation_checkpointing.step_limit import end_step"
            )

    # Planning

    def _end_step_if_due(self) -> None:
        if not self._boundary.has_ended():
            return
        self._boundary.reset()
        self.steps += 1
        is_outgrown = any(g.has_outgrown_its_share() for g in self.graphs.values())
        is_too_soon = self.steps < _PATIENCE * self._planned_at
        if (step := self.stop_measuring()) is None:
            is_over = self._warn_if_over(self.meter.new_peak())
            if is_over or (is_outgrown and not is_too_soon):
                self._move(Cause.SURPRISE)
            return
        known = self.plan.moments.keys() if self.plan else set()
        is_foreseen = not self._warn_if_over(step.peak) and known >= step.samples.keys()
        has_waited = len(self.measured) - self._measured_before >= _MOST_MEASURED_STEPS
        if is_foreseen and self.state is State.CHECKING and not is_outgrown:
            self._settle()
        elif is_foreseen and is_outgrown and is_too_soon:
            self._move(Cause.POSTPONED)
        elif has_waited or not step.has_compile:
            # That is never the first step, which lacks the optimizer's state.
            self._make_plan()
        if self.state is not State.SETTLED or self.device.type != "cpu":
            self.meter.start(())  # for the time between steps

    def _make_plan(self) -> None:
        evidence = self.evidence()
        plan = (as_running if self.limit is None else plan_step)(evidence, self.target)
        self._planned_at, self._measured_before = self.steps, len(self.measured)
        self._planned_peak = plan.peak()
        if self.limit is not None and self._planned_peak > self.limit:
            raise self._refusal(evidence, plan)
        changes = plan.movable > min(plan.allowance, self.offloader.allowance)
        self.plan, self.offloader.allowance = plan, plan.allowance
        for graph in self.graphs.values():
            if graph.name in plan.shares:
                changes |= graph.take_share(plan.shares[graph.name])
        if changes:
            self._move(Cause.NEW_PLAN)
        else:
            self._settle()

    def _refusal(self, evidence: Evidence, lowest: StepPlan) -> StepLimitError:
        # A new run has to get through its first steps on lean plans, too.
        lean = 0.0
        if self.plan is None:
            lean = max(step.peak for step in self.measured)
            odds = _FIRST_EAGER_SHARE / (1 - _FIRST_EAGER_SHARE)
            lean += min(lowest.movable, odds * (lean - self.resident))
        self.floor = math.ceil(max(lowest.peak(), lean))
        needed = math.ceil(self.floor / (1 - self.reserve))
        self._on_plan(self, lowest)
        census = take_census(self.device.type)
        details = describe_lowest(evidence, lowest, census, self.reserve)
        return StepLimitError(self.limit or 0, needed, details)

    def _settle(self) -> None:
        self._move(Cause.CONFIRMED)
        self._measured_before, evidence = len(self.measured), self.evidence()
        plan = as_running(evidence, self.target, self.offloader.allowance)
        self._on_plan(self, plan)
        if self.limit is not None:
            self.meter.new_peak()
            log.warning("%s", describe_plan(evidence, plan, self.limit))

    def revise(self, graph: str, share: Share) -> None:
        """A recompile has found the graph's real plan, which the next ones count on."""
        if self.plan is not None:
            self.plan = self.plan._replace(shares={**self.plan.shares, graph: share})
            self._planned_peak = self.plan.peak()
