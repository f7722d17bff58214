"""Turn the demands at both ends of every compiled pass into a ``MeasuredStep``.

What the calls themselves hold is taken out. The rest does not depend on the plans.
"""

from collections import Counter
from typing import Literal, NamedTuple

from ...plan.measured import keep_fullest, MeasuredStep, Moment, Outside
from ..updates import Update
from .graphs import Call


# A call's "forward" starts, and has "returned". Its "backward" starts, and is "done" or
# "retained" for another. At last, or instead, the call is "dropped". A compile ends in
# "compiled", and an optimizer's "update" in "updated". "other" is any other point.
Event = Literal[
    "forward",
    "returned",
    "backward",
    "done",
    "retained",
    "dropped",
    "compiled",
    "update",
    "updated",
    "other",
]


class Mark(NamedTuple):
    event: Event
    call: Call | None = None
    # For "returned", the bytes of the results. For "backward", those of the tangents.
    size: int = 0
    update: Update | None = None


class _Pass(NamedTuple):
    call: Call
    mark: Mark
    level: int


class Recorder:
    def __init__(self) -> None:
        self.step = MeasuredStep()
        # The waiting calls, with the bytes that each holds.
        self._waiting: dict[Call, int] = {}
        # Calls under a checkpoint. They hold nothing until it has run them again.
        self._checkpointed: list[Call] = []
        # The pass that is running, and the backward whose checkpoint has started it.
        self._running: _Pass | None = None
        self._outer: _Pass | None = None
        # The start of the current stretch, and its peak so far.
        self._start, self._start_level, self._peak = Mark("other"), 0, 0

    def _add_moment(self, running: Moment, level: int) -> None:
        optional = 0
        if (update := self._start.update) is not None:
            # The pieces were sized to the room. A plan has to leave only the least.
            level = self._start_level + update.new_state + update.least
            optional = update.whole - update.least
        waiting = Counter(call.compile.graph.name for call in self._waiting)
        moment = running._replace(waiting=tuple(sorted(waiting.items())))
        outside = Outside(level - sum(self._waiting.values()), optional)
        keep_fullest(self.step.moments, moment, outside)

    def _end_pass(self, running: _Pass, last: Mark, level: int) -> None:
        (call, first, start), step = running, self.step
        compile, graph = call.compile, call.compile.graph
        if in_backward := first.event == "backward":
            held = self._waiting.pop(call, 0)
            # No plan counts gradients that are handed over. They come on top of it.
            start += call.kept_gradients - held - first.size
        else:
            held = max(level - start - last.size, 0)
            if call.is_hooked:  # hooks may copy the inputs too, which no plan changes
                held = min(held, call.footprint.held)
            step.calls[graph.name] += 1
        overrun, kind = 0, "backward" if in_backward else "forward"
        if not step.has_compile and call.sizes == compile.sizes:
            taken, seen = self._peak - start, compile.measured
            if compile.plan.is_exact:  # so the excess is not the plan's doing
                overrun = max(taken - getattr(call.footprint, kind), 0)
            seen = seen._replace(**{kind: max(getattr(seen, kind), taken)})
            if not (in_backward or call.is_checkpointed):
                seen = seen._replace(held=max(seen.held, held))
            compile.measured = seen
        self._add_moment(Moment((), graph.name, in_backward), start + overrun)
        if call.is_recompute:
            # The original call's backward reads what this second run has saved.
            earlier = [c for c in self._checkpointed if c.compile.graph is graph]
            for original in earlier[-1:]:
                self._checkpointed.remove(original)
                self._waiting[original] = min(held, call.footprint.held)
        elif call.node is not None and last.event != "done":
            if not call.is_checkpointed:
                self._waiting[call] = held
            elif not in_backward:
                self._checkpointed.append(call)

    def add(self, mark: Mark, level: int, peak: int) -> None:
        """``level`` is the demand now, and ``peak`` the highest since the last mark."""
        (event, call, *_), step, running = mark, self.step, self._running
        self._peak, step.peak = max(self._peak, peak), max(step.peak, peak)
        step.has_compile |= event == "compiled"
        if running is not None and event == "forward" and call and call.is_recompute:
            self._outer, running = self._outer or running, None
        if running is None:
            self._add_moment(Moment(), self._peak)
        if call and event == "dropped" and not (running and call is running.call):
            self._waiting.pop(call, None)
            self._checkpointed = [c for c in self._checkpointed if c is not call]
        if running is None:
            if call and event in ("forward", "backward"):
                self._running = _Pass(call, mark, level)
        elif call is running.call and event in ("returned", "done", "retained"):
            self._end_pass(running, mark, level)
            self._running = self._outer and self._outer._replace(level=level)
            self._outer = None
        else:  # still inside the pass
            return
        if step.curve and step.curve[-1][1] == "other":  # one stretch, read twice
            self._peak = max(self._peak, step.curve.pop()[0])
        step.curve.append((self._peak, event))
        self._start, self._start_level, self._peak = mark, level, 0
