"""Decide what each call runs, and when the step gets a new plan."""

import gc
import logging
import math
from collections.abc import Callable, Iterable

import torch

from ..graphs.autograd_nodes import in_backward
from ..warn import warn_once
from . import messages, refusal
from .allocator import has_room
from .boundary import StepBoundary
from .errors import StepLimitError
from .forecast import Forecast
from .graphs import Call, Compile, StepGraph
from .history import History
from .measured import MeasuredStep
from .observer import Observer
from .offload import CAN_OFFLOAD
from .optimizers import needs_of
from .planning import as_running, Evidence, plan_step, StepPlan
from .recorder import Event, Recorder
from .settings import Limit, LimitReader
from .sharing import Share
from .states import Cause, State, TRANSITIONS


log = logging.getLogger(__name__)

# Gradients and Adam's two moments, which the first step has yet to allocate.
_COPIES_TO_COME = 3
# A lean compile is replaced once its peak is over this share of the free room.
_LEAN_ENOUGH = 0.8
# Until a step is measured, eager code's saved tensors get this share of the free room.
_FIRST_EAGER_SHARE = 0.1
# If this share of the limit is freed for good, the step gets a new plan.
_WORTH_A_PLAN = 0.05
# A forecast of Inductor's memory may be this many times too high.
_FORECAST_ERROR = 1.2
# After this many backwards, a step is taken for one that never ends.
_MOST_BACKWARDS = 2**14


