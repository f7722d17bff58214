"""Follow a step's compiled calls, and pick the compile that each one runs."""

import contextlib
import gc
import itertools
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...graphs.autograd_nodes import in_backward
from ...memory.pager import Pager
from ...memory.pages import Kind
from ..optimizers import local
from ..updates import Update
from . import messages
from .graphs import Call, Compile, Job, StepGraph
from .plans import Plans
from .recorder import Event, Mark, Recorder


# Gradients and Adam's two moments, which the first step has yet to allocate.
COPIES_TO_COME = 3
# A graph hands its gradients over only if that frees this share of the limit.
_WORTH_HANDING_OVER = 0.05
# After this many backwards, a step is taken for one that never ends.
_MOST_BACKWARDS = 2**12
# This many of a graph's parameters are watched, to see how the script accumulates.
_WATCHED_PARAMETERS = 4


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
        # Compiled autograd traces the backward, which then cannot hand gradients over.
        self.uses_compiled_autograd = False
        # Whether a graph has had to start handing its gradients over.
        self.accumulates = False
        # False while the script has told Dynamo not to recompile.
        self._may_compile = True
        self._is_closed = False
        # The calls that await their backward, and by graph, those that hold tensors.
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
        if graph.checkpointed:
            return
        most = graph.shared_calls
        if not self.pager.policy.may_move and graph.can_mix:
            most = min(most, self.plans.live_calls.get(graph.name, math.inf))
        graph.runs_share = (
            graph.shared_sizes is not None
            and (self._may_compile or bool(graph.live_compiles(True)))
            and self._holding[graph.name] < most
        )
        # A graph that has resumed an earlier run's share may have no first compile.
        if not (self._may_compile or graph.live_compiles(False)):
            graph.runs_share = bool(graph.live_compiles(True))

    def gains_by_handing_over(self, graph: StepGraph) -> bool:
        """Whether the memory is worth a compile, and some time in each backward."""
        needs = self.pager.demand + COPIES_TO_COME * graph.gradient_bytes
        needs += max((plan.peak for plan in graph.plans), default=0)
        room = needs if self.pager.policy.limit == "lowest" else self.pager.target
        is_large = graph.early_gradient_bytes > _WORTH_HANDING_OVER * room
        return is_large and needs >= room and not self.uses_compiled_autograd

    def _holds_gradients_twice(self, graph: StepGraph) -> bool:
        """Whether the coming backward would add to gradients that exist already.

        Before a step's first backward, ``zero_grad`` may yet drop the old gradients.
        So they count only if they are zeros, which shows that it has kept them.
        """
        parameters = [p for ref in graph.parameters if (p := ref()) is not None]
        runs_hooks = all(compile.plan.is_exact for compile in graph.compiles)
        if runs_hooks and any(p._post_accumulate_grad_hooks for p in parameters):
            return True
        gradients = [p.grad for p in parameters if p.grad is not None]
        if self._events["done"] or not gradients:
            return bool(gradients)
        # To look at a gradient's values waits for the device.
        may_look = self.plans.confirmed_by is None and not gradients[0].is_sparse
        return may_look and not local(gradients[0]).any()

    def before_guards(self, may_compile: bool) -> None:
        """Call this when a compiled function is entered, before Dynamo's guards."""
        self._may_compile = may_compile
        self._end_step_if_due()
        self._note_dropped()
        is_idle = not (self._waiting or in_backward())
        may_change = (
            is_idle and may_compile and torch.is_grad_enabled() and self.has_limit
        )
        for graph in self.graphs.values():
            could_gain = (
                may_change
                and not graph.hands_over
                and self.gains_by_handing_over(graph)
            )
            if could_gain and self._holds_gradients_twice(graph):
                self.accumulates = True
                graph.start_handing_over()
                self.plans.forget()
            self._choose_compile(graph)

    # Calls

    def _record(self, mark: Mark) -> None:
        if self.recorder is not None:
            self.recorder.add(mark, self.pager.demand, self.pager.take_demand())

    def _note_dropped(self) -> None:
        while self._dropped:
            call = self._dropped.popleft()
            call.compile.graph.checkpointed.discard(call)
            if self._stop_waiting_for(call):
                self._record(Mark("dropped", call))

    def _stop_waiting_for(self, call: Call) -> bool:
        if was_waiting := call in self._waiting:
            del self._waiting[call]
            self._holding[call.compile.graph.name] -= not call.is_checkpointed
        return was_waiting

    def before_forward(self, call: Call, args: list[Any]) -> None:
        graph, pager = call.compile.graph, self.pager
        graph.can_mix &= not call.is_checkpointed
        graph.holds_twice |= call.is_hooked
        if not graph.parameters:
            trained = (
                a for a in args if isinstance(a, torch.nn.Parameter) and a.requires_grad
            )
            graph.parameters += map(
                weakref.ref, itertools.islice(trained, _WATCHED_PARAMETERS)
            )
        if not call.is_recompute:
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
            call.compile.graph.checkpointed.discard(call)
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
        if event == "returned" and call.node is not None and not call.is_recompute:
            self._waiting[call] = None
            self._holding[graph.name] += not call.is_checkpointed
            graph.checkpointed.update([call] * call.is_checkpointed)
        elif event == "done":
            graph.checkpointed.discard(call)
            self._stop_waiting_for(call)
        elif event == "retained":
            graph.holds_twice = True
            # Later calls still wait while an earlier one's backward runs, so the number
            # that wait no longer says which of a mix's two plans is running.
            graph.can_mix = False
        if event in ("returned", "backward"):
            size = sum(page.size for page in self.pager.pages_of(tensors))
        self._record(Mark(event, call, size))
        if event in ("returned", "done"):
            # After a graph break, guards run with no call of ``before_guards``.
            self._choose_compile(graph)
        if self._events["backward"] > _MOST_BACKWARDS and not self._waiting:
            if self.has_limit and not self.plans.history.steps:
                messages.warn_of_no_step()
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
            if not self._may_compile and self.plans.awaits_compiles():
                messages.warn_of_stance()
            self.plans.add_step(step)
        is_coming = has_calls and self._may_compile and self.plans.is_changing()
        return step.peak, None if is_coming else self.plans.slowdown, self.plans.spare
