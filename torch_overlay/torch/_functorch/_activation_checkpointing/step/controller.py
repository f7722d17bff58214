"""When to watch a step, when to plan, and which compiles that leaves stale."""

from __future__ import annotations

import gc
import logging
import math
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config

from ..call_checks import warn_of_retained_graph, warn_once
from ..peak_limit import format_peak_limit
from .boundary import in_backward, StepBoundary
from .census import take_census
from .messages import describe_lowest, describe_plan
from .meters import meter_for
from .offload import Offloader
from .planning import serving, StepLimitError, StepPlans
from .sharing import Moment
from .timeline import Recorder, Sample, waiting_graphs


if TYPE_CHECKING:
    from collections.abc import Callable

    from .graphs import Compile, StepGraph
    from .sharing import Sharing
    from .timeline import Call, Event, Timeline


log = logging.getLogger(__name__)

# A step of this many rounds of so many marks is taken for one that never ends.
_MOST_ROUNDS, _MARKS_PER_ROUND = 256, 256
# If every step compiles something, plan after this many all the same.
_MOST_WATCHED_STEPS = 8
# Larger batches run lean until the run is this many times as old as at the last plan,
# which keeps the number of compiles logarithmic.
_PATIENCE = 1.5
# Until a step is measured, eager code's saved tensors get this share of the free room.
_FIRST_EAGER_SHARE = 0.1


