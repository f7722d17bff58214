"""Follow a step's compiled calls, and pick the compile that each one runs."""

import contextlib
import gc
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...memory.pager import Pager
from ...memory.pages import Kind
from ..updates import Update
from . import messages
from .graphs import Call, Compile, Job, StepGraph
from .plans import Plans
from .recorder import Event, Mark, Recorder


# After this many calls, a step is taken for one that never ends, and is not recorded.
_MOST_CALLS = 2**13


class Controller:
    """The session's planner. With no limit it only measures, for the step's report."""

    def __init__(
        self,
        pager: Pager,
        end_step_if_due: Callable[[], None],
        on_new_plan: Callable[[], None],
    ) -> None:
        self.pager, self._end_step_if_due = pager, end_step_if_due
        self.plans = Plans(pager, on_new_plan)
        target = 0 if pager.policy.limit == "lowest" else pager.limit.target
        self.job = Job(target, pager.ledger.by_kind[Kind.PARAMETERS])
        self.graphs, self.has_limit = self.plans.graphs, pager.policy.limit is not None
        # None once a step has gone on for too long.
        self.recorder: Recorder | None = Recorder()
        # False while the script has told Dynamo not to recompile.
        self._may_compile = True
        self._is_closed = False
        # The calls that await their backward, and how many of them each graph has.
        self._waiting: dict[Call, None] = {}
        self._holding: Counter[str] = Counter()
        # Autograd may free a call's node at any time, in any thread.
        self._dropped: deque[Call] = deque()
        # A compile leaves cycles that hold the traced frame's tensors, and that only a
        # full garbage collection frees.
        self._has_garbage = False
        # How often each event has come in this step, and the demand at its start.
        self._events: Counter[Event] = Counter()
        self._resident = 0

    def close(self) -> None:
        """The limit has changed or gone. Each graph compiles afresh when called."""
        self._is_closed, self.recorder = True, None
        for graph in self.graphs.values():
            for compile in graph.compiles:
                compile.is_stale = True
        self._warn_if_no_step_ends()

    def _warn_if_no_step_ends(self) -> None:
        if self.has_limit and self._events["backward"] and not self.plans.history.steps:
            messages.warn_of_no_step()

    def has_measured(self, pager: Pager) -> bool:
        """Whether there is a step to report on, be it one that has not ended."""
        history, step = self.plans.history, self.recorder and self.recorder.step
        if step and self._events["backward"] and not history.steps:
            step.resident, history.measured = self._resident, [step]
        return pager is self.pager and bool(history.measured)

    # Compiles

    def first_room(self) -> float:
        """Roughly, the bytes that the calls of a newly compiled graph may take."""
        policy = self.pager.policy
        if policy.limit == "lowest" or not policy.may_move:
            return 0  # with moves off, a guess that is too high would end the run
        return max(self.pager.target - self.pager.demand, 0)

    def compiled(self, compile: Compile) -> None:
        self.mark("compiled", Call(compile, compile.sizes))
        compile.graph.compiles.append(compile)
        self._has_garbage = True

    def _collect_garbage(self) -> None:
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def _choose_compile(self, graph: StepGraph) -> None:
        """Set ``graph.runs_share``, by which the guards pick one of its compiles."""
        most = graph.shared_calls
        if not self.pager.policy.may_move and graph.can_mix:
            most = min(most, self.plans.live_calls.get(graph.name, math.inf))
        has_share = graph.shared_sizes is not None
        graph.runs_share = has_share and self._holding[graph.name] < most

    def before_guards(self, may_compile: bool) -> None:
        """Call this when a compiled function is entered, before Dynamo's guards."""
        self._may_compile = may_compile
        self._end_step_if_due()
        self._note_dropped()
        for graph in list(self.graphs.values()):
            self._choose_compile(graph)

    # Calls

    def _record(self, mark: Mark) -> None:
        if self.recorder is not None:
            self.recorder.add(mark, self.pager.demand, self.pager.take_demand())

    def _note_dropped(self) -> None:
        with self.pager.lock:
            while self._dropped:
                if self._stop_waiting_for(call := self._dropped.popleft()):
                    self._record(Mark("dropped", call))

    def _stop_waiting_for(self, call: Call) -> bool:
        if was_waiting := call in self._waiting:
            del self._waiting[call]
            self._holding[call.compile.graph.name] -= 1
        return was_waiting

    def before_forward(self, call: Call, args: list[Any]) -> None:
        graph, pager = call.compile.graph, self.pager
        self._end_step_if_due()
        if not self._events["forward"]:
            self._resident = pager.demand
        graph.note_call(call.sizes)
        if graph.outgrows_share(call.sizes) and self.recorder is not None:
            self.recorder.step.has_outgrown = True
        if pager.is_lowest:
            operands = sum(page.size for page in pager.pages_of(args))
            pager.need_at_once(operands + call.footprint.peak())
        self.mark("forward", call)

    def mark(self, event: Event, call: Call, tensors: Iterable[object] = ()) -> None:
        """``tensors`` are a forward's results, or the tangents of a backward."""
        if self._is_closed:
            return
        if event == "dropped":
            self._dropped.append(call)
            return
        self._note_dropped()
        # A collection takes half a second, so it waits for the step's end if it can.
        if event in ("forward", "backward") and not self.pager.policy.may_move:
            self._collect_garbage()
        graph, size = call.compile.graph, 0
        self._events[event] += 1
        if event == "returned" and call.has_backward:
            self._waiting[call] = None
            self._holding[graph.name] += 1
        elif event == "done":
            self._stop_waiting_for(call)
        elif event == "retained":
            # Later calls still wait while an earlier one's backward runs, so the number
            # that wait no longer says which of a mix's two plans is running.
            graph.is_retained, graph.can_mix = True, False
        if event in ("returned", "backward"):
            size = sum(page.size for page in self.pager.pages_of(tensors))
        self._record(Mark(event, call, size))
        if event in ("returned", "done"):
            # After a graph break, guards run with no call of ``before_guards``.
            self._choose_compile(graph)
        if self._events["forward"] > _MOST_CALLS:
            self._warn_if_no_step_ends()
            self.recorder = None

    # What the session asks

    def is_waiting(self, gives_up: bool) -> bool:
        self._note_dropped()
        for call in list(self._waiting) if gives_up else ():
            self._stop_waiting_for(call)
            self._record(Mark("dropped", call))
        return bool(self._waiting)

    @contextlib.contextmanager
    def updating(self, update: Update | None) -> Iterator[None]:
        self._note_dropped()
        self._record(Mark("update", update=update))
        try:
            yield
        finally:
            self._record(Mark("updated"))

    def end_step(self) -> tuple[int, float | None, int]:
        self._record(Mark("other"))
        self._collect_garbage()
        step = None if self.recorder is None else self.recorder.step
        has_calls = bool(self._events["forward"])
        self.recorder = Recorder()
        self._events.clear()
        if step is None:
            return self.pager.take_demand(), 1.0, 0
        if has_calls:
            step.resident = self._resident
            if not self._may_compile and self.plans.awaits_compiles(step):
                messages.warn_of_stance()
            self.plans.add_step(step)
        is_coming = has_calls and self._may_compile and self.plans.is_changing()
        return step.peak, None if is_coming else self.plans.slowdown, self.plans.spare
