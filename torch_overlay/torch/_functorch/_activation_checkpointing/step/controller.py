"""Follow a step call by call, and act on whether it goes as planned."""

import logging
import math
from collections.abc import Callable, Iterable

import torch

from ..graphs.autograd_nodes import in_backward
from . import messages, refusal
from .boundary import StepBoundary
from .errors import is_out_of_memory, StepLimitError
from .graphs import Call, Compile, StepGraph
from .history import History
from .lean import LeanCompiles
from .link import moving_frees_memory
from .measured import MeasuredStep
from .observer import Observer
from .planning import StepPlan
from .plans import Plans, SettledPlan
from .recorder import Event, Recorder
from .room import Room
from .settings import LimitReader
from .states import Cause, State, TRANSITIONS
from .updates import Updates


log = logging.getLogger(__name__)

# If this share of the limit is freed for good, the step gets a new plan.
_WORTH_A_PLAN = 0.05
# After this many backwards, a step is taken for one that never ends.
_MOST_BACKWARDS = 2**14
# This many steps check an earlier run's plan. The first may lack the optimizer's state.
_CHECKING_STEPS = 2

# Stores a plan for the job's next run. None removes it.
Keep = Callable[[SettledPlan | None], None]


class Controller:
    """There is one for the process, since the limit is the process's.

    With no limit in its ``settings`` it only measures, for the step's report.
    """

    def __init__(
        self,
        device: torch.device,
        settings: dict[str, object],
        report: Callable[[Plans, StepPlan], None],
    ) -> None:
        self.device, self.settings, self.state = device, settings, State.LEAN
        may_offload = bool(settings["step_memory_offload"]) and moving_frees_memory(
            device
        )
        self.observer, self._boundary = Observer(device, may_offload), StepBoundary()
        self.observer.find_parameters()
        limit, reserve = settings["step_memory_limit"], settings["step_memory_reserve"]
        self.plans = Plans(self.observer, LimitReader(limit, reserve, device), report)
        self.lean = LeanCompiles(self.plans, self._boundary, may_offload)
        self.room = Room(self.plans, self._boundary, self.lean)
        self.updates = Updates(self.plans)
        self.has_limit, self.graphs = limit is not None, self.plans.graphs
        # Whether any backward has kept its graph for another.
        self.retains_graphs = False
        self._resident = 0  # in this step
        # False while the script has told Dynamo not to recompile.
        self._may_compile = True
        self._keep: Keep = lambda plan: None
        self._checked_steps = 0

    def follow(self, earlier: SettledPlan | None, keep: Keep) -> None:
        """Start from an ``earlier`` run's plan, and ``keep`` this run's."""
        self._keep = keep
        if earlier is not None:
            self.plans.inherit(earlier)
            graphs = earlier.graphs.values()
            self.retains_graphs = earlier.retains_graphs
            self.lean.accumulates = any(graph.hands_over for graph in graphs)
            self._move(Cause.INHERITED)

    def keep_no_plan(self) -> None:
        """The job's next run is safer if it starts as a first run does."""
        self._keep(None)
        self._keep = lambda plan: None

    @property
    def _may_refuse(self) -> bool:
        """Until a plan has held for this run."""
        is_early = self.state is State.LEAN or self.plans.inherited is not None
        return is_early and self.has_limit

    def _move(self, cause: Cause) -> None:
        if (state := TRANSITIONS.get((self.state, cause), self.state)) != self.state:
            log.info("%s %s", cause.value, state.value)
        self.state = state

    def _surprise(self) -> None:
        if self.plans.inherited is not None:
            self._disinherit()  # a first step takes more care than a surprised one
        elif self.has_limit:
            self._move(Cause.SURPRISE)

    def check_peak(self, what: str = "A step", advice: str = "") -> None:
        if self.observer.check_peak(self.plans.limit.size, what, advice):
            self._move(Cause.LIMIT_PASSED)
            self._keep(None)

    def _read(self) -> bool:
        """False if the level cannot be read now."""
        boundary = self._boundary
        if not boundary.calls:
            self.observer.gradients_changed()
        is_read = self.observer.read()
        if is_read and not (boundary.calls or in_backward()):
            self.check_peak()
            if not boundary.events["forward"]:
                self._resident = self.observer.level + self.observer.store.parked()
        return is_read

    def _is_expected(self, graph: str | None, is_read: bool) -> bool:
        """Whether the plan foresees a forward now, and has the room for it."""
        forecast, waiting = self.plans.forecast, self._boundary.waiting()
        if not (
            forecast and self.state.runs_the_plan and forecast.expects(waiting, graph)
        ):
            return False
        if not is_read:  # go by what is known to be held
            gradients = self.observer.gradient_bytes() if in_backward() else 0
            is_grown = self._resident > self.plans.resident + forecast.slack
            level = self._resident - self.observer.store.parked() + gradients
            return not is_grown and forecast.expects(waiting, graph, level)
        if not forecast.expects(waiting, graph, self.observer.level):
            self.observer.recount()
        return forecast.expects(waiting, graph, self.observer.level)

    def _choose_compile(
        self, graph: StepGraph, is_expected: bool, is_hooked: bool
    ) -> None:
        """Set what its guards read."""
        self.lean.is_expected = is_expected
        if graph.checkpointed:
            return
        graph.runs_share = (
            is_expected
            and graph.shared_sizes is not None
            and graph.is_as_planned(is_hooked)
            and (self._may_compile or graph.share_needs_no_compile())
            and self._boundary.holding[graph.name] < graph.shared_calls
        )
        # A run that started from an earlier one's plan may have no lean compile.
        if not (self._may_compile or graph.live_compiles(has_share=False)):
            graph.runs_share = bool(graph.live_compiles(has_share=True))

    def _choose_compiles(self, is_expected: bool, is_hooked: bool) -> None:
        for graph in self.graphs.values():
            self._choose_compile(graph, is_expected, is_hooked)

    def _admits(self, call: Call) -> bool:
        """Whether the plan is for calls that take as much as this one."""
        compile, graph = call.compile, call.compile.graph
        if compile.is_for_larger_calls or not graph.is_as_planned():
            return False
        # Calls under a checkpoint hold nothing, so no moment shows one too many.
        most = self.plans.forecast.most_waiting if self.plans.forecast else 0
        if call.is_checkpointed and len(self._boundary.calls) >= most:
            return False
        if compile.has_share or not graph.growth:
            return True
        largest = graph.with_headroom(self.plans.history.largest_sizes(graph.name))
        return graph.load(call.sizes) <= graph.load(largest)

    def spare_room(self) -> float | None:
        """How many times over a call would fit if it ran eagerly, in an eager step.

        None unless the last steps went as planned.
        """
        if self.state is not State.SETTLED or (eager := self.plans.eager) is None:
            return None
        limit = self.plans.limit
        if self._boundary.events["forward"] or eager.step > limit.target:
            return 0
        return self.lean.free() / eager.call if self._read() else 0

    # What the hooks report, in the order of a step

    def before_guards(self, is_hooked: bool, may_compile: bool = True) -> None:
        """A compiled function is entered, with saved-tensor hooks or without."""
        self._may_compile = may_compile
        if not may_compile and torch.is_grad_enabled():
            self.keep_no_plan()  # a restart would have no lean compiles to fall back on
        if not in_backward():
            self.observer.offloader.bring_back()  # if a backward has failed to
        self._end_step_if_due()
        if not (self._boundary.events["forward"] or in_backward()):
            self.room.settle_state()
        is_read = self._read()
        if self.has_limit and may_compile and torch.is_grad_enabled():
            self.lean.stop_holding_gradients_twice(self.state is not State.SETTLED)
        if may_compile and not torch.is_grad_enabled():
            self.lean.retire_inference_compiles()
        if self.has_limit and self.graphs:
            self._choose_compiles(
                is_expected := self._is_expected(None, is_read), is_hooked
            )
            if may_compile and not is_expected and torch.is_grad_enabled():
                self.lean.retire_lean_compiles()

    def note_compile(self) -> None:
        """A compile starts. Thawed parameters cause one, so this looks for them.

        That takes a census, which is skipped in the middle of a forward, and for a
        compile that the plan has asked for.
        """
        is_ours = any(g.awaits_compile() and g.runs_share for g in self.graphs.values())
        if not (is_ours or self._boundary.calls):
            self.observer.find_parameters()

    def add_graph(
        self, identity: str, name: str, environment: object, is_hooked: bool
    ) -> StepGraph:
        """For a graph's first compile in this run."""
        new = StepGraph(name, can_move=self.lean.may_offload, environment=environment)
        graph = self.plans.add_graph(identity, new)
        if self.plans.current is None:
            self._move(Cause.DISINHERITED)
        elif graph is not new:
            is_expected = self._is_expected(None, self._read())
            self._choose_compile(graph, is_expected, is_hooked)
        return graph

    def compiled(self, compile: Compile | None) -> None:
        """``compile`` is None for a graph with no backward."""
        self._boundary.note("compiled", None)
        self.observer.read(
            "compiled", None if compile is None else Call(compile, compile.sizes)
        )
        if compile is not None:
            compile.graph.compiles.append(compile)

    def before_forward(self, call: Call, args: Iterable[object]) -> None:
        graph = call.compile.graph
        graph.can_mix &= not call.is_checkpointed
        graph.holds_twice |= call.is_hooked
        if call.is_recompute:
            self.room.before_recompute(args)
        else:
            self._end_step_if_due()
            is_read = self._read()
            self.room.keep_allowance(args)
            is_planned = self._is_expected(graph.name, is_read) and self._admits(call)
            if not is_planned:
                is_inherited = self.plans.inherited is not None
                self._surprise()
                if is_inherited:
                    self.room.keep_allowance(args)
            self.room.before_forward(call, args, is_planned)
            if self.state is State.LEAN and self.has_limit:
                self._warn_if_no_step_ends()
        self.mark("forward", call)

    def before_inference(self, name: str, peak: int, args: Iterable[object]) -> None:
        """``peak`` is an estimate for a call that has no backward."""
        self._end_step_if_due()
        self._read()
        waiting, forecast = self._boundary.waiting(), self.plans.forecast
        if (step := self.observer.step) is not None:
            step.inference.add((waiting, name))
        if forecast is not None and not forecast.expects_inference(waiting, name):
            self._surprise()
        if self._boundary.calls:
            self.room.keep_allowance(args)
            self.room.before_inference(peak, args, self.state.runs_the_plan)
            self.observer.mark("other", None)
        elif self.has_limit:
            self.room.park(self.observer.level + peak - self.plans.limit.target)

    def after_inference(self, peak: int) -> None:
        # Anything above this would be a library's one-time trial of its algorithms.
        most = self.observer.level + 2 * peak
        if self.observer.read("evaluated") and not self._boundary.calls:
            if self.state is State.LEAN or self.plans.inherited is not None:
                self.plans.floor = max(self.plans.floor, min(self.observer.peak, most))
            advice = " Use smaller batches for it."
            self.check_peak("A compiled call with no backward", advice)

    def mark(self, event: Event, call: Call, tensors: Iterable[object] = ()) -> None:
        if event in ("done", "dropped"):
            call.compile.graph.checkpointed.discard(call)
        elif (
            event == "returned"
            and call.node
            and call.is_checkpointed
            and not call.is_recompute
        ):
            call.compile.graph.checkpointed.add(call)
        if event == "dropped":
            self._stop_waiting_for(call)
            return
        if event in ("backward", "done", "retained"):
            self.observer.gradients_changed()
        if event == "backward" and self.has_limit:
            self._before_backward(call, tensors)
        elif event in ("done", "retained"):
            self.room.after_backward(tensors, self.state.runs_the_plan)
        self._boundary.note(event, call)
        self.observer.mark(event, call, tensors)
        if event == "returned" and not call.is_recompute:
            self.room.after_forward(call, tensors)
        if event == "returned" and self.state is State.SURPRISED:
            self.observer.read()  # a CPU cannot be read once the backward has started
        # After a graph break, guards run with no call of ``before_guards``.
        if event in ("returned", "done") and (forecast := self.plans.forecast):
            is_expected = self.state.runs_the_plan and forecast.expects(
                self._boundary.waiting()
            )
            self._choose_compiles(is_expected, call.is_hooked)

    def _stop_waiting_for(self, call: Call) -> None:
        if call in self._boundary.calls:
            self._boundary.note("dropped", call)
            self.observer.mark("dropped", call)

    def _before_backward(self, call: Call, tangents: Iterable[object]) -> None:
        graph = call.compile.graph
        if call.is_retained:
            self.retains_graphs = graph.holds_twice = True
            # Later calls still wait while an earlier one's backward runs, so the number
            # that wait no longer says which of a mix's two plans is running.
            graph.can_mix = False
            if not graph.is_as_planned():
                self._surprise()
        self.room.before_backward(call, tangents, self.state.runs_the_plan)

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.observer.optimizers.add(optimizer)
        self.observer.offloader.bring_back()

    def update(
        self, optimizer: torch.optim.Optimizer, step: Callable[..., object]
    ) -> bool:
        """As ``Updates.run``, unless the first steps have to be refused."""
        self.observer.optimizers.add(optimizer)
        self.observer.gradients_changed()
        # To run out in the middle of its step would leave the update half done.
        if self._may_refuse and self.graphs and self.updates.lacks_room(optimizer):
            raise self._out_of_room()
        return self.updates.run(optimizer, step)

    def end_step(self, optimizer: object) -> None:
        is_eager = self.state is State.SETTLED and not self._boundary.events["forward"]
        if is_eager and self.has_limit and self._read():
            self.observer.recount()
            self.check_peak()
        for call in self._boundary.optimizer_stepped(optimizer):
            self._stop_waiting_for(call)
        self._end_step_if_due()

    def _end_step_if_due(self) -> None:
        if not self._boundary.has_ended():
            return
        self._read()
        if self.has_limit:  # a CPU's meter misses what NumPy or other threads allocate
            self.observer.recount()
            self.check_peak()
        plans, step = self.plans, self.observer.step
        is_over = step is not None and step.peak > plans.limit.size
        is_planned = self.state.runs_the_plan and not is_over
        if step is not None:
            step.resident = self._resident
        elif self.state is State.LEAN and self.has_limit:
            messages.warn_of_profiler()
        self._boundary.reset()
        if plans.inherited is not None:
            if step is not None and is_planned and plans.has_the_same_room():
                self._count_checked(step, plans.inherited)
                return
            self._disinherit()
            is_planned = False
        (history := plans.history).add(step, self._resident, is_planned)
        self._move(Cause.STEP_ENDED)
        if not self._may_compile and any(
            g.awaits_compile() for g in self.graphs.values()
        ):
            messages.warn_of_stance()
        elif step and is_planned:
            plans.confirm(step)
            if history.is_quiet():
                self._move(Cause.QUIET)
        is_urgent = is_over or self.state is State.LEAN
        is_due = step and not is_planned and history.needs_a_plan(step, is_urgent)
        if is_due or history.has_freed(_WORTH_A_PLAN * plans.limit.size):
            try:
                plans.make(step if is_due else None)
            except StepLimitError:
                self._start_again()
                raise
            self._move(Cause.PLANNED)
        is_new = step is not None and plans.confirmed_by is step
        if is_new and (settled := plans.settled(self.retains_graphs)):
            self._keep(settled)
        self.observer.recorder = None if self.state is State.SETTLED else Recorder()

    def _count_checked(self, step: MeasuredStep, inherited: SettledPlan) -> None:
        """``step`` has gone as the earlier run's plan says."""
        self.plans.history.add_checked(step, self._resident)
        self.plans.confirm_inherited(step)
        self._checked_steps += 1
        if self._checked_steps == _CHECKING_STEPS:
            self.plans.inherited = None
            self._keep(inherited)
            self._move(Cause.QUIET)
        self.observer.recorder = None if self.state is State.SETTLED else Recorder()

    def _disinherit(self) -> None:
        self.plans.disinherit()
        self._move(Cause.DISINHERITED)

    def keep_unfinished_step(self) -> None:
        """At exit, a script with no optimizer gets a report on all that it ran."""
        step, history = self.observer.step, self.plans.history
        if step is not None and self._boundary.events["backward"] and not history.steps:
            step.resident, history.measured = self._resident, [step]

    # Only the first steps may be refused

    def _warn_if_no_step_ends(self) -> None:
        """A forward after a backward is accumulation, if there is an optimizer."""
        observer, events = self.observer, self._boundary.events
        if self.plans.history.steps or self._boundary.calls or in_backward():
            return
        if events["backward"] > _MOST_BACKWARDS:
            observer.recorder = None
            messages.warn_of_no_step()
        elif events["done"] and not observer.optimizers:
            messages.warn_of_no_step()

    def refuse_if_full(
        self, error: RuntimeError, peak: int = 0, details: str = ""
    ) -> None:
        """Turn the allocator's ``error`` into a refusal, if there is no plan yet.

        A call with this ``peak`` has raised it, and ``details`` say what sets that.
        """
        is_raw = is_out_of_memory(error) and not isinstance(error, StepLimitError)
        if is_raw and self._may_refuse and not in_backward():
            raise self._out_of_room(peak, details) from error
        if is_raw:
            self._keep(None)

    def _out_of_room(self, peak: int = 0, details: str = "") -> StepLimitError:
        self.observer.read()
        lean = (c for graph in self.graphs.values() for c in graph.live_compiles(False))
        peak = max([peak, *(c.graph.charged(c.plan.footprint).peak() for c in lean)])
        plans, observer = self.plans, self.observer
        if not self._boundary.events["backward"]:
            # The forward is not over, and its rest may add twice as much again.
            level = observer.level + observer.store.parked()
            peak += 2 * max(level - self._resident, 0)
        error = refusal.estimated(observer, plans.limit, peak, plans.floor, details)
        self._start_again()
        return error

    def _start_again(self) -> None:
        """Forget the steps so far. The script may try again with a smaller batch."""
        for call in list(self._boundary.calls):
            self._stop_waiting_for(call)
        self._boundary.reset()
        if self.plans.inherited is not None:
            self._disinherit()
        self.observer.read()
        self.observer.recorder, self.observer.peak = Recorder(), 0
        self.observer.offloader.allowance = self.observer.store.allowance = math.inf
        self.plans.history, self.plans.floor = History(), 0
