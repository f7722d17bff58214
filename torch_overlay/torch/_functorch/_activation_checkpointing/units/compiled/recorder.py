"""Turn the demands at both ends of every compiled pass into a ``MeasuredStep``.

The bytes that the calls themselves hold are subtracted, so what is left is the same
under any plan.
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


class Recorder:
    def __init__(self) -> None:
        self.step = MeasuredStep()
        # The waiting calls, with the bytes that each holds.
        self._waiting: dict[Call, int] = {}
        # The call whose forward or backward is running.
        self._running: Call | None = None
        # The current stretch: the mark and the demand at its start, and its peak.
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

    def _end_pass(self, call: Call, last: Mark, level: int) -> None:
        compile, name, start = call.compile, call.compile.graph.name, self._start_level
        if in_backward := self._start.event == "backward":
            held = self._waiting.pop(call, 0)
            start -= held + self._start.size
        else:
            held = max(level - start - last.size, 0)
            self.step.calls[name] += 1
        overrun, kind = 0, "backward" if in_backward else "forward"
        if not self.step.has_compile and call.sizes == compile.sizes:
            taken, seen = self._peak - start, compile.measured
            if compile.plan.is_exact:  # so the excess is not the plan's doing
                overrun = max(taken - getattr(call.footprint, kind), 0)
            most = {kind: max(getattr(seen, kind), taken), "held": max(seen.held, held)}
            compile.measured = seen._replace(**most)
        self._add_moment(Moment((), name, in_backward), start + overrun)
        if call.has_backward and last.event != "done":
            self._waiting[call] = held

    def add(self, mark: Mark, level: int, peak: int) -> None:
        """``level`` is the demand now, and ``peak`` the highest since the last mark."""
        (event, call, *_), step, running = mark, self.step, self._running
        self._peak, step.peak = max(self._peak, peak), max(step.peak, peak)
        step.has_compile |= event == "compiled"
        if running is None:
            self._add_moment(Moment(), self._peak)
        if call and event == "dropped" and call is not running:
            self._waiting.pop(call, None)
        if running is None:
            self._running = call if event in ("forward", "backward") else None
        elif call is running and event in ("returned", "done", "retained"):
            self._end_pass(running, mark, level)
            self._running = None
        else:  # still inside the pass
            return
        if step.curve and step.curve[-1][1] == "other":  # one stretch, read twice
            self._peak = max(self._peak, step.curve.pop()[0])
        step.curve.append((self._peak, event))
        self._start, self._start_level, self._peak = mark, level, 0