class Controller:
    """There is one for the process, since the limit is the process's.

    With no limit in its ``settings`` it only measures, for the step's report.
    """

    def __init__(
        self,
        device: torch.device,
        settings: dict[str, object],
        on_plan: Callable[["Controller", StepPlan], None],
    ) -> None:
        self.device, self.settings, self._on_plan = device, settings, on_plan
        self.observer, self.state = Observer(device), State.LEAN
        self.observer.find_parameters()
        asked, reserve = settings["step_memory_limit"], settings["step_memory_reserve"]
        self.has_limit = asked is not None
        self._reader = LimitReader(asked, reserve, device)
        self.limit: Limit = self._reader.read(self.observer.level)
        self._may_offload = self.has_limit and bool(settings["step_memory_offload"])
        # By a hash of what they compute.
        self.graphs: dict[str, StepGraph] = {}
        self.history, self._boundary = History(), StepBoundary()
        self.plan: StepPlan | None = None
        self._forecast: Forecast | None = None
        # The resident bytes of this step, and those that the plan allows for.
        self._resident = self.planned_resident = 0
        # What the first steps and their evaluations need, so far as that is known.
        self.floor = 0
        # Whether any backward has kept its graph for another.
        self.retains_graphs = False
        # The plan's line as it was last logged.
        self._announced = ""
        # The step that last went as planned, for the report.
        self.last_step: MeasuredStep | None = None
        self._restore_gradients: Callable[[], object] | None = None

    def _move(self, cause: Cause) -> None:
        if (state := TRANSITIONS.get((self.state, cause), self.state)) != self.state:
            log.info("Step %d: %s %s", self.history.steps + 1, cause.value, state.value)
        self.state = state

    def is_for(self, device: torch.device, settings: dict[str, object]) -> bool:
        names = "step_memory_limit", "step_memory_reserve"
        return device == self.device and all(
            settings[n] == self.settings[n] for n in names
        )

    def evidence(self) -> Evidence:
        return self.history.evidence(self.graphs, self.limit.target)

    # Which compile a call runs

    def _is_expected(self, graph: str | None, is_read: bool) -> bool:
        """Whether the plan foresees a forward now, and has the room for it."""
        forecast, waiting = self._forecast, self._boundary.waiting()
        if forecast is None or self.state is State.SURPRISED:
            return False
        if not forecast.expects(waiting, graph):
            return False
        if not is_read:
            return self._resident <= self.planned_resident + forecast.slack
        if not forecast.expects(waiting, graph, self.observer.level):
            self.observer.recount()
        return forecast.expects(waiting, graph, self.observer.level)

    def _choose_compiles(self, is_expected: bool, is_hooked: bool) -> None:
        for graph in self.graphs.values():
            if not graph.checkpointed:
                graph.runs_share = (
                    is_expected
                    and graph.shared_sizes is not None
                    and graph.is_as_planned(is_hooked)
                    and self._boundary.holding[graph.name] < graph.shared_calls
                )

    def free_room(self) -> int:
        """About what a lean call can take, once the waiting calls are offloaded."""
        observer, calls = self.observer, self._boundary.calls
        level, to_come = observer.level, observer.trainable_bytes
        if self._may_offload and CAN_OFFLOAD:
            held = sum(c.footprint.held for c in calls if not c.is_checkpointed)
            level -= max(held - observer.offloader.count().compiled_moved, 0)
        if self.history.steps == 0:
            to_come *= _COPIES_TO_COME
        room = self.limit.target - level - max(to_come, self.history.eager_rise())
        return 0 if self.limit.wants_lowest else max(room, 0)

    def _retire_lean_compiles(self) -> None:
        """A lean plan was low enough for the room at its compile, which may be gone."""
        room = _LEAN_ENOUGH * self.free_room()
        for graph in self.graphs.values():
            for compile in graph.live_compiles(has_share=False):
                peak = graph.charged(compile.plan.footprint).peak() * compile.growth
                if peak > room and not (compile.is_lowest or graph.checkpointed):
                    compile.is_stale = True

    def _make_room(self, peak: int, args: Iterable[object], is_planned: bool) -> None:
        """Offload until a call of this ``peak``, and the rest of its step, will fit."""
        observer, offloader, size = self.observer, self.observer.offloader, 0
        if self.state is State.LEAN:
            share = _FIRST_EAGER_SHARE * self.free_room()
            offloader.allowance = min(offloader.allowance, share)
        if not (is_planned and self._forecast and self._forecast.fits):
            rest = self.history.eager_rise() + observer.trainable_bytes
            size = observer.level + peak + rest - self.limit.target
        if size > 0 or observer.recorder or offloader.allowance < math.inf:
            nodes = (call.node and call.node() for call in self._boundary.calls)
            observer.level -= offloader.make_room(args, filter(None, nodes), size)

    # What the hooks report, in the order of a step

    def before_guards(self, is_hooked: bool) -> None:
        """A compiled function is entered, with saved-tensor hooks or without."""
        self._end_step_if_due()
        is_read = self._read()
        if is_read and not (self._boundary.events["forward"] or in_backward()):
            self._resident = self.observer.level
        if not (self.has_limit and self.graphs):
            return
        is_expected = self._is_expected(None, is_read)
        self._choose_compiles(is_expected, is_hooked)
        if not is_expected and torch.is_grad_enabled():
            self._retire_lean_compiles()

    def _read(self) -> bool:
        if not self._boundary.calls:
            self.observer.gradients_changed()
        is_read = self.observer.read()
        if is_read and not self._boundary.calls and not in_backward():
            self.check_peak()
        return is_read

    def check_peak(self, what: str = "A step", advice: str = "") -> None:
        if self.has_limit and self.observer.check_peak(self.limit.size, what, advice):
            self._move(Cause.LIMIT_PASSED)

    def compiled(self, compile: Compile | None) -> None:
        """``compile`` is None for a graph with no backward."""
        self._boundary.note("compiled", None)
        self.observer.read("compiled", compile and Call(compile, compile.sizes))
        if compile is not None:
            compile.graph.compiles.append(compile)

    def before_forward(self, call: Call, args: Iterable[object]) -> None:
        graph, events = call.compile.graph, self._boundary.events
        graph.can_mix &= not call.is_checkpointed
        graph.holds_twice |= call.is_hooked
        if not call.is_recompute:
            self._end_step_if_due()
            is_read = self._read()
            if is_read and not (events["forward"] or in_backward()):
                self._resident = self.observer.level
            is_planned = self._is_expected(graph.name, is_read) and self._admits(call)
            if not is_planned and self.has_limit:
                self._move(Cause.SURPRISE)
            if self._may_offload:
                self._make_room(call.footprint.peak(), args, is_planned)
            if self.state is State.LEAN and self.has_limit:
                self._check_the_first_steps(call)
        self.mark("forward", call)

    def _admits(self, call: Call) -> bool:
        """Whether the plan is for calls that take as much as this one."""
        compile, graph = call.compile, call.compile.graph
        if not graph.is_as_planned():
            return False
        if compile.has_share or not graph.growth:
            return True
        largest = graph.with_headroom(self.history.largest_sizes(graph.name))
        return not compile.is_for_larger_calls and graph.load(call.sizes) <= graph.load(
            largest
        )

    def before_inference(self, name: str, peak: int, args: Iterable[object]) -> None:
        """``peak`` is an estimate for a call that has no backward."""
        self._end_step_if_due()
        self._read()
        waiting, forecast = self._boundary.waiting(), self._forecast
        if recorder := self.observer.recorder:
            recorder.step.inference.add((waiting, name))
        is_planned = forecast is not None and forecast.expects_inference(waiting, name)
        if not is_planned and self.has_limit:
            self._move(Cause.SURPRISE)
        if self._may_offload and self._boundary.calls:
            self._make_room(
                peak, args, is_planned and self.state is not State.SURPRISED
            )

    def after_inference(self, peak: int) -> None:
        level = self.observer.level
        if self.observer.read("evaluated") and not self._boundary.calls:
            if self.state is State.LEAN:  # more than that would be a one-time workspace
                self.floor = max(self.floor, min(self.observer.peak, level + 2 * peak))
            advice = " Such a call is not planned or sliced, so use smaller batches."
            self.check_peak("A compiled call with no backward", advice)

    def mark(self, event: Event, call: Call, tensors: Iterable[object] = ()) -> None:
        if event == "dropped" and call not in self._boundary.calls:
            return
        if event == "backward":
            self._before_backward(call)
        elif event in ("done", "retained"):
            self.observer.gradients_changed()
            if self._restore_gradients is not None:
                self._restore_gradients()
        self._boundary.note(event, call)
        self.observer.mark(event, call, tensors)
        # After a graph break, guards run with no call of ``before_guards``.
        if event in ("returned", "done") and self._forecast is not None:
            self._choose_compiles(self._is_expected(None, False), call.is_hooked)

    def _before_backward(self, call: Call) -> None:
        observer, graph, events = (
            self.observer,
            call.compile.graph,
            self._boundary.events,
        )
        observer.gradients_changed()
        if not self.has_limit:
            return
        if events["compiled"] and not events["backward"]:
            gc.collect()  # a compile leaves cycles that hold the traced frame's tensors
        if torch._C._autograd._get_current_graph_task_keep_graph():
            self.retains_graphs = graph.holds_twice = True
            if not graph.is_as_planned():
                self._move(Cause.SURPRISE)
        forecast = self._forecast
        if self.state in (State.WATCHING, State.SETTLED) and forecast and forecast.fits:
            return
        if not observer.read():  # the last reading, and the gradients that came since
            observer.level = max(
                observer.level, self._resident + observer.gradient_bytes()
            )
        footprint = call.footprint
        if self.state is State.LEAN:
            self._refuse_unless_room(
                self._least(call, footprint.backward - footprint.held)
            )
        elif self._may_offload:
            # A call that ran the plan before the surprise cannot run lean any more.
            self._make_room(footprint.backward, (), is_planned=False)
            excess = observer.level + footprint.backward - self.limit.target
            if excess > 0 and call.compile.has_share:
                gradients = observer.gradients()
                self._restore_gradients = observer.offloader.set_aside(
                    gradients, excess
                )

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.observer.optimizers.add(optimizer)
        if self.state is State.LEAN and self.has_limit and self.graphs:
            state, temporaries, is_certain = needs_of(optimizer, self.device, True)
            if is_certain and self.observer.read():
                self._refuse_unless_room(state + temporaries)

    def end_step(self, optimizer: object) -> None:
        for call in self._boundary.optimizer_stepped(optimizer):
            self.mark("dropped", call)
        self._end_step_if_due()

    # Refusing, which only the first steps may do

    def _least(self, call: Call, size: int) -> int:
        return size if call.compile.plan.is_exact else int(size / _FORECAST_ERROR)

    def _check_the_first_steps(self, call: Call) -> None:
        backwards = self._boundary.events["backward"]
        if not self.history.steps and backwards and not self._boundary.calls:
            if not in_backward() and not self.observer.optimizers:
                self.observer.find_parameters()
                if not self.observer.optimizers:
                    messages.warn_of_no_step()
            if backwards > _MOST_BACKWARDS:
                self.observer.recorder = None
                messages.warn_of_no_step()
        self._refuse_unless_room(self._least(call, call.footprint.peak()), call)

    def _refuse_unless_room(self, size: int, call: Call | None = None) -> None:
        """``size`` more bytes are about to be allocated, for certain."""
        if self.observer.level + size <= self.limit.size:
            return
        if not has_room(self.device, size):
            raise self.out_of_room(details=call.compile.floor if call else "")
        warn_once(
            "step_memory_limit cannot be met on the first plans. The step goes on for "
            "now, to measure the lowest limit that would do."
        )

    def out_of_room(self, peak: int = 0, details: str = "") -> StepLimitError:
        """The refusal for a step that cannot be measured to its end."""
        peaks = [
            c.plan.peak
            for graph in self.graphs.values()
            for c in graph.live_compiles(False)
        ]
        activations = max([peak, *peaks])
        error = refusal.estimated(
            self.observer, self.limit, activations, self.floor, details
        )
        self.start_again()
        return error

    def start_again(self) -> None:
        """Forget the steps so far. The script may try again with a smaller batch."""
        self._move(Cause.REFUSED)
        for call in list(self._boundary.calls):
            self.mark("dropped", call)
        self._boundary.reset()
        self.observer.read()
        self.observer.recorder, self.observer.peak = Recorder(), 0
        self.observer.offloader.allowance = math.inf
        self.history, self.floor = History(), 0

    # Planning

    def _end_step_if_due(self) -> None:
        if not self._boundary.has_ended():
            return
        observer, history = self.observer, self.history
        self._read()
        step = observer.recorder and observer.recorder.step
        is_over = step is not None and step.peak > self.limit.size
        is_planned = self.state in (State.WATCHING, State.SETTLED) and not is_over
        if step is not None:
            step.resident = self._resident
        elif self.state is State.LEAN and self.has_limit:
            messages.warn_of_profiler()
        history.add(step, self._resident, is_planned)
        self._boundary.reset()
        self._move(Cause.STEP_ENDED)
        is_urgent = is_over or self.state is State.LEAN
        if step and not is_planned and history.needs_a_plan(step, is_urgent):
            self._make_plan(step)
        elif step and is_planned:
            self._confirm(step)
        if history.has_freed(_WORTH_A_PLAN * self.limit.size):
            self._make_plan(None)
        observer.recorder = None if self.state is State.SETTLED else Recorder()

    def _fastest_plan(self) -> tuple[Evidence, StepPlan]:
        evidence, limit = self.evidence(), self.limit
        if not self.has_limit:
            return evidence, as_running(evidence, 0)
        return evidence, plan_step(evidence, 0 if limit.wants_lowest else limit.target)

    def _make_plan(self, last: MeasuredStep | None) -> None:
        history, observer = self.history, self.observer
        self.limit = self._reader.read(observer.level, observer.meter.cached)
        evidence, plan = self._fastest_plan()
        if last and plan.peak() > self.limit.size and len(history.measured) > 1:
            # Older steps may be of a kind that is over, such as before a layer thawed.
            history.measured = [last]
            evidence, plan = self._fastest_plan()
        if self.state is State.LEAN:
            self.floor = refusal.least_for_a_new_run(
                evidence, plan, self.floor, _FIRST_EAGER_SHARE
            )
        if last and plan.peak() > self.limit.size:
            if last.peak <= self.limit.size:  # it works, whatever the estimates say
                plan = as_running(evidence, plan.target, observer.offloader.allowance)
            elif self.state is State.LEAN:
                self._on_plan(self, plan)
                error = refusal.measured(
                    evidence, plan, self.limit, self.floor, self.device
                )
                self.start_again()
                raise error
        growth = plan.room_to_grow(evidence.resident)
        for graph in (graphs := self.graphs.values()):
            sizes = history.largest_sizes(graph.name)
            if graph.name in plan.shares:
                graph.take_share(plan.shares[graph.name], sizes, growth)
            else:
                graph.give_up_share()
        observer.offloader.allowance = plan.allowance
        self.planned_resident = evidence.resident
        history.planned()
        self._adopt(plan)
        self._move(Cause.PLANNED)
        if last and not (plan.moved() or any(map(StepGraph.awaits_compile, graphs))):
            self._confirm(last)  # it ran just what the plan says

    def _adopt(self, plan: StepPlan) -> None:
        self.plan = plan
        self._forecast = Forecast(plan, self.history.measured, self.limit.size)

    def revise(self, graph: str, share: Share) -> None:
        """A recompile has found the graph's real plan, which the next ones count on."""
        if self.plan is not None:
            self._adopt(self.plan._replace(shares={**self.plan.shares, graph: share}))

    def _confirm(self, step: MeasuredStep) -> None:
        """``step`` went as planned."""
        if self.plan is not None and self.history.confirms_plan():
            self.last_step = step
            self._on_plan(self, self.plan)
            line = messages.describe_plan(
                self.evidence(), self.plan, self.limit, self.floor
            )
            if self.has_limit and line != self._announced:
                self._announced = line
                log.warning("%s", line)
        if self.history.is_quiet():
            self._move(Cause.QUIET)
