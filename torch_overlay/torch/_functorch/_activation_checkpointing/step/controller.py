"""When to watch a step, when to plan, and which compiles that leaves stale."""

from __future__ import annotations

import logging
import math
from typing import Any, TYPE_CHECKING

import torch

from ..call_checks import warn_once
from ..peak_limit import format_peak_limit
from .census import take_census
from .meters import meter_for
from .planning import serving, StepLimitError, StepPlans
from .timeline import Recorder


if TYPE_CHECKING:
    from collections.abc import Callable

    from .graphs import Compile, StepGraph
    from .sharing import Sharing
    from .timeline import Call, Event, Timeline


log = logging.getLogger(__name__)

# A step of this many forwards and backwards is taken for one that never ends.
_MOST_ROUNDS = 1024
# If every step compiles something, plan after this many all the same.
_MOST_WATCHED_STEPS = 8
# Larger batches run lean until the run is this many times as old as at the last plan,
# which keeps the number of compiles logarithmic.
_PATIENCE = 1.5


class Controller:
    """There is one for the process, since the limit is the process's."""

    def __init__(
        self,
        device: str,
        limit: int | None,
        reserve: float,
        report: Callable[[Controller, StepPlans, Sharing], None],
    ) -> None:
        """With no ``limit``, it only watches, for the ``report``."""
        self.device, self.limit, self._report = device, limit, report
        self.reserve = reserve
        self.target = int((limit or 0) * (1 - reserve))
        self.meter = meter_for(device)
        self.graphs: dict[str, StepGraph] = {}
        self.timelines: list[Timeline] = []
        self.sharing: Sharing | None = None
        self.steps = 0
        self._recorder: Recorder | None = None
        self._rounds = 0
        # The calls that await their backward, each with the optimizers that stepped
        # since.
        self._waiting: dict[Call, set[int]] = {}
        # Whether the next step is to be watched, and why.
        self._is_due, self._is_checking = True, False
        self._step_has_ended, self._at_start, self._looked_for_growth = (
            False,
            True,
            True,
        )
        self._has_compiled = False  # in this step
        self._planned_at = self._watched = self._resident = 0

    def compiled(self, compile: Compile) -> None:
        compile.graph.compiles.append(compile)
        self._is_due |= compile.graph.shared_sizes is None
        self._has_compiled = True

    def mark(self, event: Event, call: Call | None = None, tensors: Any = ()) -> None:
        if event in ("done", "dropped"):
            self._waiting.pop(call, None)  # type: ignore[arg-type]
        elif event == "returned" and call is not None and call.holds:
            self._waiting[call] = set()
        if self._recorder is not None:
            self._recorder.timeline.has_compile |= self._has_compiled
            self._recorder.mark(event, call, tensors)

    def before_forward(self, call: Call, args: Any) -> None:
        if not _in_backward():
            self._end_step_if_idle()
            graph = call.compile.graph
            is_outgrown = graph.shared_sizes is not None and self._is_larger(call)
            self._is_due |= is_outgrown and self.steps >= _PATIENCE * self._planned_at
            if self._at_start and self._is_due:
                self._start_watching(args)
            elif self._recorder is not None and not self._waiting:
                self._next_round(args)
            self._at_start = False
        if self._recorder is not None and self._is_larger(call):
            call.compile.graph.grow_to(call.sizes)
        self.mark("forward", call)

    def _is_larger(self, call: Call) -> bool:
        graph = call.compile.graph
        if not call.sizes:
            return False
        return not graph.largest or graph.load(call.sizes) > graph.load(graph.largest)

    def _start_watching(self, args: Any) -> None:
        if self.meter.start(args):
            trainable = take_census(self.device).trainable
            self._recorder, self._rounds = (
                Recorder(self.meter, self.device, trainable),
                0,
            )
        elif self.sharing is None and self.limit is not None:
            warn_once(
                "step_memory_limit cannot measure a CPU step while a profiler runs. "
                "Until that stops, the graphs keep their leanest plans."
            )

    def _next_round(self, args: Any) -> None:
        """Empty the meter between micro-batches, so that its events do not pile up."""
        self._rounds += 1
        if self._rounds % 16:
            return
        recorder: Any = self._recorder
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
        for call, stepped in list(self._waiting.items()):
            if id(optimizer) in stepped:  # its backward is not coming
                self.mark("dropped", call)
            stepped.add(id(optimizer))
        self._step_has_ended = not self._at_start
        self._end_step_if_idle()

    def _end_step_if_idle(self) -> None:
        """A step goes on while a call awaits its backward, as a GAN's generator's."""
        if not self._step_has_ended or self._waiting or _in_backward():
            return
        self.steps += 1
        self._has_compiled = False
        self._step_has_ended, self._at_start, self._looked_for_growth = (
            False,
            True,
            False,
        )
        if timeline := self.stop_watching():
            self._after_watching(timeline)
        elif self.limit is not None and (peak := self.meter.new_peak()) > self.limit:
            self._say_passed(peak)
            self._is_due = True

    def stop_watching(self) -> Timeline | None:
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
        is_new = any(g.shared_sizes != g.largest for g in timeline.calls)
        if self._is_checking and not is_new and not is_over:
            self._settle(StepPlans(self.timelines, self._resident))
        elif self._watched >= _MOST_WATCHED_STEPS or not timeline.has_compile:
            # That is never the first step, which lacks the optimizer's state.
            self._plan()

    def _plan(self) -> None:
        plans = StepPlans(self.timelines, self._resident)
        self._planned_at, self._watched, self._is_checking = self.steps, 0, False
        sharing = (
            plans.as_running(0) if self.limit is None else plans.under(self.target)
        )
        if self.limit is not None and sharing.peak() > self.limit:
            raise self._refusal(plans, sharing)
        graph: Any
        for graph, choice in sharing.chosen.items():
            now = serving(graph)
            stays = choice is plans.running[graph] and (
                not now.has_share or graph.shared_sizes == graph.largest
            )
            graph.shared_sizes = graph.largest
            for compile in () if stays else graph.compiles:
                compile.is_stale = self._is_checking = True
        self.sharing, self._is_due = sharing, True
        if not self._is_checking:
            self._settle(plans)

    def _refusal(self, plans: StepPlans, lowest: Sharing) -> StepLimitError:
        # A new run has to get through its first steps on lean plans, too.
        lean = max(timeline.peak for timeline in self.timelines) * (
            self.sharing is None
        )
        needed = math.ceil(max(lowest.peak(), lean) / (1 - self.reserve))
        self._report(self, plans, lowest)
        breakdown = plans.breakdown(lowest, take_census(self.device))
        details = (
            f"\nWith the least activations, its fullest moment holds:\n{breakdown}\n"
            f"step_memory_reserve keeps another {self.reserve:.0%} free."
        )
        if breakdown.other_tensors > breakdown.activations:
            details += (
                "\nOther tensors include all that eager code saves for its backward. "
                "Compile more of the model, or checkpoint the parts that stay eager."
            )
        return StepLimitError(self.limit or 0, needed, details)

    def _settle(self, plans: StepPlans) -> None:
        self._is_due = self._is_checking = False
        self._watched = 0
        sharing = plans.as_running(self.target)
        self._report(self, plans, sharing)
        if self.limit is not None:
            self.meter.new_peak()
            log.warning(
                "step_memory_limit: planned a peak of %s for the limit of %s, redoing "
                "%.0f%% of the forward's FLOPs.",
                format_peak_limit(sharing.peak()),
                format_peak_limit(self.limit),
                100 * plans.share_redone(sharing),
            )

    def look_for_growth(self) -> None:
        """Before a step's first call: plan again if more is held than planned."""
        if self._looked_for_growth:
            return
        self._looked_for_growth = True
        if self.limit is None or self.sharing is None:
            return
        # Half of the reserve absorbs small changes, which would each cost a compile.
        room = (self.limit + self.target) // 2 - self.sharing.peak()
        if level := self.meter.grown_past(self._resident + max(room, 0)):
            self._resident = level
            try:
                self._plan()
            except StepLimitError as error:  # a guard cannot raise
                log.warning("%s", error)
                self._is_due = True


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