class Controller:
    """There is one for the process, since the limit is the process's."""

    def __init__(
        self,
        device: torch.device,
        limit: int | None,
        reserve: float,
        report: Callable[[Controller, StepPlans, Sharing], None],
    ) -> None:
        """With no ``limit``, it only watches, for the ``report``."""
        self.device, self.limit, self.reserve = device, limit, reserve
        self.target = int((limit or 0) * (1 - reserve))
        self.meter, self._report = meter_for(device), report
        self.offloader = Offloader(device)
        self.graphs: dict[str, StepGraph] = {}
        self.timelines: list[Timeline] = []
        self.sharing: Sharing | None = None
        self.steps = 0
        self._boundary = StepBoundary()
        self._recorder: Recorder | None = None
        # Whether the time between two steps is being measured.
        self._in_gap = False
        # Whether the next step is to be watched, and whether to check new plans.
        self._is_due, self._is_checking = True, False
        self._has_begun = self._has_compiled = False  # this step
        self._planned_at = self._watched = self._rounds = self._resident = 0
        # What was alive at each forward so far, and whether gradients were.
        self._seen: set[tuple[Moment, bool]] = set()
        # Whether any backward has kept its graph for another.
        self.retains_graphs = False
        # A compile leaves cycles that hold the traced frame's tensors, such as logits.
        self._has_garbage = False
        # After a refusal, the least that a new run would take.
        self.floor = 0
        # A guard cannot raise, so a refusal waits here for the call.
        self._refused: StepLimitError | None = None

    def compiled(self, compile: Compile) -> None:
        compile.graph.compiles.append(compile)
        self._is_due |= compile.graph.shared_sizes is None
        self._has_compiled = True
        self._has_garbage = self.limit is not None

    def is_measuring(self) -> bool:
        return self._recorder is not None or self._in_gap or in_backward()

    def expect_room(self, room: float) -> None:
        """About this much is free for activations. It matters until a plan is made."""
        if self.sharing is None:
            share = _FIRST_EAGER_SHARE * max(room, 0)
            self.offloader.allowance = min(self.offloader.allowance, share)

    def mark(self, event: Event, call: Call | None = None, tensors: Any = ()) -> None:
        if event == "backward" and self._has_garbage:
            self._has_garbage = False
            gc.collect()
        self._boundary.note(event, call)
        if event == "retained" and not self.retains_graphs:
            self.retains_graphs = True
            if self._recorder is None and self.limit is not None:
                warn_of_retained_graph()
        if self._recorder is not None:
            self._recorder.timeline.has_compile |= self._has_compiled
            self._recorder.mark(event, call, tensors)

    def begin_step(self) -> None:
        """The last chance to change plans: before a guard answers, or a compile."""
        if self._has_begun and not self._boundary.has_ended():
            return
        try:
            self._end_step_if_due()
            self._has_begun = True
            self._end_gap()
            self._look_for_growth()
        except StepLimitError as error:
            self._refused = error

    def before_forward(self, call: Call, args: Any) -> None:
        graph = call.compile.graph
        graph.can_mix &= call.holds
        if not in_backward():
            self.begin_step()
            if (error := self._refused) is not None:
                self._refused = None
                raise error
            is_unforeseen = self._is_unforeseen(call)
            if self._recorder is not None:
                self._next_round(args)
            elif is_unforeseen or (self._is_due and self._boundary.at_start):
                self._start_watching(args)
            is_needed = self._recorder or self.offloader.allowance < math.inf
            if is_needed and self.limit is not None and config.step_memory_offload:
                self.offloader.make_room(args)
        if self._recorder is not None and graph.is_outgrown_by(call.sizes):
            graph.grow_to(call.sizes)
        self.mark("forward", call)

    def _is_unforeseen(self, call: Call) -> bool:
        """Whether the plans know nothing of this call's size, or of those beside it."""
        graph, boundary = call.compile.graph, self._boundary
        state = (
            Moment(waiting_graphs(boundary.holding()), graph),
            boundary.has_gradients,
        )
        is_new = state not in self._seen
        self._seen.add(state)
        has_plans = self.sharing is not None and self.limit is not None
        return has_plans and (is_new or graph.is_outgrown_by(call.sizes))

    def _start_watching(self, args: Any) -> None:
        if self.meter.start(args):
            trainable = take_census(self.device.type).trainable
            holding = self._boundary.holding()
            self._recorder = Recorder(
                self.meter, self.offloader, self.device.type, trainable, holding
            )
            if not self._boundary.at_start:
                self._recorder.timeline.resident = self._resident
            self._rounds = 0
        elif self.sharing is None and self.limit is not None:
            warn_once(
                "step_memory_limit cannot measure a CPU step while a profiler runs. "
                "Until that stops, the graphs keep their leanest plans."
            )

    def _next_round(self, args: Any) -> None:
        """Empty the meter now and then, so that its events do not pile up."""
        recorder: Any = self._recorder
        if recorder.pending() < _MARKS_PER_ROUND:
            return
        self._rounds += 1
        goes_on = recorder.finish_round() and self._rounds < _MOST_ROUNDS
        if not (goes_on and self.meter.start(args)):
            self._recorder = None
            self.warn_if_no_step_ended()

    def warn_if_no_step_ended(self) -> None:
        if self.steps == 0 and self.limit is not None:
            warn_once(
                "step_memory_limit had no effect beyond giving each graph its leanest "
                "plan, since no step was seen to end. Use a torch.optim optimizer, or "
                "call end_step() after each update of the parameters: from "
                "torch._functorch._activation_checkpointing.step_limit import end_step"
            )

    def end_step(self, optimizer: object) -> None:
        for call in self._boundary.optimizer_stepped(optimizer):
            self.mark("dropped", call)
        self._end_step_if_due()

    def _end_step_if_due(self) -> None:
        if not self._boundary.has_ended():
            return
        self._boundary.reset()
        self.steps += 1
        self._has_begun = self._has_compiled = False
        if timeline := self.stop_watching():
            self._after_watching(timeline)
            # A second optimizer, or an evaluation, may still come before the next step.
            if self._is_due or self.device.type != "cpu":
                self._in_gap = self.meter.start(())
        elif self.limit is not None and (peak := self.meter.new_peak()) > self.limit:
            self._say_passed(peak)
            self._is_due = True
        elif self.sharing is not None and self.steps >= _PATIENCE * self._planned_at:
            self._is_due |= any(g.is_ahead_of_its_share() for g in self.graphs.values())

    def _end_gap(self) -> None:
        if not self._in_gap:
            return
        self._in_gap = False
        self.meter.mark(0)
        if readings := self.meter.stop():
            peak = readings[0].peak
            self.timelines[-1].add(Moment(), Sample(peak, 0, 0, None))
            self.timelines[-1].peak = max(self.timelines[-1].peak, peak)
            if self.limit is not None and peak > self.limit:
                self._say_passed(peak)
                if self.sharing is not None:
                    self._plan()

    def stop_watching(self) -> Timeline | None:
        if self._in_gap:
            self._in_gap = False
            self.meter.stop()
        recorder, self._recorder = self._recorder, None
        if recorder is None or not recorder.finish_round():
            return None
        self.timelines.append(recorder.timeline)
        self._resident = max(self._resident, recorder.timeline.resident)
        self._watched += 1
        return recorder.timeline

    def _say_passed(self, peak: int) -> None:
        sizes = format_peak_limit(peak), format_peak_limit(self.limit or 0)
        log.warning("A step peaked at %s, over the step_memory_limit of %s.", *sizes)

    def _after_watching(self, timeline: Timeline) -> None:
        is_over = self.limit is not None and timeline.peak > self.limit
        if is_over:
            self._say_passed(timeline.peak)
        known = self.sharing.moments if self.sharing else {}
        is_foreseen = not is_over and known.keys() >= timeline.samples.keys()
        is_outgrown = any(graph.is_ahead_of_its_share() for graph in timeline.calls)
        if is_foreseen and self._is_checking and not is_outgrown:
            allowance = self.offloader.allowance
            self._settle(StepPlans(self.timelines, self._resident, allowance))
        elif is_foreseen and is_outgrown and self.steps < _PATIENCE * self._planned_at:
            self._is_due = False
        elif self._watched >= _MOST_WATCHED_STEPS or not timeline.has_compile:
            # That is never the first step, which lacks the optimizer's state.
            self._plan()
        else:
            self._is_due = True

    def _plan(self) -> None:
        plans = StepPlans(self.timelines, self._resident).offloading_for(self.target)
        self._planned_at, self._watched = self.steps, 0
        self._is_checking = plans.movable > min(
            plans.allowance, self.offloader.allowance
        )
        sharing = (
            plans.as_running(0) if self.limit is None else plans.under(self.target)
        )
        if self.limit is not None and sharing.peak() > self.limit:
            raise self._refusal(plans, sharing)
        self.offloader.allowance = plans.allowance
        graph: Any
        for graph, choice in sharing.chosen.items():
            now = serving(graph)
            stays = choice is plans.running[graph] and (
                not now.has_share or graph.shared_sizes == graph.largest
            )
            graph.shared_sizes = graph.largest
            if not stays:
                self._is_checking = True
                graph.shared_calls = choice.mix and choice.mix.calls
                # These compiles are not the user's, so they get an allowance of their
                # own.
                torch._dynamo.config.accumulated_recompile_limit += len(graph.compiles)
                for compile in graph.compiles:
                    compile.is_stale = compile.has_share or choice.mix is None
        self.sharing, self._is_due = sharing, True
        if not self._is_checking:
            self._settle(plans)

    def _refusal(self, plans: StepPlans, lowest: Sharing) -> StepLimitError:
        # A new run has to get through its first steps on lean plans, too.
        lean = 0.0
        if self.sharing is None:
            lean = max(timeline.peak for timeline in self.timelines)
            odds = _FIRST_EAGER_SHARE / (1 - _FIRST_EAGER_SHARE)
            lean += min(plans.movable, odds * (lean - self._resident))
        self.floor = math.ceil(max(lowest.peak(), lean))
        needed = math.ceil(self.floor / (1 - self.reserve))
        self._report(self, plans, lowest)
        details = describe_lowest(
            plans, lowest, take_census(self.device.type), self.reserve
        )
        return StepLimitError(self.limit or 0, needed, details)

    def _settle(self, plans: StepPlans) -> None:
        self._is_due = self._is_checking = False
        self._watched = 0
        sharing = plans.as_running(self.target)
        self._report(self, plans, sharing)
        if self.limit is not None:
            self.meter.new_peak()
            log.warning("%s", describe_plan(plans, sharing, self.limit))

    def _look_for_growth(self) -> None:
        """Plan again if more is held at the start of a step than was planned for."""
        if self.limit is None or self.sharing is None:
            return
        # Half of the reserve absorbs small changes, which would each cost a compile.
        room = (self.limit + self.target) // 2 - self.sharing.peak()
        if level := self.meter.grown_past(self._resident + max(room, 0)):
            self._resident = level
            self._plan()
